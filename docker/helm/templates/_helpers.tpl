{{- define "prefrontal.name" -}}
{{- $name := ternary .Release.Name (printf "%s-prefrontal" .Release.Name) (contains "prefrontal" .Release.Name) -}}
{{- .Values.fullnameOverride | default $name | trunc 63 | trimSuffix "-" -}}
{{- end }}

{{- define "prefrontal.selector" -}}
app.kubernetes.io/name: prefrontal
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Ends in the labels, so that a caller can add more. */}}
{{- define "prefrontal.metadata" -}}
name: {{ include "prefrontal.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "prefrontal.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The label matchers for this release's series, as its ServiceMonitor labels them. */}}
{{- define "prefrontal.series" -}}
job="{{ include "prefrontal.name" . }}", namespace="{{ .Release.Namespace }}"
{{- end }}

{{- define "prefrontal.keysSecret" -}}
{{- if and .Values.apiKeys.existingSecret .Values.apiKeys.keys -}}
{{- fail "Give apiKeys.existingSecret or apiKeys.keys, not both." -}}
{{- end -}}
{{- if .Values.apiKeys.keys -}}
{{- include "prefrontal.name" . -}}
{{- else -}}
{{- .Values.apiKeys.existingSecret -}}
{{- end -}}
{{- end }}

{{- define "prefrontal.keysFile" -}}
{{- range .Values.apiKeys.keys -}}
{{ .key }}{{ with .name }} name={{ . }}{{ end }}{{ with .maxSequences }} max_sequences={{ int . }}{{ end }}
{{ end -}}
{{- end }}

{{- define "prefrontal.args" -}}
- {{ .Values.model | quote }}
- --host=0.0.0.0
- --port=8000
- --device=cuda
- --tensor-parallel-size={{ .Values.gpu.tensorParallelSize | default .Values.gpu.count | int }}
- --shutdown-timeout={{ int .Values.shutdown.drainSeconds }}
{{- range .Values.servedModelNames }}
- {{ printf "--served-model-name=%s" . | quote }}
{{- end }}
{{- if include "prefrontal.keysSecret" . }}
- --api-key-file=/etc/prefrontal/keys
{{- end }}
{{- /* `quote` alone would write 1048576 as 1.048576e+06, and a map in Go's syntax. */}}
{{- range .Values.extraArgs }}
- {{ ternary . (toJson .) (kindIs "string" .) | quote }}
{{- end }}
{{- end }}
