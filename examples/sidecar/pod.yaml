# Citadel's agent as a native sidecar, for a program that uses the SPIFFE Workload API or an Envoy that uses SDS.
# Set both images. The namespace needs the ConfigMap istio-ca-root-cert, which Citadel publishes.
apiVersion: v1
kind: Pod
metadata:
  name: billing
spec:
  serviceAccountName: billing
  # The socket has mode 0600, so both containers run as one user.
  securityContext:
    runAsNonRoot: true
    runAsUser: 65532
    seccompProfile: {type: RuntimeDefault}
  initContainers:
    - name: citadel-agent
      image: citadel:0.1.0
      # This makes it a sidecar: it starts before the program, and stops after it.
      restartPolicy: Always
      args:
        - agent
        - --ca-addr=citadel.istio-system.svc:15012
        - --ca-root=/var/run/citadel/credentials/root-cert.pem
        - --token-file=/var/run/citadel/credentials/token
        - --socket=/var/run/citadel/socket/agent.sock
        - --monitoring=0.0.0.0:15015
      # The program starts once there is a certificate.
      startupProbe:
        httpGet: {path: /ready, port: 15015}
        periodSeconds: 1
        failureThreshold: 300
      livenessProbe:
        httpGet: {path: /healthz, port: 15015}
        failureThreshold: 6
      resources:
        requests: {cpu: 10m, memory: 96Mi}
      securityContext: &restricted
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: credentials, mountPath: /var/run/citadel/credentials, readOnly: true}
        - {name: socket, mountPath: /var/run/citadel/socket}
  containers:
    - name: billing
      image: billing
      env:
        - {name: SPIFFE_ENDPOINT_SOCKET, value: "unix:///var/run/citadel/socket/agent.sock"}
      securityContext: *restricted
      # The program gets the socket, and never the token.
      volumeMounts:
        - {name: socket, mountPath: /var/run/citadel/socket, readOnly: true}
  volumes:
    - name: socket
      emptyDir: {medium: Memory}
    - name: credentials
      projected:
        sources:
          - serviceAccountToken: {path: token, audience: istio-ca, expirationSeconds: 43200}
          - configMap:
              name: istio-ca-root-cert
              items: [{key: root-cert.pem, path: root-cert.pem}]
