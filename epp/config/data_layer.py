"""Checks the `dataLayer` section, and adds the default sources. The data layer finds them among the plugins."""

from epp.api.plugin import Plugin
from epp.api.sources import DataSource
from epp.config import registry
from epp.config.plugins import Plugins
from epp.config.schema import PickerConfig
from epp.datalayer.sources.file_discovery import FileDiscovery
from epp.datalayer.sources.redis_syncer import RedisSyncer

_EXTRACTOR_OF = {
    "metrics-data-source": "core-metrics-extractor",
    "models-data-source": "models-data-extractor",
    "dcgm-data-source": "dcgm-extractor",
    "multicluster-metrics-data-source": "multicluster-metrics-extractor",
}
_OBSERVERS = ("latency-observer-producer-hub",)
"""The Go picker lists these under `sources`, although they read nothing."""
_DEFAULTS = ("metrics-data-source", "core-metrics-extractor")
_CLUSTER_SOURCE = "multicluster-metrics-data-source"
_CLUSTER_SCORERS = ("multicluster-queue-scorer", "multicluster-kv-cache-utilization-scorer")


def wire_data_layer(config: PickerConfig, plugins: Plugins) -> None:
    _check_references(config, plugins)
    reads_clusters = any(plugin.type_name == _CLUSTER_SOURCE for plugin in plugins.all())
    for type_name, kind in registry.built_ins().items():
        if registry.is_source(kind):
            present = [plugin for plugin in plugins.all() if plugin.type_name == type_name]
            if len(present) > 1:
                raise plugins.fault(present[1], f"{present[0].name!r} is a {type_name} too; a config can have one")
            if not present and config.data_layer.inject_defaults and type_name in _DEFAULTS and not reads_clusters:
                plugins.add(kind, {})

    by_type = {plugin.type_name: plugin for plugin in plugins.all()}
    for scorer in (by_type[name] for name in _CLUSTER_SCORERS if name in by_type and not reads_clusters):
        raise plugins.fault(scorer, f"{scorer.name!r} scores what a {_CLUSTER_SOURCE} reads; add one")
    for source_type, extractor_type in _EXTRACTOR_OF.items():
        if source_type not in by_type and (idle := by_type.get(extractor_type)):
            config.notice(plugins.node_of(idle), f"{idle.name!r} has no effect without a {source_type}")


def _check_references(config: PickerConfig, plugins: Plugins) -> None:
    def refuse(plugin: Plugin, expected: str, *location: str | int) -> Exception:
        return config.fault(("dataLayer", *location, "pluginRef"), f"{plugin.name!r} is not a {expected}")

    spec = config.data_layer
    for n, wiring in enumerate(spec.sources):
        source = plugins.named(wiring.plugin_ref, Plugin)
        if not (isinstance(source, DataSource) or source.type_name in _OBSERVERS):
            raise refuse(source, "metrics-data-source or another data source", "sources", n)
        expected = _EXTRACTOR_OF.get(source.type_name)
        for m, reference in enumerate(wiring.extractors):
            extractor = plugins.named(reference.plugin_ref, Plugin)
            if expected and extractor.type_name != expected:
                raise refuse(extractor, expected, "sources", n, "extractors", m)
    if spec.cross_replica.syncer_plugin_ref:
        plugins.named(spec.cross_replica.syncer_plugin_ref, RedisSyncer)
    if spec.discovery and not isinstance(found := plugins.named(spec.discovery.plugin_ref, Plugin), FileDiscovery):
        raise refuse(found, FileDiscovery.type_name, "discovery")
