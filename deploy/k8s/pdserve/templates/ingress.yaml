{{- with .Values.ingress }}
{{- if .enabled }}
{{- $host := required "ingress.host is needed" .host }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "pdserve.metadata" (list $ "balancer" "") | nindent 2 }}
  annotations: {{ toJson .annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ toJson . }}
  {{- end }}
  {{- with .tlsSecret }}
  tls: [{hosts: [{{ toJson $host }}], secretName: {{ toJson . }}}]
  {{- end }}
  rules:
    - host: {{ toJson $host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ include "pdserve.name" $ }}, port: {name: http}}
{{- end }}
{{- end }}
