"""What the Go picker has and we do not. Each is refused by name, with the nearest thing that we have."""

from epp.yamlfiles.tree import Node
from epp.yamlfiles.validation import Invalid

_MULTICLUSTER = (
    "file-discovery",
    "metrics-data-source",
    "queue-scorer",
    "kv-cache-utilization-scorer",
    "prefix-cache-scorer",
    "approx-prefix-cache-producer",
    "session-affinity-filter",
)

NEAREST_TYPE = {
    # KV-cache events and other caches
    "precise-prefix-cache-scorer": "prefix-cache-scorer",
    "precise-prefix-cache-producer": "approx-prefix-cache-producer",
    "burst-prefix-cache-producer": "approx-prefix-cache-producer",
    "p2p-source-producer": "prefix-cache-scorer",
    "mm-embeddings-cache-producer": "approx-prefix-cache-producer",
    "mm-embeddings-cache-scorer": "prefix-cache-scorer",
    # Latency prediction
    "predicted-latency-producer": "inflight-load-producer",
    "predicted-latency-scorer": "marginal-cost-scorer",
    "latency-scorer": "marginal-cost-scorer",
    "slo-headroom-tier-filter": "utilization-filter",
    "latency-slo-admitter": "probabilistic-admitter",
    # GPU metrics, attributes and topology
    "dcgm-data-source": "metrics-data-source",
    "dcgm-extractor": "core-metrics-extractor",
    "k8s-notification-source": "label-selector-filter",
    "endpoint-attribute-filter": "utilization-filter",
    "endpoint-attribute-scorer": "kv-cache-utilization-scorer",
    "header-label-affinity-scorer": "session-affinity-scorer",
    "topology-extractor": "label-selector-filter",
    "topology-affinity-filter": "label-selector-filter",
    "topology-affinity-scorer": "label-selector-filter",
    "disaggregatedset-rollout-screener": "label-selector-filter",
    # Several clusters
    **{f"multicluster-{name}": name for name in _MULTICLUSTER},
    "multicluster-metrics-extractor": "core-metrics-extractor",
    # Protocols and reporting
    "vllmgrpc-parser": "passthrough-parser",
    "sglanghttp-parser": "passthrough-parser",
    "vertexai-parser": "passthrough-parser",
    "request-attribute-reporter": "openai-parser",
    # Flow control
    "program-aware-fairness": "round-robin-fairness-policy",
    "priority-holdback-policy": "static-usage-limit-policy",
    "soft-reflective-ceiling-policy": "static-usage-limit-policy",
    "sheddable-eviction-filter": "probabilistic-admitter",
    "priority-then-time-eviction-order-policy": "probabilistic-admitter",
    # Gone from the Go picker too
    "decision-tree-filter": "utilization-filter",
    "low-queue-filter": "utilization-filter",
    "least-queue-filter": "queue-scorer",
    "least-kv-cache-filter": "kv-cache-utilization-scorer",
    "lora-affinity-filter": "lora-affinity-scorer",
    "kv-cache-scorer": "kv-cache-utilization-scorer",
}

_REPLICAS = "replicas share their state through --state-url"
_FIELDS = {
    (
        "flowControl",
        "enableEviction",
    ): "running requests are never evicted; limit them with defaultNegativePriorityBand",
    ("dataLayer", "peerDiscovery"): _REPLICAS,
    ("dataLayer", "crossReplicaSyncerPluginRef"): _REPLICAS,
    ("dataLayer", "crossReplicaSyncInterval"): _REPLICAS,
}
_PARAMETERS = {
    "token-producer": {"udsTokenizerConfig": "use vllm.url, or no parameters for an estimate"},
    "prefix-cache-affinity-filter": {"latencyPredictionInfoProducerName": "latency is not predicted; remove it"},
}


def refuse_fields(root: Node) -> None:
    for (section, name), instead in _FIELDS.items():
        _refuse(root.at(section), name, instead)


def refuse_parameters(type_name: str, parameters: Node) -> Node:
    """Returns those that are left."""
    parameters = parameters.copy()
    for name, instead in _PARAMETERS.get(type_name, {}).items():
        _refuse(parameters, name, instead)
    return parameters


def _refuse(parent: Node, name: str, instead: str) -> None:
    """Raises `Invalid` for a setting that asks for what we lack, and removes one that only switches it off."""
    if (node := parent.entries.pop(name, None)) and node.value and node.text.lower() not in ("false", "no", "off"):
        raise Invalid(node, f"{name} is not supported; {instead}")
