{{- $policy := .Values.networkPolicy }}
{{- if and $policy.enabled (not .Values.externalPicker) }}
{{- $sidecar := eq .Values.gateway.mode "sidecar" }}
{{- $callers := dict "none" .Release.Namespace "istio" (include "epp.gatewayNamespace" .) }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "epp.metadata" (list . (include "epp.name" .)) }}
spec:
  podSelector:
    matchLabels:
      {{- include "epp.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: {{ $sidecar | ternary .Values.sidecar.port 9002 }}
      from:
        {{- if $policy.from }}
        {{- toYaml $policy.from | nindent 8 }}
        {{- else }}
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: {{ get $callers (include "epp.provider" .) | default "envoy-gateway-system" | quote }}
        {{- end }}
    {{- if include "epp.listensForEvents" . }}
    - ports:
        - port: {{ include "epp.eventsPort" . }}
      from:
        - podSelector:
            matchLabels: {{ toJson .Values.modelServers.matchLabels }}
    {{- end }}
    {{- with $policy.metricsFrom }}
    - ports:
        - port: 9090
      from:
        {{- toYaml . | nindent 8 }}
    {{- end }}
{{- end }}
