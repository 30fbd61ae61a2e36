{{- $name := include "prefrontal.name" . -}}
{{- $keys := include "prefrontal.keysSecret" . -}}
{{- /* Under the server's own name label, the Service would send requests to this pod. */ -}}
{{- $labels := dict "app.kubernetes.io/name" "prefrontal-check" -}}
{{- $hook := dict "helm.sh/hook" "test" "helm.sh/hook-delete-policy" "before-hook-creation" -}}
{{- $own := dict "name" (printf "%s-check" $name) "labels" $labels "annotations" $hook -}}
apiVersion: v1
kind: Pod
metadata:
  {{- include "prefrontal.metadata" (list . $own) | nindent 2 }}
spec:
  restartPolicy: Never
  enableServiceLinks: false
  automountServiceAccountToken: false
  {{- /* The account may hold the secrets for pulling the image. */}}
  {{- with include "prefrontal.serviceAccount" . }}
  serviceAccountName: {{ quote . }}
  {{- end }}
  securityContext: {{- toYaml .Values.podSecurityContext | nindent 4 }}
  {{- /* It needs no GPU, but the server's nodes have the image already. */}}
  {{- range list "nodeSelector" "tolerations" }}
  {{- if index $.Values . }}{{ pick $.Values . | toYaml | nindent 2 }}{{ end }}
  {{- end }}
  {{- with .Values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  containers:
    - name: check
      image: {{ include "prefrontal.image" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      command: [prefrontal, check]
      args:
        - {{ printf "%s://%s:%d" (include "prefrontal.scheme" .) $name (int .Values.service.port) | quote }}
        - --wait={{ int .Values.startupSeconds }}
        {{- if $keys }}
        - --api-key-file=/etc/prefrontal/keys
        {{- end }}
        {{- if include "prefrontal.tls" . }}
        - --insecure
        {{- end }}
      env:
        # A proxy that the server uses for downloads can't reach the Service.
        - {name: no_proxy, value: "*"}
        {{- range .Values.extraEnv }}
        {{- if has .name (list "PREFRONTAL_API_KEY" "VLLM_API_KEY") }}{{ list . | toYaml | nindent 8 }}{{ end }}
        {{- end }}
      {{- with .Values.envFrom }}
      envFrom: {{- toYaml . | nindent 8 }}
      {{- end }}
      resources:
        requests: {cpu: 100m, memory: 128Mi}
        limits: {cpu: "1", memory: 256Mi}
      securityContext: {{- toYaml .Values.securityContext | nindent 8 }}
      terminationMessagePolicy: FallbackToLogsOnError
  {{- if $keys }}
      volumeMounts:
        - {name: keys, mountPath: /etc/prefrontal, readOnly: true}
  volumes:
    - name: keys
      secret:
        secretName: {{ quote $keys }}
        items:
          - {key: keys, path: keys}
  {{- end }}
