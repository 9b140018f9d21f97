"""Checks the `dataLayer` section, and adds the default sources. The data layer finds them among the plugins."""

from epp.api.plugin import Plugin
from epp.config import registry
from epp.config.plugins import Plugins
from epp.config.schema import PickerConfig
from epp.yamlfiles.tree import Location

_EXTRACTOR_OF = {"metrics-data-source": "core-metrics-extractor", "models-data-source": "models-data-extractor"}
_DISCOVERY = "file-discovery"
_DEFAULTS = ("metrics-data-source", "core-metrics-extractor")


def wire_data_layer(config: PickerConfig, plugins: Plugins) -> None:
    def referenced(name: str, types: list[str], location: Location) -> Plugin:
        plugin: Plugin = plugins.named(name, Plugin)
        if plugin.type_name not in types:
            raise config.fault(("dataLayer", *location, "pluginRef"), f"{name!r} is not a {' or '.join(types)}")
        return plugin

    spec = config.data_layer
    for n, wiring in enumerate(spec.sources):
        source = referenced(wiring.plugin_ref, list(_EXTRACTOR_OF), ("sources", n))
        for m, extractor in enumerate(wiring.extractors):
            referenced(extractor.plugin_ref, [_EXTRACTOR_OF[source.type_name]], ("sources", n, "extractors", m))
    if spec.discovery:
        referenced(spec.discovery.plugin_ref, [_DISCOVERY], ("discovery",))

    for type_name, kind in registry.built_ins().items():
        if registry.is_source(kind):
            present = [plugin for plugin in plugins.all() if plugin.type_name == type_name]
            if len(present) > 1:
                raise plugins.fault(present[1], f"{present[0].name!r} is a {type_name} too; a config can have one")
            if not present and spec.inject_defaults and (type_name in _DEFAULTS or kind in registry.implicit()):
                plugins.add(kind, {})

    by_type = {plugin.type_name: plugin for plugin in plugins.all()}
    for source_type, extractor_type in _EXTRACTOR_OF.items():
        if source_type not in by_type and (idle := by_type.get(extractor_type)):
            config.notice(plugins.node_of(idle), f"{idle.name!r} has no effect without a {source_type}")
