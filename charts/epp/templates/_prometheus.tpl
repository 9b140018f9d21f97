{{/* The labels of this release's series in Prometheus. By default, those that the ServiceMonitor gives them. */}}
{{- define "epp.series" -}}
{{ .Values.metrics.seriesSelector | default (printf `namespace="%s",job="%s-metrics"` .Release.Namespace (include "epp.name" .)) }}
{{- end }}

{{/* A file of queries, as JSON, with this release's labels in place of SELECTOR. Takes (list $ PATH). */}}
{{- define "epp.queries" -}}
{{- $root := first . -}}
{{- $escaped := include "epp.series" $root | toJson | trimPrefix `"` | trimSuffix `"` -}}
{{ $root.Files.Get (last .) | fromYamlArray | toJson | replace "{SELECTOR" (print "{" $escaped) }}
{{- end }}

{{/* The rest of a KEDA trigger. Takes (list $ QUERY THRESHOLD ACTIVATION_THRESHOLD). */}}
{{- define "epp.prometheusTrigger" -}}
{{- $scaling := (first .).Values.autoscaling -}}
type: prometheus
{{- with $scaling.authenticationRef }}
authenticationRef: {{ toJson . }}
{{- end }}
metadata:
  {{- /* Missing data must hold the number of pods. Read as 0, it would scale them down. */}}
  {{- $own := dict "query" (index . 1) "threshold" (toString (index . 2)) "activationThreshold" (toString (index . 3)) "ignoreNullValues" "false" }}
  {{- merge $own $scaling.prometheus | toYaml | nindent 2 }}
{{- end }}

{{- define "epp.scalesFromZero" -}}
{{- with (.Values.autoscaling).modelServers }}{{ if and .enabled (not (dig "minReplicas" 1 .)) }}true{{ end }}{{ end -}}
{{- end }}
