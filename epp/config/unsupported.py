"""What the Go picker has and we do not. Each is refused by name, with the nearest thing that we have."""

from epp.yamlfiles.tree import Node
from epp.yamlfiles.validation import Invalid

NEAREST_TYPE = {
    # Newer than the Go picker's last release
    "kv-events-source": "precise-prefix-cache-producer",
    "models-responder": "models-data-source",
    "k8s-peer-discovery": "redis-syncer",
    "outlen-bucket": "marginal-cost-scorer",
    # Gone from the Go picker too
    "predicted-latency-scorer": "latency-scorer",
    "decision-tree-filter": "utilization-filter",
    "low-queue-filter": "utilization-filter",
    "least-queue-filter": "queue-scorer",
    "least-kv-cache-filter": "kv-cache-utilization-scorer",
    "lora-affinity-filter": "lora-affinity-scorer",
    "kv-cache-scorer": "kv-cache-utilization-scorer",
}

_REPLICAS = "replicas share their state through --state-url or redis-syncer"
_UNDEFINED = "no release of the Go picker defines what it means"
_FIELDS = {
    "flowControl.bandSelectionPolicyPluginRef": _UNDEFINED,
    "requestHandler.composeFairnessIDs": _UNDEFINED,
    "dataLayer.peerDiscovery": _REPLICAS,
    "dataLayer.discovery.peers": _REPLICAS,
}
_BAND_FIELDS = ("maxBytesPerFlow", "maxRequestsPerFlow")


def remove_fields(root: Node) -> list[Invalid]:
    """Takes out the fields that we lack, and returns a fault for each one that asks for something."""
    faults = []
    for path, instead in _FIELDS.items():
        *section, name = path.split(".")
        faults += _remove(root.at(*section), name, instead)
    flow = root.at("flowControl")
    for band in (
        flow.at("defaultPriorityBand"),
        flow.at("defaultNegativePriorityBand"),
        *flow.at("priorityBands").items,
    ):
        for name in _BAND_FIELDS:
            faults += _remove(band, name, _UNDEFINED)
    return faults


def _remove(parent: Node, name: str, instead: str) -> list[Invalid]:
    """A setting that only switches the thing off is no fault."""
    if (node := parent.entries.pop(name, None)) and node.value and node.text.lower() not in ("false", "no", "off"):
        return [Invalid(node, f"{name} is not supported; {instead}")]
    return []
