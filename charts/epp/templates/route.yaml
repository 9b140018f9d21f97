{{- $gateway := .Values.gateway }}
{{- if and (ne $gateway.mode "sidecar") (dig "createRoute" true $gateway) }}
{{- $name := include "epp.name" . }}
{{- $kind := include "epp.routeKind" . }}
apiVersion: gateway.networking.k8s.io/v1
kind: {{ $kind }}
{{ include "epp.metadata" (list . $name) }}
spec:
  parentRefs:
    - name: {{ $gateway.name | quote }}
      {{- with $gateway.namespace }}
      namespace: {{ quote . }}
      {{- end }}
      {{- with $gateway.sectionName }}
      sectionName: {{ quote . }}
      {{- end }}
  {{- with $gateway.hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - backendRefs:
        {{- if eq $gateway.mode "ai-gateway" }}
        - {group: inference.networking.k8s.io, kind: InferencePool, name: {{ .Release.Name | quote }}}
        {{- else }}
        {{- range .Values.modelServers.targetPorts }}
        - {name: {{ include "epp.prefix" $ }}-models, port: {{ .number }}}
        {{- end }}
        {{- end }}
      {{- with $gateway.matches }}
      matches:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- if eq $kind "HTTPRoute" }}
      timeouts:
        request: 0s
      {{- end }}
{{- end }}
