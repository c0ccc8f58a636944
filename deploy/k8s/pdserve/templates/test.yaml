apiVersion: v1
kind: Pod
metadata:
  {{- include "pdserve.metadata" (list . "test" "-test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
spec:
  {{- include "pdserve.pod" (list . .Values.balancer) | nindent 2 }}
  automountServiceAccountToken: false
  restartPolicy: Never
  containers:
    - name: test
      {{- include "pdserve.container" (list . "") | nindent 6 }}
      command: [python, -c]
      args:
        - |
          import json, os, sys, urllib.error, urllib.request
          url, model = sys.argv[1:]
          body = json.dumps({"model": model, "prompt": [1, 2, 3], "max_tokens": 4}).encode()
          headers = {"Content-Type": "application/json", "Authorization": "Bearer " + os.getenv("PDSERVE_API_KEY", "none")}
          try:
              response = urllib.request.urlopen(urllib.request.Request(url, body, headers), timeout=240)
          except urllib.error.HTTPError as error:
              sys.exit(error.read().decode())
          {{- if or .Values.prefill.replicas .Values.prefill.autoscaling.enabled }}
          if role := response.headers["x-pdserve-fallback"]:
              sys.exit(f"a {role} worker answered alone, so no hand-over has been shown to work")
          {{- end }}
          print(response.read().decode())
        - http://{{ include "pdserve.name" . }}:{{ int .Values.service.port }}/v1/completions
        - {{ include "pdserve.literal" (.Values.model.servedName | default .Values.model.name) }}
      env: {{- include "pdserve.keys" (list . "apiKey") | trim | default "[]" | nindent 8 }}
      resources:
        requests: {cpu: 10m, memory: 64Mi}
        limits: {memory: 64Mi}
