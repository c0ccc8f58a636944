{{- if .Values.serviceMonitor.enabled }}
{{- if and .Values.networkPolicy.enabled (not .Values.networkPolicy.metricsFrom) }}
{{- fail "the NetworkPolicy would keep Prometheus from the workers. Name it in networkPolicy.metricsFrom." }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "pdserve.metadata" (list . "" "") | nindent 2 }}
    {{- range $name, $value := .Values.serviceMonitor.labels }}
    {{ toJson $name }}: {{ toJson $value }}
    {{- end }}
spec:
  selector:
    matchLabels: {{- include "pdserve.labels" (list . "") | nindent 6 }}
  endpoints:
    - port: http
      interval: {{ .Values.serviceMonitor.interval }}
{{- end }}
