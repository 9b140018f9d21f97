"""Says which parts of a config a simulation cannot exercise."""

from collections.abc import Iterator, Sequence

from epp.api.plugin import Plugin
from epp.simulation.scenario import Scenario
from epp.simulation.wire import SESSION_HEADERS

_LABELS = "pods have no labels but their role"
_MEDIA = "requests have no media"
_TYPES_BY_GAP = {
    _LABELS: ("label-selector-filter", "by-label", "context-length-aware"),
    _MEDIA: ("encode-filter", "always-disagg-multimodal-decider"),
    "there are no LoRA adapters": ("lora-affinity-scorer",),
    "there are no tensor requests": ("batch-fill-scorer",),
    "a pod has one rank": ("data-parallel-profile-handler",),
    "requests do not have its header": ("header-based-testing-filter",),
    "there is no tokenizer, and a token is four bytes": ("token-producer",),
}
_GAPS = {type_name: gap for gap, type_names in _TYPES_BY_GAP.items() for type_name in type_names}
_SPLITTERS = ("disagg-profile-handler", "pd-profile-handler")
_SESSION_READERS = ("session-affinity-scorer", "session-affinity-filter", "session-id-producer", "agent-identity")


def not_modelled(plugins: Sequence[Plugin], scenario: Scenario) -> list[str]:
    gaps = [f"{plugin.name}: {gap}" for plugin in plugins for gap in _gaps_of(plugin, scenario)]
    if scenario.prefill_pods and not any(plugin.type_name in _SPLITTERS for plugin in plugins):
        gaps.append("the pods' roles: this config never splits a request, so the pod that it picks does all of it")
    return gaps


def _gaps_of(plugin: Plugin, scenario: Scenario) -> Iterator[str]:
    kind = plugin.type_name
    if kind in _GAPS:
        yield _GAPS[kind]
    elif kind in _SPLITTERS and not scenario.prefill_pods:
        yield "there are no prefill pods to split a request with; give some, as in --pods 3p5d"
    elif kind in _SESSION_READERS and not any(arrival.session for arrival in scenario.arrivals):
        yield "the traffic has no sessions"
    elif kind in _SESSION_READERS and not _session_headers(plugin) <= set(SESSION_HEADERS):
        yield f"a session is named only in the headers {' and '.join(SESSION_HEADERS)}"


def _session_headers(plugin: Plugin) -> set[str]:
    if plugin.type_name == "session-id-producer":
        return {plugin.params.header_name.lower()}
    if plugin.type_name != "agent-identity" and plugin.params.strategy == "session_id":
        return {source.header.lower() for source in plugin.params.session_id_config.sources if source.header}
    return set()
