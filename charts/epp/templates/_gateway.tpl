{{/*
What implements the Gateway: envoy, istio or other. Before there was a value for it, ai-gateway mode told other gateways
only by clientTrafficPolicy=false, which users of Envoy set too.
*/}}
{{- define "epp.provider" -}}
{{- $gateway := .Values.gateway -}}
{{- if eq $gateway.mode "sidecar" }}none
{{- else if $gateway.provider }}{{ $gateway.provider }}
{{- else if or (eq $gateway.mode "envoy-gateway") $gateway.clientTrafficPolicy (include "epp.clusterHasEnvoyGateway" .) }}envoy
{{- else }}other
{{- end -}}
{{- end }}

{{- define "epp.clusterHasEnvoyGateway" }}{{ if .Capabilities.APIVersions.Has "gateway.envoyproxy.io/v1alpha1/BackendTrafficPolicy" }}true{{ end }}{{ end }}

{{- define "epp.onEnvoyGateway" }}{{ if eq (include "epp.provider" .) "envoy" }}true{{ end }}{{ end }}

{{- define "epp.gatewayNamespace" }}{{ .Values.gateway.namespace | default .Release.Namespace }}{{ end }}

{{- define "epp.routeKind" -}}
{{- if and (eq .Values.modelServers.protocol "grpc") (eq .Values.gateway.mode "envoy-gateway") }}GRPCRoute{{ else }}HTTPRoute{{ end -}}
{{- end }}

{{- define "epp.routeTarget" -}}
targetRefs:
  - {group: gateway.networking.k8s.io, kind: {{ include "epp.routeKind" . }}, name: {{ include "epp.name" . }}}
# Without this, the policy would replace the Gateway's own on this route.
mergeType: StrategicMerge
{{- end }}

{{/*
Envoy lets the picker turn response bodies off only if neither body is full duplex, so requests are then buffered.
A gRPC stream cannot be buffered. Envoy AI Gateway waits 300 s for the answer to a buffered request, and without limit in
full duplex.
*/}}
{{- define "epp.buffersRequests" -}}
{{- $outwaits := and (eq .Values.gateway.mode "ai-gateway") (include "epp.queuesLongerThan" (list . 300)) -}}
{{- if and (not .Values.responseBodies) (eq .Values.modelServers.protocol "http") (not $outwaits) }}true{{ end -}}
{{- end }}

{{/* The settings that Envoy Gateway has only for a whole Gateway, as they appear in a ClientTrafficPolicy. */}}
{{- define "epp.clientSettings" -}}
connection:
  bufferLimit: {{ .Values.maxBodySize }}
# Over HTTP/2 the stream's window, and not the connection's buffer, limits a buffered request.
http2:
  initialStreamWindowSize: {{ .Values.maxBodySize }}
{{- if .Values.gateway.allowUnderscoresInHeaders }}
headers:
  withUnderscoresAction: Allow
{{- end }}
{{- if .Values.gateway.allowEscapedSlashes }}
path:
  escapedSlashesAction: KeepUnchanged
{{- end }}
{{- end }}

{{/* Those settings in words, less the ones that a policy has. Takes (list $ SPEC). */}}
{{- define "epp.clientSettingsMissingFrom" -}}
{{- $spec := index . 1 -}}
{{- $missing := list -}}
{{- range $group, $settings := include "epp.clientSettings" (index . 0) | fromYaml -}}
{{- range $key, $wanted := $settings -}}
{{- $found := dig $group $key "" $spec | toJson | trimAll "\"" -}}
{{- $enough := eq $found $wanted -}}
{{- if hasSuffix "Mi" $wanted }}{{ $enough = ge (include "epp.bytes" $found | int64) (include "epp.bytes" $wanted | int64) }}{{ end -}}
{{- if not $enough }}{{ $missing = append $missing (printf "%s.%s %s" $group $key $wanted) }}{{ end -}}
{{- end -}}
{{- end -}}
{{ join ", " $missing }}
{{- end }}
