{{- define "epp.envoyConfig" -}}
{{- $type := "type.googleapis.com/envoy.extensions" }}
{{- $limit := include "epp.circuitBreaker" . }}
{{- $bodyLimit := include "epp.bytes" .Values.maxBodySize }}
{{- $idle := printf "%vs" .Values.gateway.idleSeconds -}}
admin:
  address:
    socket_address: {address: 127.0.0.1, port_value: 9901}
static_resources:
  listeners:
    - name: inference
      address:
        socket_address: {address: {{ .Values.sidecar.address | quote }}, port_value: {{ .Values.sidecar.port }}, ipv4_compat: {{ eq .Values.sidecar.address "::" }}}
      per_connection_buffer_limit_bytes: {{ $bodyLimit }}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": {{ $type }}.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: inference
                stream_idle_timeout: {{ $idle }}
                # Treats callers as outsiders, whose x-envoy headers cannot set timeouts or retries.
                use_remote_address: true
                # Over HTTP/2 the stream's window, and not the connection's buffer, limits a buffered request.
                http2_protocol_options: {initial_stream_window_size: {{ $bodyLimit }}}
                upgrade_configs: [{upgrade_type: websocket}]
                route_config:
                  virtual_hosts:
                    - name: models
                      domains: ["*"]
                      routes:
                        - match: {prefix: /}
                          route: {cluster: models, timeout: 0s}
                http_filters:
                  - name: envoy.filters.http.ext_proc
                    typed_config:
                      "@type": {{ $type }}.filters.http.ext_proc.v3.ExternalProcessor
                      grpc_service:
                        envoy_grpc: {cluster_name: picker}
                      message_timeout: {{ $idle }}
                      allow_mode_override: true
                      processing_mode:
                        request_body_mode: {{ include "epp.buffersRequests" . | empty | ternary "FULL_DUPLEX_STREAMED" "BUFFERED" }}
                        request_trailer_mode: SEND
                        response_body_mode: {{ .Values.responseBodies | ternary "FULL_DUPLEX_STREAMED" "NONE" }}
                        # With no response body, this is what keeps the picker's stream open until the response ends.
                        response_trailer_mode: SEND
                  # An ORIGINAL_DST cluster takes one address, and the picker may give a list.
                  - name: envoy.filters.http.header_to_metadata
                    typed_config:
                      "@type": {{ $type }}.filters.http.header_to_metadata.v3.Config
                      request_rules:
                        - header: x-gateway-destination-endpoint
                          on_header_present:
                            metadata_namespace: epp
                            key: destination
                            regex_value_rewrite:
                              pattern: {regex: ",.*"}
                              substitution: ""
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": {{ $type }}.filters.http.router.v3.Router
  clusters:
    - name: picker
      connect_timeout: 3s
      load_assignment:
        cluster_name: picker
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: {address: 127.0.0.1, port_value: 9002}
      circuit_breakers:
        thresholds:
          - {max_connections: {{ $limit }}, max_pending_requests: {{ $limit }}, max_requests: {{ $limit }}}
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": {{ $type }}.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config:
            http2_protocol_options: {}
    - name: models
      type: ORIGINAL_DST
      lb_policy: CLUSTER_PROVIDED
      connect_timeout: 3s
      original_dst_lb_config:
        metadata_key:
          key: epp
          path: [{key: destination}]
      circuit_breakers:
        thresholds:
          - {max_connections: {{ $limit }}, max_pending_requests: {{ $limit }}, max_requests: {{ $limit }}}
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": {{ $type }}.upstreams.http.v3.HttpProtocolOptions
          # Servers built on uvicorn close an idle connection after 5 s, which resets a request that is just using it.
          common_http_protocol_options: {idle_timeout: 4s}
          explicit_http_config:
            {{ eq .Values.modelServers.protocol "grpc" | ternary "http2" "http" }}_protocol_options: {}
{{- end }}
