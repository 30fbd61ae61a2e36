{{- if (.Values.ingress).enabled }}
{{- $ingress := .Values.ingress }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- $own := dict "labels" $ingress.labels "annotations" (include "prefrontal.ingressAnnotations" . | fromJson) }}
  {{- include "prefrontal.metadata" (list . $own) | nindent 2 }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tls }}
  tls: {{- toYaml . | nindent 4 }}
  {{- end }}
  rules:
    {{- range $ingress.hosts | default nil | required "ingress.enabled needs ingress.hosts." }}
    - host: {{ .host | default "" | quote }}
      http:
        paths:
          {{- range include "prefrontal.ingressPaths" (list $ .paths) | fromJsonArray }}
          - path: {{ quote .path }}
            pathType: {{ .pathType }}
            backend:
              service:
                name: {{ include "prefrontal.name" $ | quote }}
                port: {name: http}
          {{- end }}
    {{- end }}
{{- end }}
