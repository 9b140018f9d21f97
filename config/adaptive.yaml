# The default policy, with admission that needs no calibration. It holds cold requests that would thrash the caches.
# Given an SLO, here or in a request's headers, it also holds those that would make others miss it.
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
featureGates: [flowControl]
plugins:
  - type: adaptive-admission
    # parameters:
    #   ttft: 5s
    #   tpot: 50ms
    #   refuse: true # Answer 429 to what cannot be served in time, which is mostly the longest prompts.
  - type: marginal-cost-scorer
flowControl:
  saturationDetector:
    pluginRef: adaptive-admission
  defaultPriorityBand:
    orderingPolicyRef: adaptive-admission
