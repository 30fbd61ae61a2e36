{{- $sqlite := (.Values.store).sqlite | default dict }}
{{- if and $sqlite.enabled (not $sqlite.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- /* Unlike the cache, what clients stored can't be fetched again. */}}
  {{- $own := dict "name" (include "prefrontal.storeClaim" .) "annotations" (dict "helm.sh/resource-policy" "keep") }}
  {{- include "prefrontal.metadata" (list . $own) | nindent 2 }}
spec:
  accessModes: [ReadWriteOnce]
  {{- with $sqlite.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ $sqlite.size | required "store.sqlite.enabled needs store.sqlite.size." }}
{{- end }}
