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
{{- with .Values.transport }}
- --transport={{ . }}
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

{{/* Takes a value that is given as YAML or as text. */}}
{{- define "epp.asText" }}{{ with . }}{{ kindIs "string" . | ternary . (toYaml .) }}{{ end }}{{ end }}

{{- define "epp.config" }}{{ include "epp.asText" .Values.config }}{{ end }}

{{- define "epp.queues" -}}
{{- if regexMatch "\"flowControl( *= *(?i:true|t|1))?\"" (toJson (include "epp.config" . | fromYaml).featureGates) }}true{{ end -}}
{{- end }}

{{/* Whether flow control may hold a request for longer than this. Takes (list $ SECONDS). */}}
{{- define "epp.queuesLongerThan" -}}
{{- if include "epp.queues" (first .) -}}
{{- $limits := (include "epp.config" (first .) | fromYaml).flowControl | default dict -}}
{{- $waits := list (dig "defaultRequestTTL" "60s" $limits) -}}
{{- if hasKey $limits "noEndpointRequestTTL" }}{{ $waits = append $waits $limits.noEndpointRequestTTL }}{{ end -}}
{{- $total := 0 -}}
{{- range $waits -}}
{{- /* Zero means no limit. */ -}}
{{- $total = add $total (regexMatch "[1-9]" (toString .) | ternary (include "epp.seconds" .) 1000000) -}}
{{- end -}}
{{- if gt $total (last .) }}true{{ end -}}
{{- end -}}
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
