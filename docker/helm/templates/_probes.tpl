{{/* "true" if the server speaks TLS, and else empty. */}}
{{- define "prefrontal.tls" -}}
{{- $flags := include "prefrontal.flags" . | fromJson -}}
{{- $tls := .Values.tls | default dict -}}
{{- if or $tls.existingSecret (include "prefrontal.setting" (list . "--ssl-certfile")) -}}
true
{{- else if $tls.enabled -}}
{{- if not (or .Values.envFrom (hasKey $flags "--config")) -}}
{{- fail "tls.enabled is on, but the server gets no certificate. Give tls.existingSecret." -}}
{{- end -}}
true
{{- end -}}
{{- end }}

{{- define "prefrontal.scheme" -}}
{{- ternary "http" "https" (empty (include "prefrontal.tls" .)) -}}
{{- end }}

{{- define "prefrontal.defaultProbes" -}}
startup:
  httpGet: {path: /ready, port: http}
  periodSeconds: 5
  timeoutSeconds: 3
readiness:
  httpGet: {path: /ready, port: http}
  periodSeconds: 3
  timeoutSeconds: 3
  failureThreshold: 2
# The server restarts a dead engine itself, and exits if that doesn't help.
liveness:
  httpGet: {path: /health, port: http}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
{{- end }}

{{/* The container's three probes, with the fields of the value `probes` over the defaults. */}}
{{- define "prefrontal.probes" -}}
{{- $probes := dict -}}
{{- range $kind, $probe := include "prefrontal.defaultProbes" . | fromYaml -}}
  {{- $own := get ($.Values.probes | default dict) $kind | default dict -}}
  {{- if or $own.exec $own.tcpSocket -}}
    {{- $_ := unset $probe "httpGet" -}}
  {{- else if include "prefrontal.tls" $ -}}
    {{- $_ := set $probe.httpGet "scheme" "HTTPS" -}}
    {{- if and (not $own.httpGet) (eq (include "prefrontal.setting" (list $ "--ssl-cert-reqs")) "2") -}}
      {{- fail (printf "--ssl-cert-reqs 2 demands a client certificate, and the kubelet has none. Give probes.%s an exec that sends one." $kind) -}}
    {{- end -}}
  {{- end -}}
  {{- if eq $kind "startup" -}}
    {{- $period := $own.periodSeconds | default $probe.periodSeconds -}}
    {{- $_ := set $probe "failureThreshold" (div (add $.Values.startupSeconds $period -1) $period) -}}
  {{- end -}}
  {{- $_ := set $probes (printf "%sProbe" $kind) (mergeOverwrite $probe $own) -}}
{{- end -}}
{{- toYaml $probes -}}
{{- end }}
