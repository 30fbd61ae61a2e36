{{- if (.Values.render).enabled }}
# Apart from the main Service, which may be a load balancer, and to which the Ingress and the HTTPRoute lead.
apiVersion: v1
kind: Service
metadata:
  {{- include "prefrontal.metadata" (list . (dict "name" (include "prefrontal.renderName" .))) | nindent 2 }}
spec:
  type: ClusterIP
  selector: {{- include "prefrontal.selector" . | nindent 4 }}
  ports:
    - {name: render, port: {{ int .Values.render.port }}, targetPort: render}
{{- end }}
