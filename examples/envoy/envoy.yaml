# Both ends of a mutual TLS connection in one Envoy, with certificates from `citadel dev`:
#
#   curl -> 127.0.0.1:10000 (plain) -> cluster "backend" -> mutual TLS -> 127.0.0.1:10443
node: {id: example, cluster: example}

static_resources:
  listeners:
    - name: backend
      address:
        socket_address: {address: 127.0.0.1, port_value: 10443}
      filter_chains:
        - transport_socket:
            name: envoy.transport_sockets.tls
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext
              require_client_certificate: true
              common_tls_context: &mesh_tls
                tls_certificate_sds_secret_configs:
                  - name: default
                    sds_config: &from_agent
                      resource_api_version: V3
                      initial_fetch_timeout: 0s # wait for the agent, however long it takes
                      api_config_source:
                        api_type: GRPC # or DELTA_GRPC
                        transport_api_version: V3
                        grpc_services:
                          - envoy_grpc: {cluster_name: citadel-agent}
                combined_validation_context:
                  validation_context_sds_secret_config:
                    name: ROOTCA
                    sds_config: *from_agent
                  default_validation_context:
                    # Who the peer may be. In a real mesh, name the identities with `exact`.
                    match_typed_subject_alt_names:
                      - san_type: URI
                        matcher: {prefix: "spiffe://cluster.local/"}
          filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: backend
                route_config:
                  virtual_hosts:
                    - name: backend
                      domains: ["*"]
                      routes:
                        - match: {prefix: /}
                          direct_response:
                            status: 200
                            body_format:
                              text_format_source:
                                inline_string: "Hello, %DOWNSTREAM_PEER_URI_SAN% (serial %DOWNSTREAM_PEER_SERIAL%)\n"
                http_filters:
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

    - name: plain
      address:
        socket_address: {address: 127.0.0.1, port_value: 10000}
      filter_chains:
        - filters:
            - name: envoy.filters.network.tcp_proxy
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.tcp_proxy.v3.TcpProxy
                stat_prefix: plain
                cluster: backend

  clusters:
    - name: citadel-agent
      load_assignment:
        cluster_name: citadel-agent
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    pipe: {path: .citadel/agent.sock}
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config:
            http2_protocol_options: {}

    - name: backend
      load_assignment:
        cluster_name: backend
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: {address: 127.0.0.1, port_value: 10443}
      transport_socket:
        name: envoy.transport_sockets.tls
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext
          max_session_keys: 0 # a full handshake each time, so that a new serial shows at once
          common_tls_context: *mesh_tls
