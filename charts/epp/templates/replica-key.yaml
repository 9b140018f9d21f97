{{- if include "epp.hasReplicaKey" . }}
{{- $name := print (include "epp.name" .) "-replica-key" }}
{{- $key := .Values.replicaKey | default (include "epp.keptSecret" (list . $name "key")) }}
apiVersion: v1
kind: Secret
{{ include "epp.metadata" (list . $name) }}
data:
  # Envoy AI Gateway may pass one request to several replicas in turn. With this, each can trust that another has routed it.
  key: {{ b64enc $key | quote }}
  # Signs the tags that come back in KV events.
  tags: {{ print "tags " $key | sha256sum | b64enc | quote }}
{{- end }}
