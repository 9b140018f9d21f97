{{- if eq .Values.gateway.mode "envoy-gateway" }}
{{- $name := include "epp.name" . }}
{{- $limit := include "epp.circuitBreaker" . }}
{{- $models := print (include "epp.prefix" .) "-models" }}
# The gateway follows a pick only if it is an endpoint of this Service.
apiVersion: v1
kind: Service
{{ include "epp.metadata" (list . $models) }}
spec:
  selector:
    {{- toYaml .Values.modelServers.matchLabels | nindent 4 }}
  ports:
    {{- range .Values.modelServers.targetPorts }}
    - name: {{ $.Values.modelServers.protocol }}-{{ .number }}
      port: {{ .number }}
      {{- if eq $.Values.modelServers.protocol "grpc" }}
      appProtocol: kubernetes.io/h2c
      {{- end }}
    {{- end }}
{{- with .Values.gateway.placeholderAddress }}
---
# Envoy Gateway turns a route with no endpoints into a 503. A draining one keeps the route, and is avoided while any pod is ready.
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
{{ include "epp.metadata" (list $ (print $models "-placeholder")) }}
    kubernetes.io/service-name: {{ $models }}
addressType: {{ contains ":" . | ternary "IPv6" "IPv4" }}
ports:
  {{- range $.Values.modelServers.targetPorts }}
  - {name: {{ $.Values.modelServers.protocol }}-{{ .number }}, port: {{ .number }}, protocol: TCP}
  {{- end }}
endpoints:
  - addresses: [{{ quote . }}]
    conditions: {ready: false, serving: true, terminating: true}
{{- end }}
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyExtensionPolicy
{{ include "epp.metadata" (list . $name) }}
spec:
  {{- include "epp.routeTarget" . | nindent 2 }}
  # A merge keeps the Gateway's Lua, Wasm and modules, but replaces this list.
  extProc:
    {{- with .Values.gateway.extProc }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
    - backendRefs:
        - {name: {{ $name }}, port: 9002}
      # The picker holds its reply while a request is queued.
      messageTimeout: {{ .Values.gateway.idleSeconds }}s
      processingMode:
        {{- $buffers := not (empty (include "epp.buffersRequests" .)) }}
        {{- if $buffers }}
        allowModeOverride: true
        {{- end }}
        request:
          body: {{ $buffers | ternary "Buffered" "FullDuplexStreamed" }}
        response:
          body: {{ $buffers | ternary "Streamed" "FullDuplexStreamed" }}
          # Tells the picker which pod answered after a retry.
          attributes: [upstream.address]
      metadata:
        accessibleNamespaces: [envoy.lb, envoy.lb.subset_hint]
        writableNamespaces: [envoy.lb]
      backendSettings:
        circuitBreaker: {maxConnections: {{ $limit }}, maxPendingRequests: {{ $limit }}, maxParallelRequests: {{ $limit }}}
        connection: {bufferLimit: 1Mi}
{{- with .Values.tls.secretName }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: BackendTLSPolicy
{{ include "epp.metadata" (list $ $name) }}
spec:
  targetRefs:
    - {group: "", kind: Service, name: {{ $name }}}
  validation:
    hostname: {{ $name }}.{{ $.Release.Namespace }}.svc
    caCertificateRefs:
      - {group: "", kind: Secret, name: {{ quote . }}}
{{- end }}
{{- end }}
