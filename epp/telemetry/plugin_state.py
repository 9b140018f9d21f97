"""`/debug/plugins/state`, in the Go picker's layout. A plugin's state is the gauges that carry its name."""

from collections import defaultdict
from datetime import UTC, datetime
from typing import Any

from epp.requestcontrol.director import Director
from epp.scheduling.hooks import type_of
from epp.telemetry.exposition import read_gauge

_NAMING_LABELS = ("plugin_name", "producer_name", "detector")


def describe_plugins(director: Director) -> dict[str, Any]:
    states: dict[str, dict[str, list[dict[str, Any]]]] = defaultdict(lambda: defaultdict(list))
    for gauge in director.context.metrics.gauges.values():
        if naming := next((label for label in _NAMING_LABELS if label in gauge.labels), None):
            for values, count in read_gauge(gauge).items():
                labels = dict(zip(gauge.labels, values, strict=False))
                states[labels.pop(naming)][gauge.name].append({"labels": labels, "value": count.value})
    plugins = {}
    for plugin in director.plugins.all:
        state = {"state": states[plugin.name]} if plugin.name in states else {"message": "plugin reports no state"}
        plugins[plugin.name] = {"name": plugin.name, "type": type_of(plugin), **state}
    return {"timestamp": datetime.now(UTC).isoformat().replace("+00:00", "Z"), "plugins": plugins}
