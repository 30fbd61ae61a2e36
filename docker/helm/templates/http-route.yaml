{{- if (.Values.httpRoute).enabled }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "prefrontal.metadata" (list . .Values.httpRoute) | nindent 2 }}
spec:
  {{- $gateways := .Values.httpRoute.parentRefs | default nil | required "httpRoute.enabled needs httpRoute.parentRefs." }}
  parentRefs: {{- toYaml $gateways | nindent 4 }}
  {{- with .Values.httpRoute.hostnames }}
  hostnames: {{- toYaml . | nindent 4 }}
  {{- end }}
  rules:
    - backendRefs:
        - {name: {{ include "prefrontal.name" . }}, port: {{ .Values.service.port }}}
      # No limit, since a gateway's own may cut a long reply.
      timeouts: {request: 0s}
{{- end }}
