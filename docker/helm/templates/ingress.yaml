{{- if (.Values.ingress).enabled }}
{{- $ingress := .Values.ingress }}
{{- /* Left alone, ingress-nginx refuses a body of over 1 MB, and ends a reply that takes over a minute to begin. */}}
{{- $nginx := dict
  "nginx.ingress.kubernetes.io/backend-protocol" (include "prefrontal.scheme" . | upper)
  "nginx.ingress.kubernetes.io/proxy-body-size" "0"
  "nginx.ingress.kubernetes.io/proxy-buffering" "off"
  "nginx.ingress.kubernetes.io/proxy-read-timeout" "3600"
}}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- $own := dict "labels" $ingress.labels "annotations" (mergeOverwrite $nginx ($ingress.annotations | default dict)) }}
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
          {{- range .paths | default (list dict) }}
          - path: {{ .path | default "/" | quote }}
            pathType: {{ .pathType | default "Prefix" }}
            backend:
              service:
                name: {{ include "prefrontal.name" $ }}
                port: {name: http}
          {{- end }}
    {{- end }}
{{- end }}
