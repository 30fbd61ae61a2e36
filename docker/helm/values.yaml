# A Hugging Face name, or a folder in a volume of yours.
model: HuggingFaceTB/SmolLM3-3B
# The names that clients use. Empty means the model's own.
servedModelNames: []
# More flags of `prefrontal serve`, one word each: [--max-model-len, 32768].
extraArgs: []
extraEnv: []

# No image is published. Build docker/Dockerfile and push it to your registry.
image:
  repository: prefrontal
  tag: "" # Empty means the chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: []

replicas: 1

gpu:
  count: 1
  resource: nvidia.com/gpu
  # Empty means all of the pod's GPUs.
  tensorParallelSize: null

# The GPUs are added to the limits.
resources:
  requests:
    cpu: 4
    memory: 16Gi

# The size of /dev/shm, through which tensor-parallel workers talk. What is used counts as the pod's memory.
sharedMemory: 8Gi

# Weights and compiled kernels. Without a claim they last as long as the pod.
cache:
  existingClaim: ""
  createClaim: false
  size: 100Gi
  storageClass: ""
  accessMode: ReadWriteOnce

# With neither, whoever can reach the Service can use the model.
apiKeys:
  # A Secret whose entry `keys` has lines of: KEY [name=NAME] [max_sequences=N]
  existingSecret: ""
  # Or the chart makes that Secret: [{key: sk-..., name: team-a, maxSequences: 64}]
  keys: []

# A Secret whose entry `token` opens gated and private models.
huggingFaceSecret: ""

# The time allowed to download, load and compile the model.
startupSeconds: 1800
shutdown:
  # The pod serves on while routers learn that it is leaving.
  preStopSeconds: 15
  # Then replies in flight get this long to finish.
  drainSeconds: 45

# An old pod goes before its successor comes, so a rollout needs no spare GPU.
# If you have one, maxSurge: 1 with maxUnavailable: 0 keeps full capacity.
strategy:
  type: RollingUpdate
  rollingUpdate:
    maxSurge: 0
    maxUnavailable: 1

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

service:
  type: ClusterIP
  port: 8000
  annotations: {}

# These two need the Prometheus Operator. Its Prometheus may select them by label.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}

# A ConfigMap for Grafana's sidecar. One serves every release.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

# Needs KEDA, and a Prometheus that reads the ServiceMonitor. It replaces `replicas`.
keda:
  enabled: false
  prometheusAddress: http://prometheus-operated.monitoring.svc:9090
  minReplicas: 1
  maxReplicas: 4
  # A queue adds pods.
  waitingPerReplica: 5
  # Running sequences keep them, once the queue is gone.
  runningPerReplica: 64
  scaleDownDelaySeconds: 600

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

fullnameOverride: ""
podLabels: {}
podAnnotations: {}
serviceAccountName: ""
runtimeClassName: ""
priorityClassName: ""
nodeSelector: {}
affinity: {}
topologySpreadConstraints: []
tolerations:
  - key: nvidia.com/gpu
    operator: Exists
    effect: NoSchedule
extraVolumes: []
extraVolumeMounts: []
