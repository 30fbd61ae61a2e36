{{- if .Values.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "prefrontal.metadata" (list . .Values.dashboard) | nindent 2 }}
data:
  prefrontal.json: | {{- .Files.Get "monitoring/dashboard.json" | nindent 4 }}
{{- end }}
