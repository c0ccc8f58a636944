{{/* Takes the root and a role. Gives that role's values over those of `workers`. */}}
{{- define "pdserve.role" -}}
{{- $shared := (first .).Values.workers -}}
{{- $own := get (first .).Values (last .) -}}
{{- $merged := mergeOverwrite (deepCopy $shared) (deepCopy $own) -}}
{{- range $key, $value := $own -}}
{{- if kindIs "slice" $value -}}
{{- $_ := set $merged $key (concat (get $shared $key | default list) $value) -}}
{{- end -}}
{{- end -}}
{{- toJson $merged -}}
{{- end }}

{{/* Takes the root. Gives the flags of speculative decoding, as a list. */}}
{{- define "pdserve.speculativeArgs" -}}
{{- $speculative := .Values.speculative | default dict -}}
{{- $draft := $speculative.draftModel | default dict -}}
{{- $algorithm := $speculative.algorithm | default "" -}}
{{- if and (has $algorithm (list "STANDALONE" "EAGLE3")) (not $draft.name) -}}
{{- fail (printf "speculative.algorithm %s needs a speculative.draftModel.name" $algorithm) -}}
{{- end -}}
{{- if and $draft.name (has $algorithm (list "" "auto" "NGRAM")) -}}
{{- fail "speculative.draftModel needs a speculative.algorithm of STANDALONE, EAGLE3 or NEXTN" -}}
{{- end -}}
{{- $source := $draft.name -}}
{{- if and $source $draft.claim -}}
{{- $source = printf "%s/%s" (ternary "/mnt/model" "/mnt/draft-model" (eq $draft.claim (.Values.model.claim | default ""))) $source | clean -}}
{{- end -}}
{{- $values := dict "algorithm" $algorithm "num-steps" (int $speculative.numSteps) "draft-model-path" $source -}}
{{- $values = merge $values (dict "draft-model-revision" $draft.revision "draft-model-quantization" $draft.quantization) -}}
{{- range $name, $value := $values }}
{{- if $value }}
- {{ include "pdserve.literal" (printf "--speculative-%s=%v" $name $value) }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes the root, a role, and the name of its StatefulSet, or "". */}}
{{- define "pdserve.worker" -}}
{{- $root := first . -}}
{{- $role := index . 1 -}}
{{- $set := last . -}}
{{- $model := $root.Values.model -}}
{{- $draftClaim := dig "speculative" "draftModel" "claim" "" $root.Values.AsMap -}}
{{- $mountsDraft := and $draftClaim (ne $draftClaim ($model.claim | default "")) -}}
{{- $own := include "pdserve.role" (list $root $role) | fromJson -}}
metadata:
  labels:
    {{- include "pdserve.labels" (list $root $role) | nindent 4 }}
    pdserve/tier: workers
    {{- with $set }}
    pdserve/worker: {{ . }}
    {{- end }}
  annotations: {{ include "pdserve.annotations" (list $root $own.podAnnotations) }}
spec:
  {{- include "pdserve.pod" (list $root $own) | nindent 2 }}
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: {{ add $own.drainSeconds 15 }}
  containers:
    - name: {{ $role }}
      {{- include "pdserve.container" (list $root $own.imageTag) | nindent 6 }}
      command: [pdserve, {{ $role }}]
      args:
        {{- $source := ternary (printf "/mnt/model/%s" $model.name | clean) $model.name (not (empty $model.claim)) }}
        - {{ include "pdserve.literal" (printf "--model=%s" $source) }}
        - {{ include "pdserve.literal" (printf "--served-model-name=%s" ($model.servedName | default $model.name)) }}
        {{- with $model.revision }}
        - {{ include "pdserve.literal" (printf "--revision=%s" .) }}
        {{- end }}
        {{- with include "pdserve.speculativeArgs" $root | trim }}
        {{- . | nindent 8 }}
        {{- end }}
        - {{ printf "--host=%s" $root.Values.host | toJson }} # so that node 0 need not look up its own name
        - --advertise-host=$(POD_IP)
        - --port=30000
        - --bootstrap-port=8998
        - --drain-timeout={{ int $own.drainSeconds }}
        {{- with $set }}
        - --nnodes={{ int $own.nodes }}
        - --node-rank=$(NODE_RANK)
        - --dist-init-addr={{ . }}-0.{{ include "pdserve.name" $root }}-workers:5000
        {{- end }}
        {{- range $own.args }}
        - {{ toJson . }}
        {{- end }}
      env:
        - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
        {{- if $set }}
        - {name: NODE_RANK, valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}}
        {{- end }}
        - {name: HOME, value: /var/cache/pdserve}
        {{- include "pdserve.keys" (list $root "clusterKey" "apiKey" "hubToken") | trim | nindent 8 }}
        {{- range $own.env }}
        - {{ toJson . }}
        {{- end }}
      ports:
        - {name: http, containerPort: 30000}
        - {name: bootstrap, containerPort: 8998}
      resources: {{ toJson $own.resources }}
      startupProbe:
        httpGet: {path: /health, port: http}
        periodSeconds: 2
        timeoutSeconds: 2
        failureThreshold: {{ div (add1 $own.loadSeconds) 2 }}
      readinessProbe:
        httpGet: {path: /health, port: http}
        periodSeconds: 5
        timeoutSeconds: 4
      livenessProbe: # by then the balancer has long since moved the requests of a stuck worker
        httpGet: {path: /health, port: http}
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 12
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
        - {name: shm, mountPath: /dev/shm}
        - {name: cache, mountPath: /var/cache/pdserve}
        {{- if $model.claim }}
        - {name: model, mountPath: /mnt/model, readOnly: true}
        {{- end }}
        {{- if $mountsDraft }}
        - {name: draft-model, mountPath: /mnt/draft-model, readOnly: true}
        {{- end }}
        {{- range $own.volumeMounts }}
        - {{ toJson . }}
        {{- end }}
  volumes:
    - {name: tmp, emptyDir: {}}
    - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ toJson $own.sharedMemory }}}}
    - name: cache
      {{- if $model.cache.claim }}
      persistentVolumeClaim: {claimName: {{ toJson $model.cache.claim }}}
      {{- else }}
      emptyDir: {{ ternary dict (dict "sizeLimit" $model.cache.sizeLimit) (empty $model.cache.sizeLimit) | toJson }}
      {{- end }}
    {{- with $model.claim }}
    - {name: model, persistentVolumeClaim: {claimName: {{ toJson . }}, readOnly: true}}
    {{- end }}
    {{- if $mountsDraft }}
    - {name: draft-model, persistentVolumeClaim: {claimName: {{ toJson $draftClaim }}, readOnly: true}}
    {{- end }}
    {{- range $own.volumes }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
