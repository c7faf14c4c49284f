apiVersion: v1
kind: Service
metadata:
  {{- include "citadel.metadata" . | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "citadel.selector" . | nindent 4 }}
  ports:
    - name: tls-ca
      port: {{ .Values.service.port }}
      targetPort: tls-ca
    {{- if .Values.auth.clientCertificates }}
    - name: tls-renewal
      port: {{ .Values.service.mtlsPort }}
      targetPort: tls-renewal
    {{- end }}
{{- if .Values.monitoring.serviceMonitor }}
---
# Apart from the other, so that a load balancer in front of the CA never exposes the metrics.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-monitoring
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "citadel.labels" . | nindent 4 }}
    app.kubernetes.io/component: monitoring
spec:
  clusterIP: None
  selector:
    {{- include "citadel.selector" . | nindent 4 }}
  ports:
    - name: http-monitoring
      port: 15014
{{- end }}
