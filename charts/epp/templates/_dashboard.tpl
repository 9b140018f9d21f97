{{/* Grafana's JSON for files/dashboard.yaml. */}}
{{- define "epp.dashboard" -}}
{{- $source := dict "type" "prometheus" "uid" "${datasource}" -}}
{{- $rows := include "epp.queries" (list . "files/dashboard.yaml") | replace "[RATE]" "[$__rate_interval]" | fromYamlArray -}}
{{- $panels := list -}}
{{- range $number, $row := $rows -}}
{{- $top := mul $number 9 -}}
{{- $width := div 24 (len $row.panels) -}}
{{- $panels = append $panels (dict "id" (add1 (len $panels)) "type" "row" "title" $row.row "gridPos" (dict "x" 0 "y" $top "w" 24 "h" 1)) -}}
{{- range $column, $panel := $row.panels -}}
{{- $targets := list -}}
{{- range $legend, $query := $panel.queries -}}
{{- $targets = append $targets (dict "refId" (printf "%c" (add 65 (len $targets))) "datasource" $source "expr" $query "legendFormat" $legend) -}}
{{- end -}}
{{- $panels = append $panels (dict
      "id" (add1 (len $panels))
      "type" "timeseries"
      "title" $panel.title
      "description" $panel.about
      "datasource" $source
      "targets" $targets
      "fieldConfig" (dict "defaults" (dict "unit" $panel.unit "min" 0) "overrides" list)
      "gridPos" (dict "x" (mul $column $width) "y" (add1 $top) "w" $width "h" 8)) -}}
{{- end -}}
{{- end -}}
{{- dict
      "uid" (print "epp-" (include "epp.clusterName" . | sha256sum | trunc 16))
      "title" (printf "epp: %s in %s" .Release.Name .Release.Namespace)
      "tags" (list "epp")
      "schemaVersion" 39
      "graphTooltip" 1
      "refresh" "30s"
      "time" (dict "from" "now-1h" "to" "now")
      "templating" (dict "list" (list (dict "name" "datasource" "label" "Prometheus" "type" "datasource" "query" "prometheus")))
      "panels" $panels
    | toPrettyJson -}}
{{- end }}
