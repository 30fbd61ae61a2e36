{{- $service := .Values.service -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "prefrontal.metadata" (list . $service) | nindent 2 }}
spec:
  type: {{ $service.type }}
  {{- range list "sessionAffinity" "externalTrafficPolicy" "loadBalancerClass" "loadBalancerSourceRanges" }}
  {{- if get $service . }}{{ pick $service . | toYaml | nindent 2 }}{{ end }}
  {{- end }}
  selector: {{- include "prefrontal.selector" . | nindent 4 }}
  ports:
    - name: http
      port: {{ $service.port }}
      targetPort: {{ include "prefrontal.targetPort" . }}
      {{- with $service.nodePort }}
      nodePort: {{ . }}
      {{- end }}
      {{- if include "prefrontal.tls" . }}
      appProtocol: https
      {{- end }}
    {{- range $service.extraPorts }}
    - {{- omit . "targetPort" | toYaml | nindent 6 }}
      {{- with .targetPort }}
      targetPort: {{ include "prefrontal.podPort" (list $ .) }}
      {{- end }}
    {{- end }}
