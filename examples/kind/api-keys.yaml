# Asks for an API key on the route of the release my-pool, and tells the picker whose key it was.
apiVersion: v1
kind: Secret
metadata:
  name: api-keys
stringData:
  # Each entry is a client's name and its key.
  research: change-me
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: SecurityPolicy
metadata:
  name: api-keys
spec:
  targetRefs:
    - {group: gateway.networking.k8s.io, kind: HTTPRoute, name: my-pool-epp}
  apiKeyAuth:
    credentialRefs:
      - {group: "", kind: Secret, name: api-keys}
    extractFrom:
      - headers: [x-api-key]
    forwardClientIDHeader: x-client-id
