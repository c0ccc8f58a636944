{{- if .Values.disruptionBudgets }}
{{- range $component := list "prefill" "decode" "balancer" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "pdserve.metadata" (list $ $component (printf "-%s" $component)) | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "pdserve.labels" (list $ $component) | nindent 6 }}
{{- end }}
{{- end }}
