"""Says which parts of a config a simulation cannot exercise."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatch

from epp.api.plugin import Plugin
from epp.api.sources import DataSource
from epp.config.registry import is_built_in
from epp.simulation.scenario import Scenario
from epp.simulation.wire import SESSION_HEADERS

_TYPES_BY_GAP = {
    "pods have no labels but their role": (
        *("label-selector-filter", "by-label", "context-length-aware", "header-label-affinity-scorer"),
        *("topology-*", "disaggregatedset-*"),
    ),
    "requests have no media": ("encode-filter", "always-disagg-multimodal-decider", "mm-embeddings-*"),
    "there are no LoRA adapters": ("lora-affinity-scorer",),
    "there are no tensor requests": ("batch-fill-scorer",),
    "a pod has one rank": ("data-parallel-profile-handler",),
    "requests do not have its header": ("header-based-testing-filter", "header-profile-handler"),
    "there is no tokenizer, and a token is four bytes": ("token-producer",),
    "pods send no KV-cache events": ("precise-prefix-cache-*", "kv-events-*"),
    "pods do not fetch each other's caches": ("p2p-source-producer",),
    "pods have no GPU or custom metrics": ("dcgm-*", "endpoint-attribute-*"),
    "there are no other clusters": ("multicluster-*",),
    "engines serve in order of arrival, whatever the priority": ("priority-propagator",),
}
_SPLITTERS = ("disagg-profile-handler", "pd-profile-handler")
_SESSION_READERS = ("session-affinity-scorer", "session-affinity-filter", "session-id-producer", "agent-identity")


def not_modelled(plugins: Sequence[Plugin], scenario: Scenario) -> list[str]:
    gaps = [f"{plugin.name}, since {gap}" for plugin in plugins for gap in _gaps_of(plugin, scenario)]
    if scenario.prefill_pods and not any(plugin.type_name in _SPLITTERS for plugin in plugins):
        gaps.append("the pods' roles, since this config never splits a request: the pod that it picks does it all")
    return gaps


def has_no_input(plugin: Plugin) -> bool:
    """Its background job must not run, since it would look for its input on the real network."""
    return _gap_of_type(plugin.type_name) is not None


def _gap_of_type(type_name: str) -> str | None:
    return next((gap for gap, types in _TYPES_BY_GAP.items() if any(fnmatch(type_name, each) for each in types)), None)


def _gaps_of(plugin: Plugin, scenario: Scenario) -> Iterator[str]:
    kind = plugin.type_name
    if gap := _gap_of_type(kind):
        yield gap
    elif isinstance(plugin, DataSource) and not is_built_in(type(plugin)):
        yield "data sources are not run"
    elif kind in (*_SPLITTERS, "prefill-filter") and not scenario.prefill_pods:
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
