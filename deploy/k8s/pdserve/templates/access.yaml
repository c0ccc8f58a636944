{{- $metadata := include "pdserve.metadata" (list . "balancer" "-balancer") }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- $metadata | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- $metadata | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ include "pdserve.name" . }}-balancer}
subjects:
  - {kind: ServiceAccount, name: {{ include "pdserve.name" . }}-balancer, namespace: {{ toJson .Release.Namespace }}}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "pdserve.metadata" (list . "workers" "-workers") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "pdserve.workers" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: # on any port, since transfer engines and collectives draw theirs at random
        - podSelector:
            matchLabels: {{- include "pdserve.workers" . | nindent 14 }}
    - ports: [{port: http}]
      from:
        - podSelector:
            matchLabels: {{- include "pdserve.labels" (list . "balancer") | nindent 14 }}
        {{- range .Values.networkPolicy.metricsFrom }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
