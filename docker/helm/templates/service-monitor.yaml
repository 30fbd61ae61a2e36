{{- if .Values.serviceMonitor.enabled }}
{{- $monitor := .Values.serviceMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "prefrontal.metadata" (list . $monitor) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "prefrontal.selector" . | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ $monitor.interval }}
      {{- if include "prefrontal.tls" . }}
      scheme: https
      # Prometheus calls each pod by its IP address, which no certificate names.
      tlsConfig: {{- $monitor.tlsConfig | default (dict "insecureSkipVerify" true) | toYaml | nindent 8 }}
      {{- end }}
      {{- range list "relabelings" "metricRelabelings" }}
      {{- if get $monitor . }}{{ pick $monitor . | toYaml | nindent 6 }}{{ end }}
      {{- end }}
{{- end }}
