{{- if eq .Values.gateway.mode "ai-gateway" }}
{{- $name := print (include "epp.name" .) "-replica-key" }}
# This gateway may pass one request to several replicas in turn. With this key, each can trust that another has routed it.
apiVersion: v1
kind: Secret
{{ include "epp.metadata" (list . $name) }}
data:
  key: {{ .Values.replicaKey | default (include "epp.keptSecret" (list . $name "key")) | b64enc | quote }}
{{- end }}
