# An ambient client and server, a pod with an injected pilot-agent, and a pod outside the mesh.
apiVersion: v1
kind: Namespace
metadata:
  name: ambient
  labels: {istio.io/dataplane-mode: ambient}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: server, namespace: ambient}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: client, namespace: ambient}
---
apiVersion: v1
kind: Service
metadata: {name: server, namespace: ambient}
spec:
  selector: {app: server}
  ports: [{port: 8080}]
---
apiVersion: v1
kind: Pod
metadata:
  name: server
  namespace: ambient
  labels: {app: server}
spec:
  serviceAccountName: server
  containers:
    - name: server
      image: localhost/busybox:1
      args: [httpd, -f, -p, "8080", -h, /etc]
---
apiVersion: v1
kind: Pod
metadata: {name: client, namespace: ambient}
spec:
  serviceAccountName: client
  # A restart would lose the record of failures.
  restartPolicy: Never
  containers:
    - name: client
      image: localhost/busybox:1
      args:
        - sh
        - -c
        - |
          fetch() { timeout 10 wget -q -O /dev/null http://server:8080/hostname 2>&1; }
          until fetch; do sleep 1; done
          while sleep 0.1; do
            if said=$(fetch); then echo '{}'; else echo "{\"at\": \"$(date +%T)\", \"error\": \"$said\"}"; fi
          done
---
apiVersion: v1
kind: Pod
metadata:
  name: outsider
  namespace: ambient
  labels: {istio.io/dataplane-mode: none}
spec:
  serviceAccountName: client
  containers: [{name: outsider, image: localhost/busybox:1}]
---
apiVersion: v1
kind: Namespace
metadata:
  name: sidecars
  labels: {istio-injection: enabled}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: app, namespace: sidecars}
spec:
  selector:
    matchLabels: {app: app}
  template:
    metadata:
      labels: {app: app}
      # This template needs no Envoy, and has pilot-agent write its certificates where the application can read them.
      annotations: {inject.istio.io/templates: grpc-agent}
    spec:
      containers: [{name: app, image: localhost/busybox:1}]
