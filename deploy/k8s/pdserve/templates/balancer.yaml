{{- $own := .Values.balancer }}
{{- $auto := .Values.autoBalance | default dict }}
{{- $selector := printf "app.kubernetes.io/name=pdserve,app.kubernetes.io/instance=%s,pdserve/tier=workers" .Release.Name }}
{{- with max .Values.prefill.nodes .Values.decode.nodes | int | until | rest }}
{{- $selector = printf "%s,apps.kubernetes.io/pod-index notin (%s)" $selector (join "," .) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "pdserve.metadata" (list . "balancer" "-balancer") | nindent 2 }}
spec:
  replicas: {{ int $own.replicas }}
  minReadySeconds: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "pdserve.labels" (list . "balancer") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "pdserve.labels" (list . "balancer") | nindent 8 }}
      annotations: {{ include "pdserve.annotations" (list . $own.podAnnotations) }}
    spec:
      {{- include "pdserve.pod" (list . $own) | nindent 6 }}
      serviceAccountName: {{ include "pdserve.name" . }}-balancer
      terminationGracePeriodSeconds: {{ add $own.drainSeconds 15 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "pdserve.labels" (list . "balancer") | nindent 14 }}
      containers:
        - name: balancer
          {{- include "pdserve.container" (list . "") | nindent 10 }}
          command: [pdserve, lb]
          args:
            - {{ printf "--host=%s" .Values.host | toJson }}
            - --port=8000
            - --k8s-selector={{ $selector }}
            - --drain-timeout={{ int $own.drainSeconds }}
            {{- if $auto.enabled }}
            - --auto-balance
            - --min-prefill={{ int $auto.minPrefill }}
            - --min-decode={{ int $auto.minDecode }}
            {{- with $auto.secondsPerToken }}
            - --slo-tpot-ms={{ mulf . 1000 }}
            {{- end }}
            {{- end }}
            {{- range $own.args }}
            - {{ toJson . }}
            {{- end }}
          env:
            {{- include "pdserve.keys" (list . "clusterKey" "apiKey") | trim | nindent 12 }}
            {{- range $own.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
          resources: {{ toJson $own.resources }}
          lifecycle:
            preStop: {sleep: {seconds: 5}} # until the Service sends it no new connection
          readinessProbe: # ready without workers too, so that a client is told what is missing
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /liveness, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
---
apiVersion: v1
kind: Service
metadata:
  {{- include "pdserve.metadata" (list . "balancer" "") | nindent 2 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  sessionAffinity: {{ .Values.service.sessionAffinity | default "ClientIP" }}
  selector: {{- include "pdserve.labels" (list . "balancer") | nindent 4 }}
  ports:
    - {name: http, port: {{ int .Values.service.port }}, targetPort: http}
