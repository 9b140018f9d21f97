{{- if eq (include "epp.provider" .) "istio" }}
{{- $name := include "epp.name" . }}
# Istio would call the picker in plain text, or with the mesh's own certificates.
apiVersion: networking.istio.io/v1
kind: DestinationRule
{{ include "epp.metadata" (list . $name) }}
spec:
  host: {{ $name }}
  trafficPolicy:
    tls: {mode: SIMPLE, insecureSkipVerify: true}
{{- end }}
