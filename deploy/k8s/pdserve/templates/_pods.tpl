{{/* Takes the root, and the values of one kind of pod. */}}
{{- define "pdserve.pod" -}}
{{- $own := last . -}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
  {{- with $own.supplementalGroups }}
  supplementalGroups: {{ toJson . }}
  {{- end }}
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ toJson . }}
  {{- end }}
{{- end }}
{{- range list "nodeSelector" "tolerations" "affinity" "runtimeClassName" }}
{{- if get $own . }}
{{ . }}: {{ get $own . | toJson }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes the root, and a tag of its own or "". */}}
{{- define "pdserve.container" -}}
{{- $image := (first .).Values.image -}}
image: {{ printf "%s:%s" $image.repository (last . | default $image.tag) | toJson }}
imagePullPolicy: {{ $image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Takes the root, and names in the values. Gives the variables of those that are set. */}}
{{- define "pdserve.keys" -}}
{{- $root := first . -}}
{{- $variables := dict "clusterKey" "PDSERVE_CLUSTER_KEY" "apiKey" "PDSERVE_API_KEY" "hubToken" "HF_TOKEN" -}}
{{- range $name := rest . }}
{{- $key := get $root.Values $name }}
{{- if or $key.value $key.secret (eq $name "clusterKey") }}
- name: {{ get $variables $name }}
  valueFrom:
    secretKeyRef:
      name: {{ $key.secret | default (printf "%s-%s" (include "pdserve.name" $root) (kebabcase $name)) | toJson }}
      key: key
{{- end }}
{{- end }}
{{- end }}

{{/* Takes the root, and a pod's own annotations. A key that changes in the values replaces the pods. */}}
{{- define "pdserve.annotations" -}}
{{- $values := (first .).Values -}}
{{- $keys := list $values.clusterKey.value $values.apiKey.value | toJson -}}
{{- merge (dict "checksum/keys" (sha256sum $keys | trunc 8)) (last . | default dict) | toJson -}}
{{- end }}

{{/* Kubernetes would expand $(NAME) in it. */}}
{{- define "pdserve.literal" -}}
{{- replace "$" "$$" . | toJson -}}
{{- end }}
