{{/* Helm drops a section that a values file leaves empty, such as a bare `tls:`, so an optional one may be missing. */}}

{{- define "prefrontal.name" -}}
{{- $name := ternary .Release.Name (printf "%s-prefrontal" .Release.Name) (contains "prefrontal" .Release.Name) -}}
{{- .Values.fullnameOverride | default $name | trunc 63 | trimSuffix "-" -}}
{{- end }}

{{- define "prefrontal.selector" -}}
app.kubernetes.io/name: prefrontal
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes (list ROOT OWN). OWN may have the object's own `name`, `labels` and `annotations`. */}}
{{- define "prefrontal.metadata" -}}
{{- $root := first . -}}
{{- $own := last . -}}
{{- $origin := dict "app.kubernetes.io/version" $root.Chart.AppVersion "app.kubernetes.io/managed-by" $root.Release.Service -}}
name: {{ $own.name | default (include "prefrontal.name" $root) | quote }}
namespace: {{ $root.Release.Namespace | quote }}
labels: {{- mergeOverwrite $origin (include "prefrontal.labels" (list $root $own.labels) | fromYaml) | toYaml | nindent 2 }}
{{- with mergeOverwrite dict ($root.Values.commonAnnotations | default dict) ($own.annotations | default dict) }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* Takes (list ROOT LABELS). Those labels, with the selector and commonLabels. */}}
{{- define "prefrontal.labels" -}}
{{- $labels := include "prefrontal.selector" (first .) | fromYaml -}}
{{- range $name, $value := (first .).Values.commonLabels -}}
{{- if hasKey $labels $name }}{{ fail (printf "commonLabels can't set %s, by which the chart selects its pods." $name) }}{{ end -}}
{{- $_ := set $labels $name $value -}}
{{- end -}}
{{- mergeOverwrite $labels (last . | default dict) | toYaml -}}
{{- end }}

{{- define "prefrontal.image" -}}
{{- $image := .Values.image -}}
{{- if $image.digest -}}
{{ $image.repository }}{{ with $image.tag }}:{{ . }}{{ end }}@{{ $image.digest }}
{{- else -}}
{{ $image.repository }}:{{ $image.tag | default .Chart.AppVersion }}
{{- end -}}
{{- end }}

{{/* Empty for the namespace's default account. */}}
{{- define "prefrontal.serviceAccount" -}}
{{- $account := .Values.serviceAccount | default dict -}}
{{- if and $account.name .Values.serviceAccountName (ne $account.name .Values.serviceAccountName) -}}
{{- fail "Give serviceAccount.name or serviceAccountName, not both." -}}
{{- end -}}
{{- coalesce $account.name .Values.serviceAccountName (and $account.create (include "prefrontal.name" .)) | default "" -}}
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
{{ .key }}{{ with .name }} name={{ . }}{{ end }}{{ with .group }} group={{ . }}{{ end }}
{{- with .maxSequences }} max_sequences={{ int . }}{{ end }}
{{- if .admin }} admin{{ end }}{{ range .options }} {{ . }}{{ end }}
{{ end -}}
{{- end }}

{{/* Empty without the SQLite store. */}}
{{- define "prefrontal.storeClaim" -}}
{{- $sqlite := (.Values.store).sqlite | default dict -}}
{{- if $sqlite.enabled -}}
{{- if .Values.store.postgresqlSecret -}}
{{- fail "Give store.postgresqlSecret or store.sqlite.enabled, not both." -}}
{{- end -}}
{{- if gt (include "prefrontal.maxPods" . | int) 1 -}}
{{- fail "Several pods can't share store.sqlite. Use store.postgresqlSecret." -}}
{{- end -}}
{{- $sqlite.existingClaim | default (printf "%s-store" (include "prefrontal.name" .)) -}}
{{- end -}}
{{- end }}

{{/*
--max-store-bytes for the chart's own claim. Empty if the operator has set it, or may have in envFrom.
Keys' shares and the alert go by this limit, so it must be reached before the volume is full. The rest of the volume
is for SQLite's indexes, free pages and log.
*/}}
{{- define "prefrontal.maxStoreBytes" -}}
{{- $isOwn := and (include "prefrontal.storeClaim" .) (not .Values.store.sqlite.existingClaim) -}}
{{- if and $isOwn (not .Values.envFrom) (not (include "prefrontal.setting" (list . "--max-store-bytes"))) -}}
{{- $size := .Values.store.sqlite.size | required "store.sqlite.enabled needs store.sqlite.size." -}}
{{- $units := dict "K" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 0x400 "Mi" 0x100000 "Gi" 0x40000000 "Ti" 0x10000000000 -}}
{{- $bytes := mulf (regexFind "^[0-9.]+" $size) (get $units (regexFind "[KMGT]i?$" $size)) | int64 -}}
{{- /* Half. A claim of under 20Gi keeps as much of the server's default, 10 GiB, as three quarters of it hold. */ -}}
{{- max (div $bytes 2) (min 0x280000000 (div (mul $bytes 3) 4)) -}}
{{- end -}}
{{- end }}

{{- define "prefrontal.maxPods" -}}
{{- ternary .Values.keda.maxReplicas .Values.replicas .Values.keda.enabled | int -}}
{{- end }}
