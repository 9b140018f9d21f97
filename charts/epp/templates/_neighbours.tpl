{{/* What else is on the Gateway. Helm can look only when it talks to a cluster, so `helm template` finds nothing. */}}

{{/*
The policies of a kind that bear on this release's listeners, oldest first, as a JSON list of name, spec, wholeGateway,
fromChart and ours. Takes (list $ KIND).
*/}}
{{- define "epp.gatewayPolicies" -}}
{{- $root := index . 0 -}}
{{- $gateway := $root.Values.gateway -}}
{{- $namespace := include "epp.gatewayNamespace" $root -}}
{{- $found := dict -}}
{{- /* A forbidden lookup fails the release. Whoever installs with metrics.auth has rights across the cluster. */ -}}
{{- if and (include "epp.clusterHasEnvoyGateway" $root) (or (eq $namespace $root.Release.Namespace) $root.Values.metrics.auth) -}}
{{- range $policy := (lookup "gateway.envoyproxy.io/v1alpha1" (index . 1) $namespace "").items -}}
{{- $sections := list -}}
{{- range append ($policy.spec.targetRefs | default list) ($policy.spec.targetRef | default dict) -}}
{{- if and (eq (toString .kind) "Gateway") (eq (toString .name) $gateway.name) }}{{ $sections = append $sections (.sectionName | default "") }}{{ end -}}
{{- end -}}
{{- range $policy.spec.targetSelectors -}}
{{- $labels := lookup "gateway.networking.k8s.io/v1" "Gateway" $namespace $gateway.name | dig "metadata" "labels" dict -}}
{{- if and (eq .kind "Gateway") (deepEqual $labels (merge dict (.matchLabels | default dict) $labels)) }}{{ $sections = append $sections "" }}{{ end -}}
{{- end -}}
{{- if or (has "" $sections) (has $gateway.sectionName $sections) (and $sections (not $gateway.sectionName)) -}}
{{- $name := $policy.metadata.name -}}
{{- $entry := dict "name" $name "spec" $policy.spec "wholeGateway" (has "" $sections) -}}
{{- $_ := set $entry "fromChart" (eq (dig "metadata" "labels" "app.kubernetes.io/name" "" $policy) "epp") -}}
{{- $_ = set $entry "ours" (and $entry.fromChart (eq $name (include "epp.name" $root))) -}}
{{- $_ = set $found (print $policy.metadata.creationTimestamp $name) $entry -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- $policies := list }}{{ range $found }}{{ $policies = append $policies . }}{{ end -}}
{{ toJson $policies }}
{{- end }}

{{/* Only the oldest ClientTrafficPolicy on a Gateway counts, so the chart makes way for one that it did not make. */}}
{{- define "epp.gatewayHasOwnClientPolicy" -}}
{{- range include "epp.gatewayPolicies" (list . "ClientTrafficPolicy") | fromJsonArray -}}
{{- if and .wholeGateway (not .fromChart) }}true{{ end -}}
{{- end -}}
{{- end }}

{{/* A line for each clash with what is on the Gateway. They stop an install. An upgrade prints them and goes on. */}}
{{- define "epp.gatewayClashes" -}}
{{- $gateway := .Values.gateway -}}
{{- if and (include "epp.onEnvoyGateway" .) $gateway.clientTrafficPolicy -}}
{{- $yields := include "epp.gatewayHasOwnClientPolicy" . -}}
{{- $taken := false -}}
{{- range include "epp.gatewayPolicies" (list . "ClientTrafficPolicy") | fromJsonArray -}}
{{- $shadowed := and .wholeGateway (or $taken (and $yields .fromChart)) -}}
{{- if and .wholeGateway (not $shadowed) }}{{ $taken = true }}{{ end -}}
{{- $missing := include "epp.clientSettingsMissingFrom" (list $ .spec) -}}
{{- if and $missing (not .ours) (not $shadowed) }}
The ClientTrafficPolicy {{ .name }} takes precedence over this release's, and lacks {{ $missing }}. {{ .fromChart | ternary "Upgrade its release with the same values" "Add that to it" }}, or set gateway.clientTrafficPolicy=false to do without.
{{- end -}}
{{- end -}}
{{- end -}}
{{- if and (eq $gateway.mode "envoy-gateway") (not (kindIs "slice" $gateway.extProc)) -}}
{{- range include "epp.gatewayPolicies" (list . "EnvoyExtensionPolicy") | fromJsonArray -}}
{{- if .spec.extProc }}
The picker takes the place of the external processors in the EnvoyExtensionPolicy {{ .name }} on this route. To keep them, set gateway.extProc to {{ toJson .spec.extProc }}. To do without, set it to [].
{{- end -}}
{{- end -}}
{{- end -}}
{{- end }}

{{/* Whether this upgrade turns TLS on or off between Envoy Gateway and pickers that are running. */}}
{{- define "epp.switchesTls" -}}
{{- if and .Release.IsUpgrade (eq .Values.gateway.mode "envoy-gateway") -}}
{{- $running := lookup "apps/v1" "Deployment" .Release.Namespace (include "epp.name" .) -}}
{{- $opposite := printf "--secure-serving=%t" (not (include "epp.servesTls" .)) -}}
{{- if and (dig "spec" "replicas" 0 $running) (has $opposite (first $running.spec.template.spec.containers).args) }}true{{ end -}}
{{- end -}}
{{- end }}
