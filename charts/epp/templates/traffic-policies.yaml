{{- if include "epp.onEnvoyGateway" . }}
{{- $name := include "epp.name" . }}
{{- $limit := include "epp.circuitBreaker" . }}
{{- /*
Envoy AI Gateway does not notice a change to the pool's annotations until something else changes after it. So the name
follows the body mode, and Helm deletes the old policy last.
*/}}
{{- $duplexPool := and (eq .Values.gateway.mode "ai-gateway") (not (include "epp.buffersRequests" .)) }}
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: BackendTrafficPolicy
{{ include "epp.metadata" (list . ($duplexPool | ternary (print $name "-duplex") $name)) }}
spec:
  {{- include "epp.routeTarget" . | nindent 2 }}
  {{- if eq .Values.gateway.mode "envoy-gateway" }}
  loadBalancer:
    type: LeastRequest
    endpointOverride:
      extractFrom:
        - header: x-gateway-destination-endpoint
  # Retries walk the picker's fallback list. Only a request that no server has seen is sent again.
  retry:
    numRetries: 2
    retryOn:
      triggers: [connect-failure, refused-stream]
  {{- else if eq .Values.modelServers.protocol "grpc" }}
  # Envoy AI Gateway ignores the pool's appProtocol.
  useClientProtocol: true
  {{- end }}
  circuitBreaker: {maxConnections: {{ $limit }}, maxPendingRequests: {{ $limit }}, maxParallelRequests: {{ $limit }}}
  connection: {bufferLimit: 1Mi}
  timeout:
    tcp:
      connectTimeout: 3s
    http:
      requestTimeout: 0s
      streamIdleTimeout: {{ .Values.gateway.idleSeconds }}s
      # Servers built on uvicorn close an idle connection after 5 s, which resets a request that is just using it.
      connectionIdleTimeout: 4s
{{- if and .Values.gateway.clientTrafficPolicy (not (include "epp.gatewayHasOwnClientPolicy" .)) }}
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: ClientTrafficPolicy
{{ include "epp.metadata" (list . $name) }}
spec:
  # Never one listener: that would displace the Gateway's own policy there, and is invalid where listeners share a port.
  targetRefs:
    - {group: gateway.networking.k8s.io, kind: Gateway, name: {{ .Values.gateway.name | quote }}}
  {{- include "epp.clientSettings" . | nindent 2 }}
{{- end }}
{{- end }}
