{{/* Takes a value that is given as YAML or as text. */}}
{{- define "epp.asText" }}{{ with . }}{{ kindIs "string" . | ternary . (toYaml .) }}{{ end }}{{ end }}

{{/* The picker's config: `config` as it was written, unless other values add to it. */}}
{{- define "epp.config" -}}
{{- $text := include "epp.asText" .Values.config -}}
{{- if or (.Values.adaptiveAdmission).enabled (.Values.kvEvents).enabled -}}
{{- $config := fromYaml $text -}}
{{- with $config.Error }}{{ fail (print "config is not valid YAML: " .) }}{{ end -}}
{{- $_ := set $config "plugins" ($config.plugins | default (list (dict "type" "marginal-cost-scorer"))) -}}
{{- if (.Values.adaptiveAdmission).enabled }}{{ include "epp.addAdaptiveAdmission" (list . $config) }}{{ end -}}
{{- if (.Values.kvEvents).enabled }}{{ include "epp.addKvEvents" (list . $config) }}{{ end -}}
{{- $text = toYaml $config -}}
{{- end -}}
{{ $text }}
{{- end }}

{{/* Takes (list $ CONFIG), and changes the config. */}}
{{- define "epp.addAdaptiveAdmission" -}}
{{- $config := last . -}}
{{- $queue := $config.flowControl | default dict -}}
{{- if or $queue.saturationDetector $config.saturationDetector -}}
{{- fail "adaptiveAdmission is the saturation detector; remove saturationDetector from config" -}}
{{- end -}}
{{- $parameters := dict -}}
{{- range $name, $value := omit (first .).Values.adaptiveAdmission "enabled" }}{{ if $value }}{{ $_ := set $parameters $name $value }}{{ end }}{{ end -}}
{{- $_ := set $config "plugins" (prepend $config.plugins (dict "type" "adaptive-admission" "parameters" $parameters)) -}}
{{- $_ = set $config "featureGates" (append ($config.featureGates | default list) "flowControl" | uniq) -}}
{{- $_ = set $queue "saturationDetector" (dict "pluginRef" "adaptive-admission") -}}
{{- $_ = merge $queue (dict "defaultPriorityBand" (dict "orderingPolicyRef" "adaptive-admission")) -}}
{{- if include "epp.scalesFromZero" (first .) }}{{ $_ = merge $queue (dict "noEndpointRequestTTL" "10m") }}{{ end -}}
{{- $_ = set $config "flowControl" $queue -}}
{{- end }}

{{/* Takes (list $ CONFIG), and changes the config. The first prefix index in a config serves every scorer. */}}
{{- define "epp.addKvEvents" -}}
{{- $config := last . -}}
{{- $values := (first .).Values.kvEvents -}}
{{- $port := include "epp.eventsPort" (first .) | int -}}
{{- $events := dict "podDiscoveryConfig" (dict "socketPort" $port "replaySocketPort" ($values.replayPort | default 0)) -}}
{{- if $values.listen }}{{ $events = dict "zmqEndpoint" (printf "tcp://*:%d" $port) "discoverPods" false }}{{ end -}}
{{- $added := list (dict "type" "precise-prefix-cache-producer" "parameters" (dict "kvEventsConfig" $events)) -}}
{{- with $values.renderUrl }}{{ $added = append $added (dict "type" "token-producer" "parameters" (dict "vllm" (dict "url" .))) }}{{ end -}}
{{- $_ := set $config "plugins" (concat $added $config.plugins) -}}
{{- end }}

{{- define "epp.eventsPort" }}{{ .Values.kvEvents.port | default 5557 }}{{ end }}

{{- define "epp.listensForEvents" }}{{ if and (.Values.kvEvents).enabled (.Values.kvEvents).listen }}true{{ end }}{{ end }}

{{/* Whether flow control may be on, by the config or by a flag. */}}
{{- define "epp.queues" -}}
{{- $gates := concat ((include "epp.config" . | fromYaml).featureGates | default list) (get .Values.flags "feature-gates" | toString | splitList ",") -}}
{{- if regexMatch "\" *flowControl( *= *(?i:true|t|1))? *\"" (toJson $gates) }}true{{ end -}}
{{- end }}

{{/* Takes a time to live, in which zero means no limit. */}}
{{- define "epp.ttlSeconds" }}{{ regexMatch "[1-9]" (toString .) | ternary (include "epp.seconds" .) 1000000 }}{{ end }}

{{/*
Whether flow control may hold a request for longer than this. Takes (list $ SECONDS). Where an empty pool and a band have
times of their own, a request can wait for the one and then for the other.
*/}}
{{- define "epp.queuesLongerThan" -}}
{{- if include "epp.queues" (first .) -}}
{{- $limits := (include "epp.config" (first .) | fromYaml).flowControl | default dict -}}
{{- $usual := dig "defaultRequestTTL" "60s" $limits -}}
{{- $longest := include "epp.ttlSeconds" $usual -}}
{{- $waitsTwice := hasKey $limits "noEndpointRequestTTL" -}}
{{- range concat ($limits.priorityBands | default list) (list $limits.defaultPriorityBand $limits.defaultNegativePriorityBand) -}}
{{- if hasKey (. | default dict) "defaultRequestTTL" -}}
{{- $longest = max $longest (include "epp.ttlSeconds" .defaultRequestTTL) -}}
{{- $waitsTwice = true -}}
{{- end -}}
{{- end -}}
{{- $whileEmpty := $waitsTwice | ternary (include "epp.ttlSeconds" (dig "noEndpointRequestTTL" $usual $limits)) 0 -}}
{{- if gt (add $longest $whileEmpty) (last .) }}true{{ end -}}
{{- end -}}
{{- end }}
