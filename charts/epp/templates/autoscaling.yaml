{{- $scaling := .Values.autoscaling | default dict }}
{{- $series := include "epp.series" . }}
{{- if ($scaling.modelServers).enabled }}
{{- $servers := $scaling.modelServers }}
{{- $name := print (include "epp.prefix" .) "-models" }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
{{ include "epp.metadata" (list . $name) }}
spec:
  scaleTargetRef:
    {{- toYaml $servers.scaleTargetRef | nindent 4 }}
  minReplicaCount: {{ dig "minReplicas" 1 $servers }}
  maxReplicaCount: {{ dig "maxReplicas" 8 $servers }}
  pollingInterval: 5
  triggers:
    # The share of the fleet that is in use. As a Value, it scales the pods that are ready by its ratio to the target.
    # An empty pool has no headroom, and yet must read as 0.
    - name: utilization
      metricType: Value
      {{- $query := printf "max(avg_over_time(((1 - epp_fleet_headroom{%s}) * ignoring (name) (epp_endpoints{%s} > bool 0))[1m:5s]))" $series $series }}
      {{- include "epp.prometheusTrigger" (list . $query (dig "utilization" 0.7 $servers) 0.05) | nindent 6 }}
    {{- if include "epp.scalesFromZero" . }}
    # Asks for one pod while any request is open or queued, or has just come and gone.
    - name: traffic
      metricType: AverageValue
      {{- $query := printf "sum(llm_d_epp_extproc_streams_inflight{%s}) + (sum(increase(llm_d_epp_request_total{%s}[1m])) or vector(0)) > bool 0" $series $series }}
      {{- include "epp.prometheusTrigger" (list . $query 1 0) | nindent 6 }}
    {{- end }}
{{- end }}
{{- if ($scaling.picker).enabled }}
{{- $name := include "epp.name" . }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
{{ include "epp.metadata" (list . $name) }}
spec:
  scaleTargetRef: {name: {{ $name }}}
  minReplicaCount: {{ max .Values.replicas 1 }}
  maxReplicaCount: {{ dig "maxReplicas" 4 $scaling.picker }}
  triggers:
    - name: busy
      metricType: AverageValue
      {{- include "epp.prometheusTrigger" (list . (printf "sum(avg_over_time(epp_busy_ratio{%s}[1m]) and epp_busy_ratio{%s})" $series $series) (dig "utilization" 0.7 $scaling.picker) 0) | nindent 6 }}
{{- end }}
