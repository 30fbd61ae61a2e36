{{- if .Values.prometheusRule.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "prefrontal.metadata" (list . .Values.prometheusRule) | nindent 2 }}
spec:
  {{- .Files.Get "monitoring/alerts.yaml" | replace `job="prefrontal"` (include "prefrontal.series" .) | fromYaml | toYaml | nindent 2 }}
{{- end }}
