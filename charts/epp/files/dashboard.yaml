# The Grafana dashboard, as rows of panels. templates/_dashboard.tpl turns it into Grafana's JSON.
# SELECTOR stands for the labels of this release's series, and RATE for Grafana's rate interval. Queries go by legend.
- row: Traffic
  panels:
    - title: Requests
      about: Requests that were given a model server.
      unit: reqps
      queries:
        "{{target_model_name}}": sum by (target_model_name) (rate(llm_d_epp_request_total{SELECTOR}[RATE]))
    - title: Errors
      about: Requests that the picker refused, and those that a model server failed.
      unit: reqps
      queries:
        refused: sum(rate(llm_d_epp_request_error_total{SELECTOR}[RATE])) or 0 * max(up{SELECTOR})
        failed: sum(rate(epp_endpoint_requests_total{SELECTOR,outcome="server-error"}[RATE])) or 0 * max(up{SELECTOR})
    - title: Request duration
      about: From arrival at the picker to the end of the response.
      unit: s
      queries:
        median: histogram_quantile(0.5, sum by (le) (rate(llm_d_epp_request_duration_seconds_bucket{SELECTOR}[RATE])))
        p95: histogram_quantile(0.95, sum by (le) (rate(llm_d_epp_request_duration_seconds_bucket{SELECTOR}[RATE])))
    - title: Findings
      about: What `epp status` reports. The runbook has an entry for each.
      unit: none
      queries:
        "{{kind}} {{endpoint_name}}": max by (kind, endpoint_name) (epp_finding{SELECTOR}) or on () 0 * max(up{SELECTOR})
- row: Model servers
  panels:
    - title: Requests in flight
      about: The picker's own count.
      unit: none
      queries:
        "{{endpoint_name}}": sum by (endpoint_name) (llm_d_epp_inflight_requests{SELECTOR})
    - title: Request duration, p95
      about: From the pick to the end of the response.
      unit: s
      queries:
        "{{endpoint_name}}": >-
          histogram_quantile(0.95,
          sum by (endpoint_name, le) (rate(epp_endpoint_request_duration_seconds_bucket{SELECTOR}[RATE])))
    - title: Learned speed
      about: 1 is typical of the pool. The default policy learns it from the servers' metrics.
      unit: none
      queries:
        "{{endpoint_name}}": avg by (endpoint_name) (epp_endpoint_relative_speed{SELECTOR})
    - title: Health
      about: 0 is healthy, 1 is suspect, and 2 is ejected or asleep.
      unit: none
      queries:
        "{{endpoint_name}}": max by (endpoint_name) (epp_endpoint_health{SELECTOR})
- row: Caches and queues
  panels:
    - title: Cache hit rate
      about: The share of prompt tokens that each server had cached, by its own account.
      unit: percentunit
      queries:
        "{{endpoint_name}}": >-
          sum by (endpoint_name) (rate(epp_endpoint_cached_tokens_total{SELECTOR}[RATE]))
          / sum by (endpoint_name) (rate(epp_endpoint_prompt_tokens_total{SELECTOR}[RATE]))
    - title: KV cache in use
      about: The mean over the servers.
      unit: percentunit
      queries:
        in use: avg(llm_d_epp_average_kv_cache_utilization{SELECTOR})
    - title: Waiting requests
      about: Requests wait in the picker only under flow control.
      unit: none
      queries:
        in the picker: sum(llm_d_epp_flow_control_queue_size{SELECTOR}) or 0 * max(up{SELECTOR})
        in the servers: sum(max by (model_server_endpoint) (llm_d_epp_per_endpoint_queue_size{SELECTOR}))
    - title: Saturation
      about: At 1 the pool is full, and requests wait or are shed.
      unit: percentunit
      queries:
        saturation: max(llm_d_epp_flow_control_pool_saturation{SELECTOR})
- row: Pickers
  panels:
    - title: Busy
      about: Near 100% a picker refuses requests.
      unit: percentunit
      queries:
        "{{pod}}": max by (pod) (epp_busy_ratio{SELECTOR})
    - title: Time to a pick, p99
      about: From arrival to the pick, with any wait in the queue.
      unit: s
      queries:
        "{{pod}}": >-
          histogram_quantile(0.99,
          sum by (pod, le) (rate(llm_d_epp_request_processing_duration_seconds_bucket{SELECTOR}[RATE])))
    - title: Open streams
      about: One for each request that is open at the gateway.
      unit: none
      queries:
        "{{pod}}": sum by (pod) (llm_d_epp_extproc_streams_inflight{SELECTOR})
    - title: Bodies held
      about: What counts against the picker's memory budget.
      unit: bytes
      queries:
        "{{pod}}": sum by (pod) (epp_buffered_bytes{SELECTOR})
