{{- if .Values.apiKeys.keys }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "prefrontal.metadata" (list . dict) | nindent 2 }}
data:
  keys: {{ include "prefrontal.keysFile" . | b64enc | quote }}
{{- end }}
