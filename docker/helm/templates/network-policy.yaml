{{- if (.Values.networkPolicy).enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "prefrontal.metadata" (list . dict) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "prefrontal.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: {{ include "prefrontal.targetPort" . }}
        {{- range .Values.service.extraPorts }}
        - {port: {{ include "prefrontal.podPort" (list $ (.targetPort | default .port)) }}, protocol: {{ .protocol | default "TCP" }}}
        {{- end }}
      {{- with .Values.networkPolicy.from }}
      from: {{- concat . (include "prefrontal.poolPeers" $ | fromJsonArray) | toYaml | nindent 8 }}
        # The pod of `helm test`.
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: prefrontal-check
              app.kubernetes.io/instance: {{ $.Release.Name | quote }}
      {{- end }}
    {{- if (.Values.render).enabled }}
    {{- $peers := concat (.Values.render.from | default list) (include "prefrontal.pickerPeers" . | fromJsonArray) }}
    {{- if not $peers }}{{ fail "With a networkPolicy and no inferencePool, render.from must say who may call the render port." }}{{ end }}
    - ports:
        - port: render
      from: {{- toYaml $peers | nindent 8 }}
    {{- end }}
{{- end }}
