{{- if and .Values.cache.createClaim (not .Values.cache.existingClaim) }}
{{- $pods := include "prefrontal.maxPods" . | int }}
{{- if and (gt $pods 1) (ne .Values.cache.accessMode "ReadWriteMany") }}
{{- fail "Pods on several nodes can share the cache only with cache.accessMode=ReadWriteMany." }}
{{- end }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "prefrontal.metadata" (list . dict) | nindent 2 }}
spec:
  accessModes: [{{ .Values.cache.accessMode }}]
  {{- with .Values.cache.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ .Values.cache.size }}
{{- end }}
