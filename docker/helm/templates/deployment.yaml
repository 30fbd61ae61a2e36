{{- $keys := include "prefrontal.keysSecret" . -}}
{{- $claim := .Values.cache.existingClaim | default (ternary (include "prefrontal.name" .) "" .Values.cache.createClaim) -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "prefrontal.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.keda.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  strategy:
    type: {{ .Values.strategy.type }}
    {{- if eq .Values.strategy.type "RollingUpdate" }}
    rollingUpdate: {{- toYaml .Values.strategy.rollingUpdate | nindent 6 }}
    {{- end }}
  # The image is pulled before the start-up probe begins to count.
  progressDeadlineSeconds: {{ add .Values.startupSeconds 900 }}
  selector:
    matchLabels: {{- include "prefrontal.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "prefrontal.selector" . | nindent 8 }}
        {{- with .Values.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations:
        # Keys are read at start-up, so new keys need new pods.
        checksum/keys: {{ include "prefrontal.keysFile" . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      # A Service named prefrontal or vllm would set PREFRONTAL_PORT or VLLM_PORT to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add .Values.shutdown.preStopSeconds .Values.shutdown.drainSeconds 15 }}
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- range list "serviceAccountName" "runtimeClassName" "priorityClassName" "nodeSelector" "affinity" "tolerations" "topologySpreadConstraints" }}
      {{- if index $.Values . }}{{ pick $.Values . | toYaml | nindent 6 }}{{ end }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      containers:
        - name: prefrontal
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: {{- include "prefrontal.args" . | nindent 12 }}
          {{- if or .Values.huggingFaceSecret .Values.extraEnv }}
          env:
            {{- with .Values.huggingFaceSecret }}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: token}
            {{- end }}
            {{- with .Values.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          {{- end }}
          ports:
            - {name: http, containerPort: 8000}
          {{- $gpus := dict "limits" (dict .Values.gpu.resource .Values.gpu.count) }}
          resources: {{- merge $gpus (deepCopy (.Values.resources | default dict)) | toYaml | nindent 12 }}
          securityContext: {{- toYaml .Values.securityContext | nindent 12 }}
          # The server's last words say why it gave up.
          terminationMessagePolicy: FallbackToLogsOnError
          startupProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: {{ div (add .Values.startupSeconds 4) 5 }}
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 2
          # The server restarts a dead engine itself, and exits if that doesn't help.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ int .Values.shutdown.preStopSeconds | quote }}]
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
            - {name: tmp, mountPath: /tmp}
            {{- if $keys }}
            - {name: keys, mountPath: /etc/prefrontal, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - name: cache
          {{- if $claim }}
          persistentVolumeClaim: {claimName: {{ quote $claim }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ .Values.sharedMemory }}}
        - name: tmp
          emptyDir: {}
        {{- if $keys }}
        - name: keys
          secret:
            secretName: {{ quote $keys }}
            items:
              - {key: keys, path: keys}
        {{- end }}
        {{- with .Values.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
