{{- range $role := list "prefill" "decode" }}
{{- $own := include "pdserve.role" (list $ $role) | fromJson }}
{{- if eq (int $own.nodes) 1 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "pdserve.metadata" (list $ $role (printf "-%s" $role)) | nindent 2 }}
spec:
  {{- if not $own.autoscaling.enabled }}
  replicas: {{ int $own.replicas }}
  {{- end }}
  minReadySeconds: 2 # for every balancer to have checked it
  progressDeadlineSeconds: {{ add $own.loadSeconds 600 }}
  strategy:
    rollingUpdate: {{ pick $own "maxSurge" "maxUnavailable" | toJson }}
  selector:
    matchLabels: {{- include "pdserve.labels" (list $ $role) | nindent 6 }}
  template: {{- include "pdserve.worker" (list $ $role "") | nindent 4 }}
{{- else }}
{{- /* Nodes of two versions do not join, so a rolling update would never end. A change makes a new set. */}}
{{- $version := include "pdserve.worker" (list $ $role "any") | sha256sum | trunc 6 }}
{{- range $number := until (int $own.replicas) }}
{{- $suffix := printf "-%s-%d-%s" $role $number $version }}
{{- $set := print (include "pdserve.name" $) $suffix }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "pdserve.metadata" (list $ $role $suffix) | nindent 2 }}
spec:
  replicas: {{ int $own.nodes }}
  serviceName: {{ include "pdserve.name" $ }}-workers
  podManagementPolicy: Parallel
  selector:
    matchLabels: {pdserve/worker: {{ $set }}}
  template: {{- include "pdserve.worker" (list $ $role $set) | nindent 4 }}
{{- end }}
{{- end }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "pdserve.metadata" (list . "workers" "-workers") | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true # nodes find each other by name before they are ready
  selector: {{- include "pdserve.workers" . | nindent 4 }}
  ports:
    - {name: http, port: 30000, targetPort: http}
