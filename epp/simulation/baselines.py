"""The policies that can be named on the command line, each as a config."""

import re

from epp.config import load
from epp.config.schema import PickerConfig

_STEADY = "{type: metrics-data-source, parameters: {interval: 50ms}}"
"""As the Go picker scrapes, so that our own pacing is no handicap to them."""

BASELINES = {
    "round-robin": f"plugins: [{{type: round-robin-picker}}, {_STEADY}]",
    "least-requests": f"plugins: [{{type: active-request-scorer}}, {_STEADY}]",
    "llm-d-chart": f"""
        plugins:
        - type: queue-scorer
        - type: kv-cache-utilization-scorer
        - type: prefix-cache-scorer
        - {_STEADY}
        schedulingProfiles:
        - name: default
          plugins:
          - {{pluginRef: queue-scorer, weight: 2}}
          - {{pluginRef: kv-cache-utilization-scorer, weight: 2}}
          - {{pluginRef: prefix-cache-scorer, weight: 3}}
    """,
    "llm-d-sticky": f"plugins: [{{type: prefix-cache-affinity-filter}}, {{type: token-load-scorer}}, {_STEADY}]",
    "lmetric": f"plugins: [{{type: 'epp.simulation.rivals:LMetric'}}, {_STEADY}]",
    "dynamo": f"plugins: [{{type: 'epp.simulation.rivals:Dynamo'}}, {_STEADY}]",
}
ADAPTIVE = """
featureGates: [flowControl]
plugins: [{type: adaptive-admission, parameters: {refuse: %s}}, {type: marginal-cost-scorer}]
flowControl:
  saturationDetector: {pluginRef: adaptive-admission}
  defaultPriorityBand: {orderingPolicyRef: adaptive-admission}
"""
NAMED = {"adaptive": ADAPTIVE % "false", **BASELINES}
POLICIES = ("default", *NAMED)
"""Those that are compared when none is named."""

_CAP = re.compile(r"cap-([1-9]\d{0,8})")
_CAPPED = "plugins: [{type: concurrency-detector, parameters: {maxConcurrency: %s}}, {type: marginal-cost-scorer}]"


def is_named(name: str) -> bool:
    return name in POLICIES or bool(_CAP.fullmatch(name))


def named_config(name: str) -> PickerConfig:
    """`cap-N` is the default policy, with a refusal whenever every pod has N requests."""
    if name == "default":
        return load.default_config()
    return load.load_text(_CAPPED % cap[1] if (cap := _CAP.fullmatch(name)) else NAMED[name].rstrip(), name)
