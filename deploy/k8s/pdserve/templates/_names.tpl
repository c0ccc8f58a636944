{{/* Short enough for a StatefulSet's name to be built on it, and a valid name for a Service. */}}
{{- define "pdserve.name" -}}
{{- $name := ternary .Release.Name (printf "%s-pdserve" .Release.Name) (contains "pdserve" .Release.Name) -}}
{{- if regexMatch "^[a-z][a-z0-9-]{0,29}$" $name -}}
{{- $name -}}
{{- else -}}
{{- printf "pd-%s-%s" (replace "." "-" $name | trunc 20 | trimAll "-") (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- end }}

{{/* Takes the root and a component, which may be "". */}}
{{- define "pdserve.labels" -}}
app.kubernetes.io/name: pdserve
app.kubernetes.io/instance: {{ (first .).Release.Name | toJson }}
{{- with last . }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- end }}

{{/* Takes the root, a component, and what follows the release's name. */}}
{{- define "pdserve.metadata" -}}
name: {{ include "pdserve.name" (first .) }}{{ last . }}
namespace: {{ (first .).Release.Namespace | toJson }}
labels: {{- include "pdserve.labels" (initial .) | nindent 2 }}
{{- end }}

{{- define "pdserve.workers" -}}
{{ include "pdserve.labels" (list . "") }}
pdserve/tier: workers
{{- end }}
