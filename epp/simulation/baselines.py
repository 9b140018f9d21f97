"""The policies that can be named on the command line. Each is an ordinary config."""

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
}
POLICIES = ("default", *BASELINES)


def named_config(name: str) -> PickerConfig:
    return load.default_config() if name == "default" else load.load_text(BASELINES[name].rstrip(), name)
