{{/*
The tensor-parallel size: the one that is given, or else the one that uses all of the pod's GPUs.
It fails if the sizes need more or fewer GPUs than the pod has.

An engine needs tensor × pipeline × prefill-context GPUs. A pod runs its local engines; with --nnodes, it runs an
equal share of all engines.
*/}}
{{- define "prefrontal.tensorParallelSize" -}}
{{- $flags := include "prefrontal.flags" . | fromJson -}}
{{- $count := int .Values.gpu.count -}}

{{- /* The chart can't see into a --config file, or a $(VARIABLE) that Kubernetes fills in. */ -}}
{{- $checks := not (or .Values.gpu.skipCountCheck (hasKey $flags "--config")) -}}
{{- $sizes := dict -}}
{{- range $name, $value := $flags -}}
  {{- if regexMatch "-parallel-size|--nnodes" $name -}}
    {{- if contains "$(" $value -}}
      {{- $checks = false -}}
    {{- else if regexMatch "^[+]?0*[1-9][0-9]*$" $value -}}
      {{- $_ := set $sizes $name (atoi $value) -}}
    {{- else if and (eq $name "--data-parallel-size-local") (eq $value "0") -}}
      {{- $checks = false -}}
    {{- else -}}
      {{- fail (printf "%s in extraArgs needs a whole number above 0, and has %q." $name $value) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}

{{- $pipeline := get $sizes "--pipeline-parallel-size" | default 1 -}}
{{- $prefill := get $sizes "--prefill-context-parallel-size" | default 1 -}}
{{- $nodes := get $sizes "--nnodes" | default 1 -}}
{{- $engines := get $sizes "--data-parallel-size" | default 1 -}}
{{- if eq $nodes 1 -}}
  {{- if hasKey $flags "--data-parallel-rank" -}}
    {{- $engines = 1 -}}
  {{- else if hasKey $flags "--data-parallel-size-local" -}}
    {{- $engines = get $sizes "--data-parallel-size-local" | default 1 -}}
  {{- end -}}
{{- end -}}

{{- $gpus := mul $count $nodes -}}
{{- $others := mul $pipeline $prefill $engines -}}
{{- $divides := eq (mod $gpus $others) 0 -}}
{{- $given := get $sizes "--tensor-parallel-size" | default .Values.gpu.tensorParallelSize -}}
{{- $tensor := $given | default (ternary (div $gpus $others) $count $divides) | int -}}

{{- if and $checks (ne (mul $tensor $others) $gpus) -}}
  {{- $factors := printf "pipeline %d, prefill context %d, data %d" $pipeline $prefill $engines -}}
  {{- $need := printf "a multiple of %d GPUs (%s)" $others $factors -}}
  {{- if $given }}{{ $need = printf "%d GPUs (tensor %d, %s)" (mul $tensor $others) $tensor $factors }}{{ end -}}
  {{- if gt $nodes 1 }}{{ $need = printf "%s on %d nodes" $need $nodes }}{{ end -}}
  {{- fail (printf "gpu.count is %d, but the parallel sizes need %s. Change gpu.count, gpu.tensorParallelSize or the sizes in extraArgs." $count $need) -}}
{{- end -}}
{{- $tensor -}}
{{- end }}
