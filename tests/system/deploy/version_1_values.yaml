# A values file as users store it: a copy of all the values of the chart's first version.
model: HuggingFaceTB/SmolLM3-3B
servedModelNames: []
extraArgs: []
extraEnv: []
image:
  repository: prefrontal
  tag: ''
  pullPolicy: IfNotPresent
  pullSecrets: []
replicas: 1
gpu: {count: 1, resource: nvidia.com/gpu, tensorParallelSize: null}
resources:
  requests: {cpu: 4, memory: 16Gi}
sharedMemory: 8Gi
cache: {existingClaim: '', createClaim: false, size: 100Gi, storageClass: '', accessMode: ReadWriteOnce}
apiKeys:
  existingSecret: ''
  keys: []
huggingFaceSecret: ''
startupSeconds: 1800
shutdown: {preStopSeconds: 15, drainSeconds: 45}
strategy:
  type: RollingUpdate
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
podDisruptionBudget: {enabled: true, maxUnavailable: 1}
service:
  type: ClusterIP
  port: 8000
  annotations: {}
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
dashboard:
  enabled: false
  labels: {grafana_dashboard: '1'}
keda: {enabled: false, prometheusAddress: 'http://prometheus-operated.monitoring.svc:9090', minReplicas: 1, maxReplicas: 4,
  waitingPerReplica: 5, runningPerReplica: 64, scaleDownDelaySeconds: 600}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
fullnameOverride: ''
podLabels: {}
podAnnotations: {}
serviceAccountName: ''
runtimeClassName: ''
priorityClassName: ''
nodeSelector: {}
affinity: {}
topologySpreadConstraints: []
tolerations:
- {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
extraVolumes: []
extraVolumeMounts: []
