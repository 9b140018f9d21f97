{{/*
Helpers that answer yes or no give "true" or nothing.

`helm upgrade --reuse-values` leaves out every value that the earlier chart lacked. So a template must give a value that
0.1.0 did not have its default when it is absent, and reach into a new group as (.Values.group).value.
*/}}

{{/* A long release name is shortened with a hash, so that two releases never share an object. */}}
{{- define "epp.prefix" -}}
{{- $name := .Release.Name -}}
{{- if regexMatch "^[a-z][-a-z0-9]{0,39}$" $name -}}
{{ $name }}
{{- else -}}
{{ regexReplaceAll "^[0-9]" ($name | replace "." "-") "r$0" | trunc 33 | trimSuffix "-" }}-{{ sha256sum $name | trunc 6 }}
{{- end -}}
{{- end }}

{{- define "epp.name" }}{{ include "epp.prefix" . }}-epp{{ end }}

{{- define "epp.clusterName" }}{{ .Release.Namespace }}:{{ include "epp.name" . }}{{ end }}

{{- define "epp.selector" -}}
app.kubernetes.io/name: epp
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "epp.labels" -}}
{{ include "epp.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes (list $ NAME), or (list $ NAME LABELS). */}}
{{- define "epp.metadata" -}}
{{- $root := index . 0 -}}
metadata:
  name: {{ index . 1 | quote }}
  namespace: {{ $root.Release.Namespace | quote }}
  labels:
    {{- merge (dict) (slice . 2 | first | default dict) (include "epp.labels" $root | fromYaml) | toYaml | nindent 4 }}
{{- end }}

{{- define "epp.hasPool" }}{{ if or .Values.inferencePool.create (eq .Values.gateway.mode "ai-gateway") }}true{{ end }}{{ end }}

{{/* With no InferencePool, the picker names the pool after its own Deployment. */}}
{{- define "epp.poolName" }}{{ if include "epp.hasPool" . }}{{ .Release.Name }}{{ else }}{{ include "epp.name" . }}{{ end }}{{ end }}

{{- define "epp.hasObjectivesFile" }}{{ if and .Values.objectives (not (include "epp.hasPool" .)) }}true{{ end }}{{ end }}

{{- define "epp.sharesState" }}{{ if or .Values.state.urlSecret .Values.state.valkey.enabled }}true{{ end }}{{ end }}

{{- define "epp.hasReplicaKey" }}{{ if or (eq .Values.gateway.mode "ai-gateway") (.Values.kvEvents).enabled }}true{{ end }}{{ end }}

{{- define "epp.autoscales" }}{{ if ((.Values.autoscaling).picker).enabled }}true{{ end }}{{ end }}

{{- define "epp.runsSeveral" }}{{ if or (gt (int .Values.replicas) 1) (include "epp.autoscales" .) }}true{{ end }}{{ end }}

{{/* Envoy AI Gateway always speaks TLS to a picker. */}}
{{- define "epp.servesTls" }}{{ if or .Values.tls.secretName (eq .Values.gateway.mode "ai-gateway") }}true{{ end }}{{ end }}

{{/* What the Secret holds in the cluster, or else a new random text. Takes (list $ SECRET KEY). */}}
{{- define "epp.keptSecret" -}}
{{ lookup "v1" "Secret" (first .).Release.Namespace (index . 1) | dig "data" (last .) "" | b64dec | default (randAlphaNum 32) }}
{{- end }}

{{/* Takes a Kubernetes quantity as text. */}}
{{- define "epp.bytes" -}}
{{- $units := dict "k" 1000 "M" 1000000 "G" 1000000000 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 -}}
{{ mulf (regexFind "^[0-9.]+" . | default "0") (get $units (regexFind "[A-Za-z]+$" .) | default 1) | int64 }}
{{- end }}

{{/* Takes a duration such as 1m30s. */}}
{{- define "epp.seconds" -}}
{{- $start := toDate "2006-01-02" "2000-01-01" -}}
{{ sub (dateModify (toString .) $start | unixEpoch) (unixEpoch $start) }}
{{- end }}

{{/* Above the picker's --max-streams, so that its 429 comes before Envoy's 503. Envoy's own default is 1024. */}}
{{- define "epp.circuitBreaker" }}100000{{ end }}

{{/* Seconds for gateways and Services to notice that a pod is terminating. */}}
{{- define "epp.stopPause" }}5{{ end }}

{{/* Seconds for which a picker takes new requests after SIGTERM. A sidecar's Envoy has already stopped by then. */}}
{{- define "epp.drainWindow" }}{{ eq .Values.gateway.mode "sidecar" | ternary 0 5 }}{{ end }}

{{- define "epp.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- end }}

{{/* Takes (list $ ROLE SERVICE_ACCOUNT). */}}
{{- define "epp.clusterRoleBinding" -}}
{{- $root := index . 0 -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ index . 1 | quote }}
  labels:
    {{- include "epp.labels" $root | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ index . 1 | quote }}}
subjects:
  - {kind: ServiceAccount, name: {{ index . 2 }}, namespace: {{ $root.Release.Namespace | quote }}}
{{- end }}
