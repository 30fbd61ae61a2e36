{{- if .Values.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "prefrontal.metadata" . | nindent 2 }}
    {{- with .Values.dashboard.labels }}{{ toYaml . | nindent 4 }}{{ end }}
data:
  prefrontal.json: | {{- .Files.Get "monitoring/dashboard.json" | nindent 4 }}
{{- end }}
