"""Constructs a config's plugins, each after those that it asks for."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from epp.api.context import Context
from epp.api.errors import SetupError
from epp.api.plugin import Params, Plugin
from epp.api.slot import noting_slots
from epp.config import registry, signatures
from epp.config.schema import EXTENSION_API_VERSION, PickerConfig
from epp.yamlfiles.tree import Node
from epp.yamlfiles.validation import Invalid, suggestion, validate

P = TypeVar("P", bound=Plugin)


@dataclass(frozen=True, slots=True)
class _Entry:
    kind: type[Plugin]
    node: Node
    """Its item in `plugins`, or else whatever asked for it."""
    parameters: Node


class _Reported(SetupError):
    """Something asked for a plugin whose own fault is already on the list."""


class Plugins:
    """A config's plugins, by name. Making it raises SetupError, with a line for each fault in them."""

    def __init__(self, config: PickerConfig, context: Context) -> None:
        self.profile_names: Sequence[str] = [profile.name for profile in config.scheduling_profiles] or ["default"]
        self.required: set[Plugin] = set()
        """Those that another plugin asked for."""
        self.referenced: set[Plugin] = set()
        """Those that anything asked for."""
        self.complete = False
        """Set once the pipeline has its plugin set, which a later plugin would miss."""
        self._config = config
        self._document = config.document
        self._context = context
        self._entries: dict[str, _Entry] = {}
        self._built: dict[str, Plugin] = {}
        self._building: list[str] = []
        self._faults: list[SetupError] = []
        self._broken: set[str] = set()
        context._plugins = self
        for spec, node in zip(config.plugins, self._document.root.at("plugins").items, strict=True):
            with self._noting_faults(spec.name or spec.type):
                self._declare(spec.name or spec.type, spec.type, node)
        names = list(self._entries)
        for name in names:
            with self._noting_faults(name):
                self._build(name)
        for name in self._references():
            if name not in self._entries and name not in self._broken:
                with self._noting_faults(name):
                    self._built_in(name)
        if self._faults:
            raise SetupError("\n".join(dict.fromkeys(map(str, self._faults)))) from self._faults[0].__cause__
        self.declared: Sequence[Plugin] = [self._built[name] for name in names]
        """Those that the config lists, in its order."""

    def all(self) -> list[Plugin]:
        """In the config's order, except that each comes after those that it asked for."""
        return list(self._built.values())

    def having(self, role: type[Any]) -> list[Any]:
        return [plugin for plugin in self.all() if isinstance(plugin, role)]

    def named(self, name: str, role: type[Any]) -> Any:
        """The plugin that a reference names. A built-in's type stands for one with default parameters."""
        if name in self._broken:
            raise _Reported
        if name not in self._entries:
            self._add(name, self._built_in(name), {})
        if not issubclass(self._entries[name].kind, role):
            fitting = [other for other, entry in self._entries.items() if issubclass(entry.kind, role)]
            fitting += [other for other, kind in registry.built_ins().items() if issubclass(kind, role)]
            cause = f"{name!r} is not of the kind {signatures.public_name(role)}; {suggestion(name, fitting)}"
            raise self._fault(self._asker(name), cause)
        plugin = self._build(name)
        self.referenced.add(plugin)
        return plugin

    def require(self, kind: type[P], name: str | None, defaults: dict[str, Any]) -> P:
        fitting = (other for other, entry in self._entries.items() if issubclass(entry.kind, kind))
        others = [other for other in fitting if other not in self._building[-1:]]
        # An abstract role names the built-in that stands in for it.
        usual = vars(kind).get("default_type") if kind in signatures.ROLES else None
        declared = any((spec.name or spec.type) == usual for spec in self._config.plugins)
        name = name or (usual if declared and usual in others else next(iter(others), usual))
        plugin: P = self.named(name, kind) if name else self.add(kind, defaults)
        self.required.add(plugin)
        return plugin

    def add(self, kind: type[P], parameters: dict[str, Any]) -> P:
        """One more plugin of this class, named after it."""
        name = kind.type_name if registry.is_built_in(kind) else kind.__name__
        if any(self._entries[other].kind is kind for other in self._building):
            raise self._cycle(name)
        while name in self._entries:
            name = f"default-{name}"
        self._add(name, kind, parameters)
        plugin: P = self.named(name, kind)
        return plugin

    def node_of(self, plugin: Plugin) -> Node:
        return self._entries[plugin.name].node

    def fault(self, plugin: Plugin, cause: str) -> SetupError:
        return self._fault(self.node_of(plugin), cause)

    @contextlib.contextmanager
    def _noting_faults(self, name: str) -> Iterator[None]:
        try:
            yield
        except SetupError as fault:
            self._broken.add(name)
            if not isinstance(fault, _Reported):
                self._faults.append(fault)

    def _references(self) -> Iterator[str]:
        """The names that the sections in effect refer to."""
        sections = ["schedulingProfiles", "requestHandler", "dataLayer"]
        for section in [*sections, "flowControl"] if self._config.gate("flowControl") else sections:
            for node in self._document.root.at(section).walk():
                if node.value and node.text and str(node.path[-1]).endswith("Ref"):
                    yield node.text

    def _declare(self, name: str, type_name: str, node: Node) -> None:
        if name in self._entries:
            first = self._entries[name].node.line
            raise self._fault(node, f"the plugin on line {first} is also called {name!r}; give each its own `name`")
        try:
            kind = registry.resolve(type_name, self._config.folder)
        except registry.Unusable as error:
            raise self._fault(node.at("type"), str(error)) from error.__cause__
        self._entries[name] = _Entry(kind, node, node.at("parameters"))

    def _add(self, name: str, kind: type[Plugin], parameters: dict[str, Any]) -> None:
        if self.complete:
            raise RuntimeError(f"{name} can only be added from a plugin's setup")
        asker = self._asker(name)
        self._entries[name] = _Entry(kind, asker, Node.of(parameters, asker.line, asker.path))

    def _built_in(self, name: str) -> type[Plugin]:
        kind, asker = registry.built_ins().get(name), self._asker(name)
        if kind is None:
            raise self._fault(asker, f"no plugin is called {name!r}; {suggestion(name, self._entries)}")
        # A second one with default parameters is surely not what such a reference means.
        renamed = [other for other, entry in self._entries.items() if entry.kind is kind]
        if renamed and asker.text == name:
            raise self._fault(asker, f"no plugin is called {name!r}; did you mean {renamed[0]!r}?")
        return kind

    def _asker(self, name: str) -> Node:
        """The place that refers to `name`: in the plugin that is being built, or else anywhere in the config."""
        if self._building:
            entry = self._entries[self._building[-1]]
            return next((node for node in entry.parameters.walk() if node.text == name), entry.node)
        found = (node for node in self._document.root.walk() if node.text == name and node.path)
        return next((node for node in found if str(node.path[-1]).endswith("Ref")), Node(None, 0))

    def _build(self, name: str) -> Plugin:
        if name in self._built:
            return self._built[name]
        if name in self._building:
            raise self._cycle(name)
        entry = self._entries[name]
        self._building.append(name)
        try:
            signatures.check(entry.kind)
            with noting_slots(self._context._holdings.slots):
                self._built[name] = entry.kind(name, self._parameters(entry), self._context)
        except SetupError:
            raise
        except Invalid as invalid:
            raise SetupError(
                "\n".join(self._document.describe(each.node, each.cause) for each in invalid.all)
            ) from None
        except (registry.Unusable, ValueError) as error:
            raise self._fault(entry.node, f"plugin {name!r}: {' '.join(str(error).split())}") from error
        except Exception as error:
            raise self._fault(entry.node, f"plugin {name!r} raised {registry.describe_crash(error)}") from error
        finally:
            self._building.pop()
        return self._built[name]

    def _parameters(self, entry: _Entry) -> Params:
        """As in the Go picker: the older apiVersion, and a built-in that takes nothing, pass over unknown names."""
        model = entry.kind.Params
        if not (entry.parameters.line and registry.is_built_in(entry.kind)):
            return validate(model, entry.parameters)
        if self._config.api_version != EXTENSION_API_VERSION and model.model_fields:
            return validate(model, entry.parameters)
        unknown: list[Invalid] = []
        params = validate(model, entry.parameters, unknown)
        for invalid in unknown:
            self._config.notice(invalid.node, f"ignored: {invalid.cause}")
        return params

    def _cycle(self, name: str) -> SetupError:
        start = self._building.index(name) if name in self._building else 0
        return self._fault(
            self._asker(name), f"plugins require each other: {' -> '.join([*self._building[start:], name])}"
        )

    def _fault(self, node: Node, cause: str) -> SetupError:
        return SetupError(self._document.describe(node, cause))
