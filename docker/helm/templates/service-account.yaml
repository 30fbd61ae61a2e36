{{- if (.Values.serviceAccount).create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- $own := dict "name" (include "prefrontal.serviceAccount" .) "annotations" .Values.serviceAccount.annotations }}
  {{- include "prefrontal.metadata" (list . $own) | nindent 2 }}
automountServiceAccountToken: {{ .Values.serviceAccount.automount | default false }}
{{- end }}
