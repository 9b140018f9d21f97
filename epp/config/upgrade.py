"""Rewrites every other spelling of the format as the schema's, so that nothing else needs to know of them.

The step is pure, and moves nodes, so a later error still names the line and the field that the author wrote.
Whatever has the wrong shape is left as it is, for the schema to refuse.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from epp.api.request import BYTES_PER_TOKEN
from epp.config import unsupported
from epp.config.schema import API_VERSION, EXTENSION_API_VERSION
from epp.yamlfiles.tree import Node
from epp.yamlfiles.validation import Invalid, suggestion

FLOW_CONTROL_VARIABLE = "ENABLE_EXPERIMENTAL_FLOW_CONTROL_LAYER"
_V1 = "llm-d.ai/v1"

TYPE_ALIASES = {
    "by-label-selector": "label-selector-filter",
    "model-server-protocol-metrics": "core-metrics-extractor",
    "multicluster-approx-prefix-cache-producer": "approx-prefix-cache-producer",
    "multicluster-prefix-cache-scorer": "prefix-cache-scorer",
    "multicluster-session-affinity-filter": "session-affinity-filter",
    "prefill-header-handler": "disagg-headers-handler",
    "tokenizer": "token-producer",
}

# Each of these gates chooses between implementations of which there is one here.
_IDLE_GATES = ("dataLayer", "enableLegacyMetrics", "haPopulateNonLeaderDatastore", "prepareDataPlugins")
_SWITCHES = {"1": True, "t": True, "true": True, "0": False, "f": False, "false": False}

_BUILT_IN_PARTS = (
    "endpoint-notification-source",  # Every plugin that follows the pool is told of its changes.
    "sheddable-eviction-filter",  # These two are what `enableEviction` does.
    "priority-then-time-eviction-order-policy",
)

_FLAT_DISAGG = {
    "decodeProfile": ("profiles", "decode"),
    "prefillProfile": ("profiles", "prefill"),
    "encodeProfile": ("profiles", "encode"),
    "prefillDeciderPluginName": ("deciders", "prefill"),
    "deciderPluginName": ("deciders", "prefill"),
    "encodeDeciderPluginName": ("deciders", "encode"),
}

_SCORER, _PRODUCER, _PRODUCER_NAME = (
    "prefix-cache-scorer",
    "approx-prefix-cache-producer",
    "prefixMatchInfoProducerName",
)
_PRODUCER_PARAMETERS = (
    "autoTune",
    "blockSizeTokens",
    "maxPrefixBlocksToMatch",
    "maxPrefixTokensToMatch",
    "lruCapacityPerServer",
)


def upgrade(root: Node, environment: Mapping[str, str], gates: Sequence[str] = ()) -> "Upgrade":
    """`gates` are those of `--feature-gates`, which beat the file's."""
    step = Upgrade(root.copy())
    step.version()
    step.faults += unsupported.remove_fields(step.root)
    step.fields()
    step.gates(environment.get(FLOW_CONTROL_VARIABLE, ""), gates)
    step.types()
    step.built_in_parts()
    step.sharing()
    step.parameters()
    step.prefix_producers()
    step.pd_thresholds()
    return step


@dataclass
class Upgrade:
    root: Node
    notices: list[tuple[Node, str]] = field(default_factory=list)
    """One for each thing that was passed over."""
    faults: list[Invalid] = field(default_factory=list)

    def version(self) -> None:
        """`llm-d.ai/v1` differs in one default, and in fields that the others may use too."""
        version = self.root.at("apiVersion")
        if version.value not in (None, _V1, API_VERSION, EXTENSION_API_VERSION):
            cause = f"should be {API_VERSION!r} or {_V1!r}, or the older {EXTENSION_API_VERSION!r}"
            self.faults.append(Invalid(version, f"{cause}, not {version.text!r}"))
        if version.value == _V1:
            for plugin in self._plugins("concurrency-detector"):
                if "failopen" not in (name.lower().replace("_", "") for name in plugin.at("parameters").entries):
                    self._put(Node.of(True, plugin.line, plugin.path), plugin, "parameters", "failOpen")
        if version.value not in (None, EXTENSION_API_VERSION):
            self.root.entries["apiVersion"] = Node.of(API_VERSION, version.line, version.path)

    def fields(self) -> None:
        root = self.root
        root.entries.pop("metadata", None)  # Some tools give every object a name.
        if parser := root.entries.get("parser"):
            root.entries["parser"] = Node([parser] if parser.value is not None else None, parser.line, parser.path)
        self._move(root, "parser", "requestHandler", "parsers")
        self._move(root, "saturationDetector", "flowControl", "saturationDetector")
        self._move(root, "data", "dataLayer")
        discovery = root.at("dataLayer", "discovery")
        if (endpoints := discovery.entries.pop("endpoints", None)) and endpoints.value is not None:
            if older := discovery.entries.pop("pluginRef", None):
                self._put(older, endpoints, "pluginRef")
            discovery.value = endpoints.value if not discovery.entries else endpoints.entries | discovery.entries
        if discovery.value == {}:
            discovery.value = None
        # The inference extension's guide had this slip for several releases, and it can mean only one thing.
        for profile in root.at("schedulingProfiles").items:
            if (members := profile.at("plugins").items) and (slip := profile.entries.pop("-pluginRef", None)):
                members.append(Node({"pluginRef": slip}, slip.line, slip.path))
                self.notices.append((slip, "read as `- pluginRef`; put a space after the dash"))

    def gates(self, variable: str, from_flag: Sequence[str]) -> None:
        """Leaves the names of the gates that are on."""
        gates = self.root.at("featureGates")
        if gates.value is not None and not isinstance(gates.value, list):
            return
        flow_control = _SWITCHES.get(variable.lower(), False)
        for gate in (*gates.items, *(Node.of(text, path=("--feature-gates",)) for text in from_flag)):
            name, equals, setting = (part.strip() for part in gate.text.partition("="))
            if not name or (equals and setting.lower() not in _SWITCHES):
                self.faults.append(Invalid(gate, "a feature gate is written NAME, NAME=true or NAME=false"))
            elif name == "flowControl":
                flow_control = _SWITCHES[setting.lower()] if equals else True
            elif name in _IDLE_GATES:
                self.notices.append((gate, f"the feature gate {name} has no effect here"))
            else:
                nearest = suggestion(name, ("flowControl", *_IDLE_GATES))
                self.faults.append(Invalid(gate, f"unknown feature gate {name!r}; {nearest}"))
        self.root.entries["featureGates"] = Node.of(["flowControl"] if flow_control else [], gates.line)

    def types(self) -> None:
        for plugin in self._plugins(*TYPE_ALIASES):
            old = plugin.at("type")
            if not plugin.at("name").value:
                plugin.entries["name"] = old  # References still use the old type as its name.
            plugin.entries["type"] = Node.of(TYPE_ALIASES[old.text], old.line, old.path)

    def built_in_parts(self) -> None:
        """Takes out the plugins whose work the picker does without being asked."""
        watches = list(self._plugins("k8s-notification-source"))
        for watch in watches:
            kind, version = (watch.at("parameters", name).text for name in ("kind", "version"))
            if not (kind and version):
                self.faults.append(Invalid(watch, "k8s-notification-source needs the parameters `version` and `kind`"))
            elif kind != "Pod":
                self.notices.append((watch, f"no plugin reads {kind} objects, so they are not watched"))
        sources = [*(plugin for type_name in _BUILT_IN_PARTS for plugin in self._plugins(type_name)), *watches]
        names = {_name_of(source) for source in sources}
        plugins = self.root.at("plugins").items
        plugins[:] = [plugin for plugin in plugins if plugin not in sources]
        profiles = (profile.at("plugins") for profile in self.root.at("schedulingProfiles").items)
        for references in (self.root.at("dataLayer", "sources"), *profiles):
            references.items[:] = [item for item in references.items if item.at("pluginRef").text not in names]

    def sharing(self) -> None:
        """Replicas share through our own protocol, which has no use for the Go picker's timers."""
        data_layer = self.root.at("dataLayer")
        self._move(data_layer, "crossReplicaSyncerPluginRef", "crossReplica", "syncerPluginRef")
        for name, flat_name in (("syncInterval", "SyncInterval"), ("publishTimeout", "PublishTimeout")):
            self._move(data_layer, f"crossReplica{flat_name}", "crossReplica", name)
            self._drop(data_layer.at("crossReplica"), name, "news is sent as it comes, and no request waits for it")
        for syncer in self._plugins("redis-syncer"):
            self._drop(syncer.at("parameters"), "stateTTL", "a replica's counts last for 3 s of silence")
            self._drop(syncer.at("parameters"), "coordinationTTL", "keys last for an hour after their last write")

    def parameters(self) -> None:
        for plugin in self._plugins("disagg-profile-handler"):
            parameters = plugin.at("parameters")
            flat = [name for name in _FLAT_DISAGG if name in parameters.entries]
            if flat and parameters.entries.keys() & {"profiles", "deciders"}:
                cause = (
                    f"the older flat form cannot be mixed with the nested one; use {'.'.join(_FLAT_DISAGG[flat[0]])}"
                )
                self.faults.append(Invalid(parameters.at(flat[0]), cause))
            for name in flat:
                self._move(parameters, name, *_FLAT_DISAGG[name])
        for plugin in self._plugins("token-producer"):
            self._move(plugin.at("parameters", "vllm"), "http", "url")
            if plugin.at("parameters", "udsTokenizerConfig").value and not plugin.at("parameters", "vllm").value:
                plugin.at("parameters").entries.pop("modelName", None)  # Alone, it would ask for a render server.
            self._drop(
                plugin.at("parameters"), "udsTokenizerConfig", "tokens are estimated; for exact ones use vllm.url"
            )
        for plugin in self._plugins("mm-embeddings-cache-producer"):
            self._move(plugin.at("parameters"), "cacheSizeInMB", "cacheSizeInMBPerServer")
        for plugin in self._plugins("disaggregatedset-rollout-screener"):
            gating = plugin.at("parameters", "revisionGating")
            if older := gating.entries.pop("requireRoles", None):
                self._put(older.child("values") or older, gating, "requiredRoles")
                plugin.at("parameters").entries.setdefault("headerSelectors", Node([], older.line, older.path))
        for plugin in self._plugins("active-request-scorer"):
            self._drop(plugin.at("parameters"), "requestTimeout", "a request counts until its stream ends")
        for plugin in self._plugins(_SCORER, _PRODUCER):
            parameters = plugin.at("parameters")
            for name in ("blockSize", "hashBlockSize"):
                _characters_to_tokens(parameters.at(name))
                self._move(parameters, name, "blockSizeTokens")

    def prefix_producers(self) -> None:
        """The scorer once kept the index itself, and other plugins named the scorer to reach it."""
        declared = list(self._plugins(_PRODUCER))
        producer_of = {_name_of(scorer): self._split(scorer, declared) for scorer in list(self._plugins(_SCORER))}
        for plugin in self._plugins("no-hit-lru-scorer", "pd-profile-handler"):
            parameters = plugin.at("parameters").entries
            parameters.pop("prefixPluginType", None)
            old = parameters.pop("prefixPluginName", None)
            if old and old.text and (name := producer_of.get(old.text, "" if old.text == _SCORER else old.text)):
                parameters.setdefault(_PRODUCER_NAME, Node.of(name, old.line, old.path))

    def pd_thresholds(self) -> None:
        """The handler once decided for itself, on uncached characters, and always split at the default of 0."""
        for handler in list(self._plugins("pd-profile-handler")):
            parameters = handler.at("parameters")
            producer, threshold = parameters.entries.pop(_PRODUCER_NAME, None), parameters.at("threshold")
            if not parameters.entries.keys() & {"threshold", "hashBlockSize"}:
                continue
            parameters.entries.pop("hashBlockSize", None)
            if parameters.at("deciderPluginName").value:
                self._drop(parameters, "threshold", "the decider decides")
                continue
            parameters.entries.pop("threshold", None)
            name = f"{_name_of(handler)}-decider"
            if threshold.value:
                _characters_to_tokens(threshold)
                settings = {"nonCachedTokens": threshold} | ({_PRODUCER_NAME: producer} if producer else {})
                self._append("prefix-based-pd-decider", name, settings, handler)
            else:
                self._append("always-disagg-pd-decider", name, {}, handler)
            parameters.entries["deciderPluginName"] = Node.of(name, parameters.line, parameters.path)

    def _split(self, scorer: Node, declared: list[Node]) -> str:
        """Moves a scorer's index settings to a producer. Returns its name, or nothing for the default one."""
        parameters = scorer.at("parameters")
        wanted = parameters.at(_PRODUCER_NAME).text
        moved = {name: parameters.entries.pop(name) for name in _PRODUCER_PARAMETERS if name in parameters.entries}
        if not moved:
            return wanted
        if producer := next((p for p in declared if _name_of(p) == (wanted or _PRODUCER)), None):
            for name, node in moved.items():
                self._put(node, producer, "parameters", name)
            return _name_of(producer)
        if "maxPrefixBlocksToMatch" in moved:  # The newer limit has a default, and would win.
            moved.setdefault("maxPrefixTokensToMatch", Node.of(0, parameters.line, parameters.path))
        made = [p for p in self._plugins(_PRODUCER) if p not in declared]
        producer = next((p for p in made if p.at("parameters").plain() == Node(moved, 0).plain()), None)
        if producer is None:
            producer = self._append(_PRODUCER, f"{_name_of(scorer)}-producer" if made else _PRODUCER, moved, scorer)
        parameters.entries.setdefault(_PRODUCER_NAME, Node.of(_name_of(producer), parameters.line, parameters.path))
        return _name_of(producer)

    def _append(self, type_name: str, name: str, parameters: dict[str, Node], origin: Node) -> Node:
        plugin = Node.of({"type": type_name, "name": name}, origin.line, origin.path)
        plugin.entries["parameters"] = Node(parameters, origin.line, origin.path)
        self.root.at("plugins").items.append(plugin)
        return plugin

    def _plugins(self, *types: str) -> Iterator[Node]:
        return (plugin for plugin in self.root.at("plugins").items if plugin.at("type").text in types)

    def _move(self, parent: Node, old: str, *new: str) -> None:
        if (node := parent.entries.pop(old, None)) and node.value is not None:
            self._put(node, parent, *new)

    def _put(self, node: Node, parent: Node, *new: str) -> None:
        """Where both spellings are given, the new one wins."""
        for key in new[:-1]:
            if parent.at(key).value is None:
                parent.entries[key] = Node({}, node.line, node.path)
            parent = parent.at(key)
        winner = parent.at(new[-1])
        if winner.value is None:
            parent.entries[new[-1]] = node
        elif winner.plain() != node.plain():
            self.notices.append((node, f"ignored, because line {winner.line} sets the same thing"))

    def _drop(self, parent: Node, name: str, why: str) -> None:
        if node := parent.entries.pop(name, None):
            self.notices.append((node, f"has no effect: {why}"))


def _characters_to_tokens(count: Node) -> None:
    if count.text.isdecimal() and len(count.text) < 10:
        count.value = -(-int(count.text) // BYTES_PER_TOKEN)


def _name_of(plugin: Node) -> str:
    return plugin.at("name").text if plugin.at("name").value else plugin.at("type").text
