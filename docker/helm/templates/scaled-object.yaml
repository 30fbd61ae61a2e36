{{- if .Values.keda.enabled }}
{{- if gt (int .Values.keda.minReplicas) (int .Values.keda.maxReplicas) }}
{{- fail "keda.minReplicas is above keda.maxReplicas." }}
{{- end }}
{{- $name := include "prefrontal.name" . }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "prefrontal.metadata" (list . dict) | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ quote $name }}
  minReplicaCount: {{ .Values.keda.minReplicas }}
  maxReplicaCount: {{ .Values.keda.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      {{- /* KEDA refuses its own choice of a name when that is too long. */}}
      {{- if gt (len (print "keda-hpa-" $name)) 63 }}
      name: {{ quote $name }}
      {{- end }}
      behavior:
        # A pod takes minutes to load, and the queue doesn't shrink meanwhile.
        scaleUp:
          policies:
            - {type: Pods, value: 1, periodSeconds: 120}
        scaleDown:
          stabilizationWindowSeconds: {{ int .Values.keda.scaleDownDelaySeconds }}
          policies:
            - {type: Pods, value: 1, periodSeconds: 120}
  triggers:
    {{- range $state := list "waiting" "running" }}
    - type: prometheus
      name: {{ $state }}
      metadata:
        serverAddress: {{ quote $.Values.keda.prometheusAddress }}
        query: 'sum(vllm:num_requests_{{ $state }}{ {{- include "prefrontal.series" $ -}} })'
        threshold: {{ index $.Values.keda (printf "%sPerReplica" $state) | quote }}
        # Without data KEDA then holds the pods that it has, instead of reading it as no load.
        ignoreNullValues: "false"
    {{- end }}
{{- end }}
