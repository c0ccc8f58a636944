{{- $signals := dict
  "prefill" (dict "waitingTokens" "pdserve_backlog_tokens")
  "decode" (dict "poolUse" "pdserve_pool_use" "secondsPerToken" "pdserve_seconds_per_token") }}
{{- range $role, $metrics := $signals }}
{{- $own := get $.Values $role }}
{{- if $own.autoscaling.enabled }}
{{- if or ($.Values.autoBalance | default dict).enabled (has "--auto-balance" $.Values.balancer.args) }}
{{- fail (printf "auto-balance and %s.autoscaling would work against each other. Turn one off." $role) }}
{{- end }}
{{- if gt (int $own.nodes) 1 }}
{{- fail (printf "%s.autoscaling cannot scale workers that span nodes. Set %s.replicas." $role $role) }}
{{- end }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "pdserve.metadata" (list $ $role (printf "-%s" $role)) | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "pdserve.name" $ }}-{{ $role }}}
  minReplicas: {{ int $own.autoscaling.minReplicas }}
  maxReplicas: {{ int $own.autoscaling.maxReplicas }}
  metrics:
    {{- range $key, $metric := $metrics }}
    - type: Pods
      pods:
        metric: {name: {{ $metric }}}
        target: {type: AverageValue, averageValue: {{ mulf (get $own.autoscaling $key) 1000 | int }}m}
    {{- end }}
  behavior:
    scaleDown: # one at a time, so that those who stay have room for its requests
      stabilizationWindowSeconds: 300
      policies: [{type: Pods, value: 1, periodSeconds: 60}]
{{- end }}
{{- end }}
