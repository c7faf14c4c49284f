# The pod that runs caller.py, with what Istio mounts in a proxy. stream.py fills in the image and the program.
apiVersion: v1
kind: Namespace
metadata: {name: callers}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: caller, namespace: callers}
---
apiVersion: v1
kind: Pod
metadata: {name: caller, namespace: callers}
spec:
  serviceAccountName: caller
  # A restart would lose the record of failures.
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  containers:
    - name: caller
      command: [python3, -c]
      volumeMounts: [{name: mounted, mountPath: /mounted}]
  volumes:
    - name: mounted
      projected:
        sources:
          - serviceAccountToken: {audience: istio-ca, path: token}
          - configMap: {name: istio-ca-root-cert}
