# SELECTOR stands for the labels of this release's series. Each alert has an entry of the same name in docs/runbook.md.
# epp_finding is what `epp status` prints. It comes and goes with the traffic, so the rules look back a minute.
- alert: EppSlowEndpoint
  expr: max by (endpoint_name) (max_over_time(epp_finding{SELECTOR,kind="slow-endpoint"}[1m]))
  for: 5m
  severity: warning
  summary: "{{ $labels.endpoint_name }} is much slower than the other model servers."
- alert: EppFailingEndpoint
  expr: max by (endpoint_name) (max_over_time(epp_finding{SELECTOR,kind="failing-endpoint"}[1m]))
  for: 3m
  severity: warning
  summary: "{{ $labels.endpoint_name }} fails requests."
- alert: EppCacheThrashing
  expr: max(max_over_time(epp_finding{SELECTOR,kind="cache-thrashing"}[1m]))
  for: 10m
  severity: warning
  summary: The model servers evict prompts before they are used again.
- alert: EppTokenizerFailing
  expr: max(max_over_time(epp_finding{SELECTOR,kind="tokenizer-failing"}[1m]))
  for: 3m
  severity: warning
  summary: The picker's calls to the render server fail.
- alert: EppPluginFailing
  expr: max(max_over_time(epp_finding{SELECTOR,kind="plugin-failing"}[1m]))
  for: 3m
  severity: warning
  summary: One of the picker's plugins keeps crashing.
- alert: EppStaleMetrics
  expr: count(max by (endpoint_name) (epp_finding{SELECTOR,kind="stale-metrics"}))
  for: 10m
  severity: warning
  summary: The picker cannot read the metrics of some model servers.
- alert: EppPickerOverloaded
  expr: max by (pod) (max_over_time(epp_finding{SELECTOR,kind="picker-overloaded"}[1m]))
  for: 2m
  severity: critical
  summary: "The picker {{ $labels.pod }} is at its limit."
- alert: EppPickerDown
  expr: absent(up{SELECTOR} == 1)
  for: 2m
  severity: critical
  summary: Prometheus can reach no picker.
- alert: EppConfigRejected
  expr: min by (config) (epp_config_last_reload_successful{SELECTOR}) == 0
  for: 2m
  severity: warning
  summary: The picker refused an edited config. It runs on the last good one, but a new pod cannot start.
