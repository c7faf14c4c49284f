{{/*
Names in leaves. An upgrade with --reuse-values may lack any of these values.
*/}}

{{- define "citadel.nameVariables" -}}
{{- with .Values.leafNames }}
{{- with .dnsNames }}
CITADEL_DNS_NAME: {{ join "," . | quote }}
{{- end }}
{{- with .commonName }}
CITADEL_COMMON_NAME: {{ quote . }}
{{- end }}
{{- with .namespaces }}
CITADEL_DNS_NAMESPACE: {{ join "," . | quote }}
{{- end }}
{{- end }}
{{- end }}

{{/* Whether two templates could give two identities one name is left to the server, which then refuses to start. */}}
{{- define "citadel.nameChecks" -}}
{{- with .Values.leafNames }}
{{- if and .namespaces (not (or .dnsNames .commonName)) }}
{{- fail "leafNames.namespaces narrows nothing: set leafNames.dnsNames or leafNames.commonName too" }}
{{- end }}
{{- range append (.dnsNames | default list) .commonName | compact }}
{{- if or (not (and (contains "{account}" .) (contains "{namespace}" .))) (regexMatch `\}[A-Za-z0-9-]*\{` .) }}
{{- fail (printf "%s in leafNames could give two identities one name: write it like {account}.{namespace}.svc" .) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
