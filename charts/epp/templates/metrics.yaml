{{- if not .Values.externalPicker }}
{{- $name := print (include "epp.name" .) "-metrics" }}
{{- $monitor := .Values.metrics.serviceMonitor }}
# A Service of its own, so that a sidecar's load balancer does not publish it, and followers are scraped too.
apiVersion: v1
kind: Service
{{ include "epp.metadata" (list . $name) }}
    app.kubernetes.io/component: metrics
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "epp.selector" . | nindent 4 }}
  ports:
    - {name: http-metrics, port: 9090}
{{- if .Values.metrics.auth }}
{{- $role := print (include "epp.clusterName" .) "-metrics" }}
---
# Whoever holds a token of this account may read the metrics port.
apiVersion: v1
kind: ServiceAccount
{{ include "epp.metadata" (list . $name) }}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role | quote }}
  labels:
    {{- include "epp.labels" . | nindent 4 }}
rules:
  - nonResourceURLs: [/metrics]
    verbs: [get]
---
{{ include "epp.clusterRoleBinding" (list . $role $name) }}
{{- if $monitor.enabled }}
---
apiVersion: v1
kind: Secret
{{ include "epp.metadata" (list . $name) }}
  annotations:
    kubernetes.io/service-account.name: {{ $name }}
type: kubernetes.io/service-account-token
{{- end }}
{{- end }}
{{- if $monitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "epp.metadata" (list . $name $monitor.labels) }}
spec:
  selector:
    matchLabels:
      {{- include "epp.selector" . | nindent 6 }}
      app.kubernetes.io/component: metrics
  endpoints:
    - port: http-metrics
      interval: {{ $monitor.interval }}
      {{- if .Values.metrics.auth }}
      authorization:
        credentials: {name: {{ $name }}, key: token}
      {{- end }}
{{- end }}
{{- end }}
