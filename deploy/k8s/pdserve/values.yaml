format: 1 # of these values

image: # none is published; build one from ../Dockerfile
  repository: pdserve
  tag: cpu
  pullPolicy: IfNotPresent
  pullSecrets: [] # names

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct # on the hub, or with `claim` a folder in that volume ("." for its root)
  revision: ""
  servedName: "" # default: `name`
  claim: "" # a PersistentVolumeClaim that holds the model, mounted read-only
  cache: # for downloads and compiled kernels
    claim: "" # a ReadWriteMany claim for all workers. Default: each pod's own disk.
    sizeLimit: "" # of that default

speculative: # speculative decoding, on the workers of both roles
  algorithm: "" # NGRAM, STANDALONE, EAGLE3, NEXTN or none. Default: the workers' auto.
  numSteps: 0 # the most drafts in a chain. With 0, the algorithm's default.
  draftModel: # for STANDALONE and EAGLE3. Downloads go to `model.cache`.
    name: "" # on the hub, or with `claim` a folder in that volume ("." for its root)
    revision: ""
    quantization: ""
    claim: "" # a PersistentVolumeClaim, mounted read-only. It may be the same as `model.claim`.

# Each is a `value`, or the name of your own `secret`, with the entry `key`.
hubToken: {value: "", secret: ""}
apiKey: {value: "", secret: ""} # default: clients need none
clusterKey: {value: "", secret: ""} # default: made at install, and kept across upgrades

host: 0.0.0.0 # where pods listen; "::" on a cluster with IPv6

# For both roles. `prefill` and `decode` take the same keys: their lists are added to these, and their maps merged.
workers:
  imageTag: "" # default: image.tag. With it, one role can be upgraded before the other.
  args: [] # further flags, each as --flag=value
  env: []
  resources:
    requests: {cpu: 500m, memory: 2Gi}
    limits: {cpu: 2, memory: 2Gi}
  loadSeconds: 1800 # to fetch and load the model
  drainSeconds: 600 # to hand over or finish requests at the end
  maxSurge: 1 # in an upgrade. Without a spare device, and with two replicas or more: 0, and maxUnavailable 1.
  maxUnavailable: 0
  sharedMemory: 1Gi # /dev/shm, which NCCL uses
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  runtimeClassName: ""
  supplementalGroups: [] # that may open the devices
  volumes: []
  volumeMounts: []

prefill:
  replicas: 1
  nodes: 1 # pods that one worker spans
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    waitingTokens: 4096 # prompt tokens queued on the average worker

decode:
  replicas: 1
  nodes: 1
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    poolUse: 0.7 # the share of the pool that requests hold
    secondsPerToken: 0.1

balancer:
  replicas: 2
  args: []
  env: []
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 4Gi}
  drainSeconds: 600
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

autoBalance: # balancers switch workers to the role that is the bottleneck. It excludes `autoscaling`.
  enabled: false
  minPrefill: 1
  minDecode: 1
  secondsPerToken: 0 # at which a decode worker is full. With 0, only its pool and batch count.

service:
  type: ClusterIP
  port: 8000
  sessionAffinity: ClientIP # or None. Each balancer keeps its own stored responses, for `previous_response_id`.
  annotations: {}

disruptionBudgets: true # evictions take one pod of each kind at a time

networkPolicy:
  enabled: true # only the balancer and other workers reach a worker
  metricsFrom: [] # further peers for the workers' HTTP port, such as Prometheus

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  annotations: {}

serviceMonitor:
  enabled: false # needs the Prometheus operator
  interval: 15s
  labels: {}
