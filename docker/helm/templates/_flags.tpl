{{/* extraArgs as the words that the server gets, in JSON. `quote` would write 1048576 as 1.048576e+06. */}}
{{- define "prefrontal.words" -}}
{{- $words := list -}}
{{- range .Values.extraArgs -}}
{{- $words = append $words (ternary . (toJson .) (kindIs "string" .)) -}}
{{- end -}}
{{- toJson $words -}}
{{- end }}

{{/*
The flags in extraArgs that the chart must follow, as JSON that maps each one's full name to its value.

They are read as the server reads them: with dashes or underscores, by their short name or a prefix, with the value
after `=` or in the next word. The last one wins.
*/}}
{{- define "prefrontal.flags" -}}
{{- $short := dict
  "-tp" "--tensor-parallel-size"
  "-pp" "--pipeline-parallel-size"
  "-pcp" "--prefill-context-parallel-size"
  "-dp" "--data-parallel-size"
  "-dpl" "--data-parallel-size-local"
  "-dpn" "--data-parallel-rank"
  "-n" "--nnodes"
-}}
{{- $known := concat (values $short) (list "--config" "--ssl-certfile" "--ssl-cert-reqs") | sortAlpha -}}
{{- $words := include "prefrontal.words" . | fromJsonArray -}}
{{- $flags := dict -}}
{{- range $index, $word := $words -}}
  {{- $word = regexReplaceAll "^-n([0-9]+)$" $word "-n=${1}" -}}
  {{- $given := regexFind "^-[^= ]+" $word -}}
  {{- $start := get $short $given | default (replace "_" "-" $given) -}}
  {{- /* In this order, a flag comes before those whose names begin with it. */ -}}
  {{- $name := "" -}}
  {{- range $known -}}
    {{- if and (not $name) (gt (len $start) 2) (hasPrefix $start .) }}{{ $name = . }}{{ end -}}
  {{- end -}}
  {{- if $name -}}
    {{- $rest := trimPrefix $given $word -}}
    {{- if hasPrefix " " $rest -}}
      {{- fail (printf "extraArgs has %q as one word. Give the flag and its value apart, or join them with =." $word) -}}
    {{- end -}}
    {{- $next := index (append $words "") (add1 $index) -}}
    {{- $_ := set $flags $name (ternary $next (trimPrefix "=" $rest) (empty $rest) | trim) -}}
  {{- end -}}
{{- end -}}
{{- toJson $flags -}}
{{- end }}

{{- define "prefrontal.args" -}}
- {{ .Values.model | quote }}
- --host=0.0.0.0
- --port=8000
- --device=cuda
- --tensor-parallel-size={{ include "prefrontal.tensorParallelSize" . }}
- --shutdown-timeout={{ int .Values.shutdown.drainSeconds }}
{{- range .Values.servedModelNames }}
- {{ printf "--served-model-name=%s" . | quote }}
{{- end }}
{{- if include "prefrontal.keysSecret" . }}
- --api-key-file=/etc/prefrontal/keys
{{- end }}
{{- if (.Values.tls).existingSecret }}
- --ssl-certfile=/etc/prefrontal-tls/tls.crt
- --ssl-keyfile=/etc/prefrontal-tls/tls.key
{{- end }}
{{- if include "prefrontal.storeClaim" . }}
- --store=/store/responses.db
{{- end }}
{{- range include "prefrontal.words" . | fromJsonArray }}
- {{ quote . }}
{{- end }}
{{- end }}
