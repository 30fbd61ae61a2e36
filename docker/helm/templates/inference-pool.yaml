{{- if and (include "prefrontal.pool" .) .Values.inferencePool.create }}
{{- $picker := .Values.inferencePool.endpointPicker | default dict }}
{{- $port := include "prefrontal.targetPort" . }}
{{- range append (.Values.extraPorts | default list) (dict "name" "http" "containerPort" 8000) }}
{{- if eq (toString .name) $port }}{{ $port = int .containerPort | toString }}{{ end }}
{{- end }}
{{- if not (atoi $port) }}
{{- fail (printf "An InferencePool needs the number of service.targetPort, and no container has a port named %s." $port) }}
{{- end }}
{{- if and (include "prefrontal.tls" .) (eq $port "8000") }}
{{- fail "A gateway calls the pods of an InferencePool without TLS. Turn TLS in the pod off, or give service.targetPort a sidecar's port." }}
{{- end }}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  {{- include "prefrontal.metadata" (list . .Values.inferencePool) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "prefrontal.selector" . | nindent 6 }}
  targetPorts:
    - number: {{ $port }}
  endpointPickerRef:
    name: {{ $picker.name | default nil | required "inferencePool.create needs inferencePool.endpointPicker.name." | quote }}
    port:
      number: {{ $picker.port | required "inferencePool.create needs inferencePool.endpointPicker.port." }}
    failureMode: {{ $picker.failureMode | required "inferencePool.create needs inferencePool.endpointPicker.failureMode." }}
{{- end }}
