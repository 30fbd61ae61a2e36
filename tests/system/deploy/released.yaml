# The default values of the chart at commit 19eae41, and what Helm rendered from it for three sets of values.
# Left out: the dashboard, the alerts, and the pods' annotation checksum/keys, which restarted them for new keys.
defaults:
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
cases:
  plain:
    values: {}
    manifests:
      PodDisruptionBudget:
        apiVersion: policy/v1
        kind: PodDisruptionBudget
        metadata:
          name: chat-prefrontal
          namespace: models
          labels: {app.kubernetes.io/name: prefrontal, app.kubernetes.io/instance: chat, app.kubernetes.io/version: 0.1.0,
            app.kubernetes.io/managed-by: Helm}
        spec:
          maxUnavailable: 1
          unhealthyPodEvictionPolicy: AlwaysAllow
          selector:
            matchLabels: {app.kubernetes.io/name: prefrontal, app.kubernetes.io/instance: chat}
      Service:
        apiVersion: v1
        kind: Service
        metadata:
          name: chat-prefrontal
          namespace: models
          labels: {app.kubernetes.io/name: prefrontal, app.kubernetes.io/instance: chat, app.kubernetes.io/version: 0.1.0,
            app.kubernetes.io/managed-by: Helm}
        spec:
          type: ClusterIP
          selector: {app.kubernetes.io/name: prefrontal, app.kubernetes.io/instance: chat}
          ports:
          - {name: http, port: 8000, targetPort: http}
      Deployment:
        apiVersion: apps/v1
        kind: Deployment
        metadata:
          name: chat-prefrontal
          namespace: models
          labels: {app.kubernetes.io/name: prefrontal, app.kubernetes.io/instance: chat, app.kubernetes.io/version: 0.1.0,
            app.kubernetes.io/managed-by: Helm}
        spec:
          replicas: 1
          strategy:
            type: RollingUpdate
            rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
          progressDeadlineSeconds: 2700
          selector:
            matchLabels: {app.kubernetes.io/name: prefrontal, app.kubernetes.io/instance: chat}
          template:
            metadata:
              labels: {app.kubernetes.io/name: prefrontal, app.kubernetes.io/instance: chat}
            spec:
              enableServiceLinks: false
              automountServiceAccountToken: false
              terminationGracePeriodSeconds: 75
              securityContext:
                fsGroup: 10001
                fsGroupChangePolicy: OnRootMismatch
                runAsGroup: 10001
                runAsNonRoot: true
                runAsUser: 10001
                seccompProfile: {type: RuntimeDefault}
              tolerations:
              - {effect: NoSchedule, key: nvidia.com/gpu, operator: Exists}
              containers:
              - name: prefrontal
                image: prefrontal:0.1.0
                imagePullPolicy: IfNotPresent
                args: [HuggingFaceTB/SmolLM3-3B, --host=0.0.0.0, --port=8000, --device=cuda, --tensor-parallel-size=1,
                  --shutdown-timeout=45]
                ports:
                - {name: http, containerPort: 8000}
                resources:
                  limits: {nvidia.com/gpu: 1}
                  requests: {cpu: 4, memory: 16Gi}
                securityContext:
                  allowPrivilegeEscalation: false
                  capabilities:
                    drop: [ALL]
                  readOnlyRootFilesystem: true
                terminationMessagePolicy: FallbackToLogsOnError
                startupProbe:
                  httpGet: {path: /ready, port: http}
                  periodSeconds: 5
                  timeoutSeconds: 3
                  failureThreshold: 360
                readinessProbe:
                  httpGet: {path: /ready, port: http}
                  periodSeconds: 3
                  timeoutSeconds: 3
                  failureThreshold: 2
                livenessProbe:
                  httpGet: {path: /health, port: http}
                  periodSeconds: 10
                  timeoutSeconds: 5
                  failureThreshold: 6
                lifecycle:
                  preStop:
                    exec:
                      command: [sleep, '15']
                volumeMounts:
                - {name: cache, mountPath: /cache}
                - {name: shm, mountPath: /dev/shm}
                - {name: tmp, mountPath: /tmp}
              volumes:
              - name: cache
                emptyDir: {}
              - name: shm
                emptyDir: {medium: Memory, sizeLimit: 8Gi}
              - name: tmp
                emptyDir: {}
  full:
    values:
      model: Qwen/Qwen3-32B
      servedModelNames: [qwen, default]
      extraArgs:
      - --max-model-len
      - 1048576
      - --effort-budgets
      - {low: 512}
      extraEnv:
      - {name: VLLM_NO_USAGE_STATS, value: '1'}
      image:
        pullSecrets: [registry]
      gpu: {count: 4}
      resources:
        limits: {memory: 200Gi}
      cache: {createClaim: true, accessMode: ReadWriteMany, storageClass: fast}
      apiKeys:
        keys:
        - {key: sk-a'"#1, name: team-a, maxSequences: 2000000}
        - {key: sk-b}
      huggingFaceSecret: hub
      shutdown: {preStopSeconds: 5, drainSeconds: 300}
      dashboard: {enabled: true}
      service:
        port: 80
        annotations: {example.com/tier: '1'}
      nodeSelector: {pool: h100}
      podLabels: {team: a}
      extraVolumes:
      - name: templates
        configMap: {name: templates}
      extraVolumeMounts:
      - {name: templates, mountPath: /templates}
      serviceMonitor:
        enabled: true
        labels: {release: monitoring}
      prometheusRule: {enabled: true}
      keda: {enabled: true}
    manifests:
      PodDisruptionBudget:
        apiVersion: policy/v1
        kind: PodDisruptionBudget
        metadata:
          name: chat-prefrontal
          namespace: models
          labels: {app.kubernetes.io/name: prefrontal, app.kubernetes.io/instance: chat, app.kubernetes.io/version: 0.1.0,
            app.kubernetes.io/managed-by: Helm}
        spec:
          maxUnavailable: 1
          unhealthyPodEvictionPolicy: AlwaysAllow
          selector:
            matchLabels: {app.kubernetes.io/name: prefrontal, app.kubernetes.io/instance: chat}
      Secret:
        apiVersion: v1
        kind: Secret
        metadata:
          name: chat-prefrontal
          namespace: models
          labels: {app.kubernetes.io/name: prefrontal, app.kubernetes.io/instance: chat, app.kubernetes.io/version: 0.1.0,
            app.kubernetes.io/managed-by: Helm}
        data: {keys: c2stYSciIzEgbmFtZT10ZWFtLWEgbWF4X3NlcXVlbmNlcz0yMDAwMDAwCnNrLWIK}
      ConfigMap:
        apiVersion: v1
        kind: ConfigMap
        metadata:
          name: chat-prefrontal
          namespace: models
          labels: {app.kubernetes.io/name: prefrontal, app.kubernetes.io/instance: chat, app.kubernetes.io/version: 0.1.0,
            app.kubernetes.io/managed-by: Helm, grafana_dashboard: '1'}
      PersistentVolumeClaim:
        apiVersion: v1
        kind: PersistentVolumeClaim
        metadata:
          name: chat-prefrontal
          namespace: models
          labels: {app.kubernetes.io/name: prefrontal, app.kubernetes.io/instance: chat, app.kubernetes.io/version: 0.1.0,
            app.kubernetes.io/managed-by: Helm}
        spec:
          accessModes: [ReadWriteMany]
          storageClassName: fast
          resources:
            requests: {storage: 100Gi}
      Service:
        apiVersion: v1
        kind: Service
        metadata:
          name: chat-prefrontal
          namespace: models
          labels: {app.kubernetes.io/name: prefrontal, app.kubernetes.io/instance: chat, app.kubernetes.io/version: 0.1.0,
            app.kubernetes.io/managed-by: Helm}
          annotations: {example.com/tier: '1'}
        spec:
          type: ClusterIP
          selector: {app.kubernetes.io/name: prefrontal, app.kubernetes.io/instance: chat}
          ports:
          - {name: http, port: 80, targetPort: http}
      Deployment:
        apiVersion: apps/v1
        kind: Deployment
        metadata:
          name: chat-prefrontal
          namespace: models
          labels: {app.kubernetes.io/name: prefrontal, app.kubernetes.io/instance: chat, app.kubernetes.io/version: 0.1.0,
            app.kubernetes.io/managed-by: Helm}
        spec:
          strategy:
            type: RollingUpdate
            rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
          progressDeadlineSeconds: 2700
          selector:
            matchLabels: {app.kubernetes.io/name: prefrontal, app.kubernetes.io/instance: chat}
          template:
            metadata:
              labels: {app.kubernetes.io/name: prefrontal, app.kubernetes.io/instance: chat, team: a}
            spec:
              enableServiceLinks: false
              automountServiceAccountToken: false
              terminationGracePeriodSeconds: 320
              securityContext:
                fsGroup: 10001
                fsGroupChangePolicy: OnRootMismatch
                runAsGroup: 10001
                runAsNonRoot: true
                runAsUser: 10001
                seccompProfile: {type: RuntimeDefault}
              nodeSelector: {pool: h100}
              tolerations:
              - {effect: NoSchedule, key: nvidia.com/gpu, operator: Exists}
              imagePullSecrets:
              - {name: registry}
              containers:
              - name: prefrontal
                image: prefrontal:0.1.0
                imagePullPolicy: IfNotPresent
                args: [Qwen/Qwen3-32B, --host=0.0.0.0, --port=8000, --device=cuda, --tensor-parallel-size=4, --shutdown-timeout=300,
                  --served-model-name=qwen, --served-model-name=default, --api-key-file=/etc/prefrontal/keys, --max-model-len,
                  '1048576', --effort-budgets, '{"low":512}']
                env:
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: hub, key: token}
                - {name: VLLM_NO_USAGE_STATS, value: '1'}
                ports:
                - {name: http, containerPort: 8000}
                resources:
                  limits: {memory: 200Gi, nvidia.com/gpu: 4}
                  requests: {cpu: 4, memory: 16Gi}
                securityContext:
                  allowPrivilegeEscalation: false
                  capabilities:
                    drop: [ALL]
                  readOnlyRootFilesystem: true
                terminationMessagePolicy: FallbackToLogsOnError
                startupProbe:
                  httpGet: {path: /ready, port: http}
                  periodSeconds: 5
                  timeoutSeconds: 3
                  failureThreshold: 360
                readinessProbe:
                  httpGet: {path: /ready, port: http}
                  periodSeconds: 3
                  timeoutSeconds: 3
                  failureThreshold: 2
                livenessProbe:
                  httpGet: {path: /health, port: http}
                  periodSeconds: 10
                  timeoutSeconds: 5
                  failureThreshold: 6
                lifecycle:
                  preStop:
                    exec:
                      command: [sleep, '5']
                volumeMounts:
                - {name: cache, mountPath: /cache}
                - {name: shm, mountPath: /dev/shm}
                - {name: tmp, mountPath: /tmp}
                - {name: keys, mountPath: /etc/prefrontal, readOnly: true}
                - {mountPath: /templates, name: templates}
              volumes:
              - name: cache
                persistentVolumeClaim: {claimName: chat-prefrontal}
              - name: shm
                emptyDir: {medium: Memory, sizeLimit: 8Gi}
              - name: tmp
                emptyDir: {}
              - name: keys
                secret:
                  secretName: chat-prefrontal
                  items:
                  - {key: keys, path: keys}
              - configMap: {name: templates}
                name: templates
      PrometheusRule:
        apiVersion: monitoring.coreos.com/v1
        kind: PrometheusRule
        metadata:
          name: chat-prefrontal
          namespace: models
          labels: {app.kubernetes.io/name: prefrontal, app.kubernetes.io/instance: chat, app.kubernetes.io/version: 0.1.0,
            app.kubernetes.io/managed-by: Helm}
      ScaledObject:
        apiVersion: keda.sh/v1alpha1
        kind: ScaledObject
        metadata:
          name: chat-prefrontal
          namespace: models
          labels: {app.kubernetes.io/name: prefrontal, app.kubernetes.io/instance: chat, app.kubernetes.io/version: 0.1.0,
            app.kubernetes.io/managed-by: Helm}
        spec:
          scaleTargetRef: {name: chat-prefrontal}
          minReplicaCount: 1
          maxReplicaCount: 4
          advanced:
            horizontalPodAutoscalerConfig:
              behavior:
                scaleUp:
                  policies:
                  - {type: Pods, value: 1, periodSeconds: 120}
                scaleDown:
                  stabilizationWindowSeconds: 600
                  policies:
                  - {type: Pods, value: 1, periodSeconds: 120}
          triggers:
          - type: prometheus
            name: waiting
            metadata: {serverAddress: 'http://prometheus-operated.monitoring.svc:9090', query: 'sum(vllm:num_requests_waiting{job="chat-prefrontal",
                namespace="models"})', threshold: '5', ignoreNullValues: 'false'}
          - type: prometheus
            name: running
            metadata: {serverAddress: 'http://prometheus-operated.monitoring.svc:9090', query: 'sum(vllm:num_requests_running{job="chat-prefrontal",
                namespace="models"})', threshold: '64', ignoreNullValues: 'false'}
      ServiceMonitor:
        apiVersion: monitoring.coreos.com/v1
        kind: ServiceMonitor
        metadata:
          name: chat-prefrontal
          namespace: models
          labels: {app.kubernetes.io/name: prefrontal, app.kubernetes.io/instance: chat, app.kubernetes.io/version: 0.1.0,
            app.kubernetes.io/managed-by: Helm, release: monitoring}
        spec:
          selector:
            matchLabels: {app.kubernetes.io/name: prefrontal, app.kubernetes.io/instance: chat}
          endpoints:
          - {port: http, path: /metrics, interval: 15s}
  own objects:
    values:
      fullnameOverride: llm
      image: {repository: registry.example.com/p, tag: '7'}
      replicas: 2
      gpu: {count: 8, tensorParallelSize: 4}
      extraArgs: [--pipeline-parallel-size, 2, --chat-template, '{{ a <b> & "é" }}

          ']
      apiKeys: {existingSecret: mine}
      cache: {existingClaim: weights}
      startupSeconds: 601
      strategy: {type: Recreate}
      podDisruptionBudget: {enabled: false}
      service: {type: NodePort}
      podAnnotations: {a: '1', b: ''}
      serviceAccountName: reader
      runtimeClassName: nvidia
      priorityClassName: high
    manifests:
      Service:
        apiVersion: v1
        kind: Service
        metadata:
          name: llm
          namespace: models
          labels: {app.kubernetes.io/name: prefrontal, app.kubernetes.io/instance: chat, app.kubernetes.io/version: 0.1.0,
            app.kubernetes.io/managed-by: Helm}
        spec:
          type: NodePort
          selector: {app.kubernetes.io/name: prefrontal, app.kubernetes.io/instance: chat}
          ports:
          - {name: http, port: 8000, targetPort: http}
      Deployment:
        apiVersion: apps/v1
        kind: Deployment
        metadata:
          name: llm
          namespace: models
          labels: {app.kubernetes.io/name: prefrontal, app.kubernetes.io/instance: chat, app.kubernetes.io/version: 0.1.0,
            app.kubernetes.io/managed-by: Helm}
        spec:
          replicas: 2
          strategy: {type: Recreate}
          progressDeadlineSeconds: 1501
          selector:
            matchLabels: {app.kubernetes.io/name: prefrontal, app.kubernetes.io/instance: chat}
          template:
            metadata:
              labels: {app.kubernetes.io/name: prefrontal, app.kubernetes.io/instance: chat}
              annotations: {a: '1', b: ''}
            spec:
              enableServiceLinks: false
              automountServiceAccountToken: false
              terminationGracePeriodSeconds: 75
              securityContext:
                fsGroup: 10001
                fsGroupChangePolicy: OnRootMismatch
                runAsGroup: 10001
                runAsNonRoot: true
                runAsUser: 10001
                seccompProfile: {type: RuntimeDefault}
              serviceAccountName: reader
              runtimeClassName: nvidia
              priorityClassName: high
              tolerations:
              - {effect: NoSchedule, key: nvidia.com/gpu, operator: Exists}
              containers:
              - name: prefrontal
                image: registry.example.com/p:7
                imagePullPolicy: IfNotPresent
                args: [HuggingFaceTB/SmolLM3-3B, --host=0.0.0.0, --port=8000, --device=cuda, --tensor-parallel-size=4,
                  --shutdown-timeout=45, --api-key-file=/etc/prefrontal/keys, --pipeline-parallel-size, '2', --chat-template,
                  '{{ a <b> & "é" }}

                    ']
                ports:
                - {name: http, containerPort: 8000}
                resources:
                  limits: {nvidia.com/gpu: 8}
                  requests: {cpu: 4, memory: 16Gi}
                securityContext:
                  allowPrivilegeEscalation: false
                  capabilities:
                    drop: [ALL]
                  readOnlyRootFilesystem: true
                terminationMessagePolicy: FallbackToLogsOnError
                startupProbe:
                  httpGet: {path: /ready, port: http}
                  periodSeconds: 5
                  timeoutSeconds: 3
                  failureThreshold: 121
                readinessProbe:
                  httpGet: {path: /ready, port: http}
                  periodSeconds: 3
                  timeoutSeconds: 3
                  failureThreshold: 2
                livenessProbe:
                  httpGet: {path: /health, port: http}
                  periodSeconds: 10
                  timeoutSeconds: 5
                  failureThreshold: 6
                lifecycle:
                  preStop:
                    exec:
                      command: [sleep, '15']
                volumeMounts:
                - {name: cache, mountPath: /cache}
                - {name: shm, mountPath: /dev/shm}
                - {name: tmp, mountPath: /tmp}
                - {name: keys, mountPath: /etc/prefrontal, readOnly: true}
              volumes:
              - name: cache
                persistentVolumeClaim: {claimName: weights}
              - name: shm
                emptyDir: {medium: Memory, sizeLimit: 8Gi}
              - name: tmp
                emptyDir: {}
              - name: keys
                secret:
                  secretName: mine
                  items:
                  - {key: keys, path: keys}
