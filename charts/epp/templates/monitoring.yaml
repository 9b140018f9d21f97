{{- $name := include "epp.name" . }}
{{- $alerts := .Values.metrics.alerts | default dict }}
{{- $dashboard := .Values.metrics.dashboard | default dict }}
{{- if $alerts.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "epp.metadata" (list . $name $alerts.labels) }}
spec:
  groups:
    - name: {{ include "epp.clusterName" . | quote }}
      rules:
        {{- range include "epp.queries" (list . "files/alerts.yaml") | fromYamlArray }}
        - alert: {{ .alert }}
          expr: {{ toJson .expr }}
          for: {{ .for }}
          labels:
            severity: {{ .severity }}
            namespace: {{ $.Release.Namespace | quote }}
            pool: {{ $.Release.Name | quote }}
          annotations:
            summary: {{ toJson .summary }}
            runbook_url: {{ printf "%s#%s" ($alerts.runbookUrl | default "docs/runbook.md") (lower .alert) | quote }}
        {{- end }}
{{- end }}
{{- if $dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
{{ include "epp.metadata" (list . (print $name "-dashboard") ($dashboard.labels | default (dict "grafana_dashboard" "1"))) }}
data:
  {{ .Release.Namespace }}-{{ $name }}.json: |
    {{- include "epp.dashboard" . | nindent 4 }}
{{- end }}
