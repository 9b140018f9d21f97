{{- if include "epp.listensForEvents" . }}
apiVersion: v1
kind: Service
{{ include "epp.metadata" (list . (print (include "epp.name" .) "-kv-events")) }}
spec:
  selector:
    {{- include "epp.selector" . | nindent 4 }}
  ports:
    - {name: tcp-kv-events, port: {{ include "epp.eventsPort" . }}}
{{- end }}
