{{/*
The bundle endpoint and JWT-SVIDs. Each sets no variable while it is off.
An upgrade with --reuse-values may lack any of these values, so every default is here or in the server.
*/}}

{{- define "citadel.federationVariables" -}}
{{- $endpoint := .Values.bundleEndpoint | default dict }}
{{- if $endpoint.enabled }}
CITADEL_BUNDLE_ENDPOINT: "{{ .Values.listenHost }}:8443"
{{- if $endpoint.tlsSecret }}
CITADEL_BUNDLE_ENDPOINT_CERT: /etc/citadel-bundle/tls.crt
CITADEL_BUNDLE_ENDPOINT_KEY: /etc/citadel-bundle/tls.key
{{- end }}
{{- end }}
{{- if or $endpoint.enabled (.Values.jwt).issuer }}
CITADEL_BUNDLE_REFRESH_HINT: {{ $endpoint.refreshHint | default "5m" }}
{{- end }}
{{- if (.Values.jwt).issuer }}
CITADEL_JWT_ISSUER: {{ quote .Values.jwt.issuer }}
CITADEL_JWT_TTL: {{ .Values.jwt.ttl | default "5m" }}
CITADEL_JWT_ALGORITHM: {{ .Values.jwt.algorithm | default "RS256" }}
CITADEL_JWT_KEY_TTL: {{ .Values.jwt.keyTTL | default "720h" }}
{{- end }}
{{- end }}

{{- define "citadel.federationChecks" -}}
{{- $endpoint := .Values.bundleEndpoint | default dict }}
{{- if and $endpoint.tlsSecret (not $endpoint.enabled) }}
{{- fail "bundleEndpoint.tlsSecret is set, but nothing would show it: set bundleEndpoint.enabled" }}
{{- end }}
{{- if and $endpoint.enabled ($endpoint.service).sourceRanges }}
{{- if not (or .Values.networkPolicy.enabled (eq ($endpoint.service.type | default "") "LoadBalancer")) }}
{{- fail "without a LoadBalancer, only the NetworkPolicy can enforce bundleEndpoint.service.sourceRanges: set networkPolicy.enabled" }}
{{- end }}
{{- end }}

{{- $variables := include "citadel.federationVariables" . | fromYaml }}
{{- with $variables.CITADEL_BUNDLE_REFRESH_HINT }}
{{- $hint := include "citadel.seconds" . | float64 }}
{{- if or (lt $hint 1.0) (gt $hint 86400.0) }}
{{- fail (printf "bundleEndpoint.refreshHint is %s: set it between 1s and 24h" .) }}
{{- end }}
{{- if $variables.CITADEL_JWT_ISSUER }}
{{- $token := include "citadel.seconds" $variables.CITADEL_JWT_TTL | float64 }}
{{- $key := include "citadel.seconds" $variables.CITADEL_JWT_KEY_TTL | float64 }}
{{- if or (lt $token 2.0) (gt $token 86400.0) }}
{{- fail (printf "jwt.ttl is %s: set it between 2s and 24h" $variables.CITADEL_JWT_TTL) }}
{{- end }}
{{- if or (lt $key (maxf $token (mulf 10 $hint))) (gt $key (mulf 87600 3600)) }}
{{- fail (printf "jwt.keyTTL is %s: set it to at least jwt.ttl and ten times bundleEndpoint.refreshHint, and at most 87600h" $variables.CITADEL_JWT_KEY_TTL) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
