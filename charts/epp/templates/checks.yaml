{{- $gateway := .Values.gateway }}
{{- $mode := $gateway.mode }}
{{- if not .Values.modelServers.matchLabels }}
{{- fail "set modelServers.matchLabels to the labels of the model-server pods" }}
{{- end }}
{{- if not (or .Values.image.repository .Values.externalPicker) }}
{{- fail "set image.repository to an image built from the project's Dockerfile" }}
{{- end }}
{{- if and .Values.state.urlSecret .Values.state.valkey.enabled }}
{{- fail "set state.urlSecret or state.valkey.enabled, not both" }}
{{- end }}
{{- if and .Values.externalPicker (ne $mode "envoy-gateway") }}
{{- fail "externalPicker works only with gateway.mode=envoy-gateway" }}
{{- end }}
{{- if and (eq $mode "sidecar") .Values.tls.secretName }}
{{- fail "a sidecar reaches the picker over loopback; unset tls.secretName" }}
{{- end }}
{{- if and (eq $mode "envoy-gateway") (not (include "epp.onEnvoyGateway" .)) }}
{{- fail (printf "gateway.provider=%s finds the picker through an InferencePool; set gateway.mode=ai-gateway" $gateway.provider) }}
{{- end }}
{{- if and $gateway.extProc (ne $mode "envoy-gateway") }}
{{- fail "only gateway.mode=envoy-gateway takes the place of a Gateway's external processors; unset gateway.extProc" }}
{{- end }}
{{- if and (include "epp.onEnvoyGateway" .) $gateway.clientTrafficPolicy (ne (include "epp.gatewayNamespace" .) .Release.Namespace) }}
{{- fail (printf "the Gateway is in another namespace: give it a ClientTrafficPolicy there with %s, and set gateway.clientTrafficPolicy=false" (include "epp.clientSettingsMissingFrom" (list . dict))) }}
{{- end }}
{{- if and (or $gateway.allowUnderscoresInHeaders $gateway.allowEscapedSlashes) (ne $mode "sidecar") (not (and (include "epp.onEnvoyGateway" .) $gateway.clientTrafficPolicy)) }}
{{- fail "gateway.allowUnderscoresInHeaders and gateway.allowEscapedSlashes go into the chart's ClientTrafficPolicy, and this release makes none: unset them, and allow these on the Gateway itself" }}
{{- end }}
{{- if and (include "epp.listensForEvents" .) (include "epp.runsSeveral" .) (not .Values.leaderElection) }}
{{- fail "with kvEvents.listen, each server's events reach only one replica; run one, or unset it so that each replica connects to the servers" }}
{{- end }}
{{- $scaling := .Values.autoscaling | default dict }}
{{- $servers := $scaling.modelServers | default dict }}
{{- if and (or $servers.enabled (include "epp.autoscales" .)) (not ($scaling.prometheus).serverAddress) }}
{{- fail "set autoscaling.prometheus.serverAddress to the Prometheus that scrapes the picker" }}
{{- end }}
{{- if and $servers.enabled (not ($servers.scaleTargetRef).name) }}
{{- fail "set autoscaling.modelServers.scaleTargetRef.name to the model servers' Deployment" }}
{{- end }}
{{- if and $servers.enabled (not (contains "adaptive-admission" (include "epp.config" .))) }}
{{- fail "autoscaling.modelServers follows the headroom that adaptive admission reports; set adaptiveAdmission.enabled" }}
{{- end }}
{{- if and (include "epp.scalesFromZero" .) (eq $mode "envoy-gateway") (not $gateway.placeholderAddress) }}
{{- fail "Envoy Gateway answers 503 while a pool has no pod; set gateway.placeholderAddress to an address where nothing answers, or autoscaling.modelServers.minReplicas to 1" }}
{{- end }}
{{- if and (include "epp.autoscales" .) (or .Values.leaderElection .Values.externalPicker) }}
{{- fail "autoscaling.picker adds pods that all take requests, so it cannot go with leaderElection or externalPicker" }}
{{- end }}
{{- if .Release.IsInstall }}
{{- with include "epp.gatewayClashes" . }}{{ fail . }}{{ end }}
{{- end }}
{{- if and (not .Values.tls.allowInterruption) (include "epp.switchesTls" .) }}
{{- fail "turning TLS on or off fails requests until the pickers are replaced, since the gateway switches at once. To lose none, install a second release with the new setting and then uninstall this one. Otherwise set tls.allowInterruption=true" }}
{{- end }}
{{- $values := dict "grpc-port" "" "grpc-health-port" "" "metrics-port" "" "state-url" "state.urlSecret" "drain-timeout" "drainSeconds" "max-body-size" "maxBodySize" "response-bodies" "responseBodies" "secure-serving" "tls.secretName" "metrics-endpoint-auth" "metrics.auth" "ha-enable-leader-election" "leaderElection" }}
{{- range $flag, $value := $values }}
{{- if hasKey $.Values.flags $flag }}
{{- fail (printf "other objects of the chart depend on --%s, so flags cannot set it%s" $flag (empty $value | ternary "" (print "; use " $value))) }}
{{- end }}
{{- end }}
