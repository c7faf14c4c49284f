{{- if .Values.networkPolicy.enabled }}
# Ingress only: the addresses of the API server, remote clusters and the ledger differ from one cluster to the next.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "citadel.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "citadel.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 15012
        {{- if .Values.auth.clientCertificates }}
        - port: 15013
        {{- end }}
      {{- with .Values.networkPolicy.signingFrom }}
      from:
        {{- toYaml . | nindent 8 }}
        {{- if ($.Values.externalService).enabled }}
        {{- range $.Values.externalService.sourceRanges }}
        - ipBlock: {cidr: {{ quote . }}}
        {{- end }}
        {{- end }}
      {{- end }}
    - ports:
        - port: 15014
      {{- with .Values.networkPolicy.monitoringFrom }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- if (.Values.bundleEndpoint).enabled }}
    - ports:
        - port: 8443
      {{- $peers := .Values.networkPolicy.bundleFrom | default list }}
      {{- range (.Values.bundleEndpoint.service).sourceRanges }}
      {{- $peers = append $peers (dict "ipBlock" (dict "cidr" .)) }}
      {{- end }}
      {{- with $peers }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- end }}
{{- end }}
