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
  {{- $matches := include "prefrontal.routeMatches" . | fromJson }}
  {{- $timeouts := include "prefrontal.routeTimeouts" . | fromJson }}
  {{- $backends := dict
    "pool" (dict "group" "inference.networking.k8s.io" "kind" "InferencePool" "name" (include "prefrontal.pool" .))
    "service" (dict "name" (include "prefrontal.name" .) "port" .Values.service.port)
  }}
  rules:
    {{- range $kind, $backend := $backends }}
    {{- /* Before version 1.2 of the Gateway API, a rule may have only eight matches. */}}
    {{- range chunk 8 (get $matches $kind) }}
    - matches: {{- toYaml . | nindent 8 }}
      backendRefs: {{- list $backend | toYaml | nindent 8 }}
      {{- with $timeouts }}
      timeouts: {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- end }}
    {{- end }}
{{- end }}
