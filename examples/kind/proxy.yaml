# Settings that suit inference, and that only the owner of a Gateway can make. The Gateway names this object in
# spec.infrastructure.parametersRef.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyProxy
metadata:
  name: inference
spec:
  shutdown:
    # How long requests may stay open on a listener that has been replaced. Keep it above your longest response.
    drainTimeout: 600s
  # A request that the gateway is going to refuse should not first take a place in the picker's queue.
  filterOrder:
    - {name: envoy.filters.http.rbac, before: envoy.filters.http.ext_proc}
    - {name: envoy.filters.http.local_ratelimit, before: envoy.filters.http.ext_proc}
    - {name: envoy.filters.http.ratelimit, before: envoy.filters.http.ext_proc}
