{{- range $name := list "clusterKey" "apiKey" "hubToken" }}
{{- $key := get $.Values $name }}
{{- $suffix := printf "-%s" (kebabcase $name) }}
{{- if and $key.value $key.secret }}
{{- fail (printf "give %s.value or %s.secret, not both" $name $name) }}
{{- end }}
{{- $encoded := $key.value | default "" | trim | b64enc }}
{{- if and (eq $name "clusterKey") (not $key.value) (not $key.secret) }}
{{- $kept := lookup "v1" "Secret" $.Release.Namespace (print (include "pdserve.name" $) $suffix) }}
{{- $encoded = dig "data" "key" (randAlphaNum 48 | b64enc) $kept }}
{{- end }}
{{- with $encoded }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "pdserve.metadata" (list $ "" $suffix) | nindent 2 }}
data:
  key: {{ toJson . }}
{{- end }}
{{- end }}
