{{- define "epp.args" -}}
{{- $servers := .Values.modelServers }}
{{- if include "epp.hasPool" . }}
- --pool={{ .Release.Name }}
{{- else }}
{{- $labels := list }}
{{- range $key, $value := $servers.matchLabels }}{{ $labels = append $labels (printf "%s=%s" $key $value) }}{{ end }}
- {{ printf "--endpoint-selector=%s" (join "," $labels) | quote }}
{{- range $servers.targetPorts }}
- --endpoint-target-ports={{ .number }}
{{- end }}
{{- end }}
- --namespace={{ .Release.Namespace }}
{{- with $servers.metricsPort }}
- --model-server-metrics-port={{ . }}
{{- end }}
{{- if include "epp.config" . }}
- --config-file=/etc/epp/config/config.yaml
{{- end }}
{{- if (.Values.shadow).config }}
- --shadow-config-file=/etc/epp/config/shadow.yaml
- --shadow-sample={{ dig "sample" 1 .Values.shadow }}
{{- end }}
{{- if and .Values.watchConfig (include "epp.reloadableFiles" .) }}
- --watch-config=true
{{- end }}
{{- if include "epp.hasObjectivesFile" . }}
- --objectives-file=/etc/epp/config/objectives.yaml
{{- end }}
- --transport={{ .Values.transport | default "direct" }}
{{- range $value, $flag := dict "trustClientHeaders" "trust-client-headers" "modelManagement" "model-management" }}
{{- if eq (get $.Values $value | toString) "false" }}
- --{{ $flag }}=false
{{- end }}
{{- end }}
{{- with .Values.gatewayHeaders }}
{{- $pairs := list }}
{{- range $setting, $header := . }}{{ $pairs = append $pairs (printf "%s=%s" $setting $header) }}{{ end }}
- {{ printf "--gateway-headers=%s" (join "," $pairs) | quote }}
{{- end }}
- --response-bodies={{ .Values.responseBodies }}
- --max-body-size={{ .Values.maxBodySize }}
- --drain-timeout={{ include "epp.drainWindow" . }}s
- --secure-serving={{ include "epp.servesTls" . | default "false" }}
{{- if .Values.tls.secretName }}
- --cert-path=/etc/epp/tls
- --enable-cert-reload=true
{{- end }}
- --metrics-endpoint-auth={{ .Values.metrics.auth }}
{{- if .Values.leaderElection }}
- --ha-enable-leader-election=true
{{- end }}
{{- range $name, $value := .Values.flags }}
{{- /* Helm would print a large number as 1e+06. */}}
- {{ printf "--%s=%s" $name (kindIs "string" $value | ternary $value (toJson $value)) | quote }}
{{- end }}
{{- end }}

{{/* The files that a running picker reads again under watchConfig. */}}
{{- define "epp.reloadableFiles" -}}
{{- with include "epp.config" . }}
config.yaml: {{ toJson . }}
{{- end }}
{{- with include "epp.asText" (.Values.shadow).config }}
shadow.yaml: {{ toJson . }}
{{- end }}
{{- end }}

{{- define "epp.configFiles" }}{{ include "epp.reloadableFiles" . }}{{ include "epp.startupFiles" . }}{{ end }}

{{- define "epp.startupFiles" -}}
{{- if include "epp.hasObjectivesFile" . }}
objectives.yaml: {{ include "epp.objectives" . | toJson }}
{{- end }}
{{- if eq .Values.gateway.mode "sidecar" }}
envoy.yaml: |
  {{- include "epp.envoyConfig" . | nindent 2 }}
drain_envoy.py: |
  {{- .Files.Get "files/drain_envoy.py" | nindent 2 }}
{{- end }}
{{- end }}

{{- define "epp.objectives" -}}
{{- range .Values.objectives }}
---
apiVersion: {{ $.Values.inferencePool.objectiveGroup }}/v1alpha2
kind: InferenceObjective
{{ include "epp.metadata" (list $ .name) }}
spec:
  priority: {{ int64 .priority }}
  poolRef:
    name: {{ include "epp.poolName" $ | quote }}
{{- end }}
{{- end }}
