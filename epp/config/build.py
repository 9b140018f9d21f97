"""Builds a pipeline from a config, filling in what the config leaves out. No I/O."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from random import Random

from epp.api.context import Context
from epp.api.endpoint import Endpoint, Health
from epp.api.experimental_roles import FairnessPolicy, OrderingPolicy, Parser, SaturationDetector, UsageLimitPolicy
from epp.api.keeping import Holdings
from epp.api.metrics import MetricScope, MetricSet
from epp.api.plugin import Plugin
from epp.api.roles import Filter, Picker, ProfileHandler, Scorer
from epp.config import registry, signatures
from epp.config.data_layer import wire_data_layer
from epp.config.flow import build_admission
from epp.config.plugins import Plugins
from epp.config.schema import PickerConfig
from epp.requestcontrol.director import Director
from epp.requestcontrol.known_routes import KnownRoutesOnly
from epp.requestcontrol.pipeline import Pipeline
from epp.requestcontrol.plugin_set import PluginSet
from epp.requestcontrol.shadow import Shadow
from epp.scheduling.hooks import Hooks, type_of
from epp.scheduling.profile import Profile
from epp.scheduling.scheduler import Scheduler
from epp.state.objectives import Objectives
from epp.state.pool import Pool
from epp.yamlfiles.tree import Location

_CALLED_BY_REFERENCE = {Filter, Scorer, Picker, FairnessPolicy, OrderingPolicy, UsageLimitPolicy}
_GO_PARSERS = {f"{name}-parser" for name in ("openai", "anthropic", "vllmhttp", "vllmgrpc", "sglanghttp", "vertexai")}
"""In the Go picker, a list of these with no passthrough-parser is also the list of the routes that may pass."""


def build_director(
    config: PickerConfig, pool: Pool, context: Context | None = None, objectives: Objectives | None = None
) -> Director:
    context = context or Context(pool)
    return Director(pool, context, objectives or Objectives(), build_pipeline(config, pool, context))


def build_pipeline(config: PickerConfig, pool: Pool, shared: Context, previous: Pipeline | None = None) -> Pipeline:
    """Its plugins get a context of their own, and may take over what those of `previous` have kept."""
    metrics = MetricScope(shared.metrics)
    context = replace(shared, metrics=metrics)
    context._holdings = Holdings(previous.context._holdings if previous else None)
    hooks = Hooks(metrics)
    plugins = Plugins(config, context)
    profiles = _profiles(config, plugins)
    scheduler = _scheduler(config, plugins, profiles, hooks)
    admission, flow = build_admission(config, plugins, pool, context.limits, hooks)
    wire_data_layer(config, plugins)
    if config.request_handler.propagate_priority:
        plugins.named("priority-propagator", Plugin)
    parsers = _parsers_and_implicit_plugins(config, plugins)
    _report_idle(config, plugins, profiles.values())
    plugins.complete = True
    return Pipeline(
        pool=pool,
        context=context,
        metrics=metrics,
        plugins=PluginSet(plugins.all(), parsers),
        hooks=hooks,
        scheduler=scheduler,
        admission=admission,
        flow=flow,
    )


def build_shadow(config: PickerConfig, director: Director, sample: float) -> Shadow:
    """It shares no randomness, metrics or say over health with the real config."""
    real, previous = director.context, director.shadow.pipeline if director.shadow else None
    context = Context(_ReadOnlyPool(director.pool), real.now, Random(0), real.limits, MetricSet())
    return Shadow(build_pipeline(config, director.pool, context, previous), sample, real.metrics)


class _ReadOnlyPool:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    @property
    def endpoints(self) -> Sequence[Endpoint]:
        return self._pool.endpoints

    @property
    def revision(self) -> int:
        return self._pool.revision

    def report_health(self, endpoint: Endpoint, health: Health, reporter: str) -> None:
        """Goes unheard."""

    def report_models(self, endpoint: Endpoint, ready: object, loading: object) -> None:
        """Goes unheard."""


def _parsers_and_implicit_plugins(config: PickerConfig, plugins: Plugins) -> list[Parser]:
    named = [plugins.named(ref.plugin_ref, Parser) for ref in config.request_handler.parsers]
    types = {type_of(parser) for parser in named}
    if types and types <= _GO_PARSERS:
        plugins.add(KnownRoutesOnly, {})
        config.notice(
            config.document.root.at("requestHandler", "parsers"),
            "the default parsers stay on, unlike in the Go picker, so their routes still reach the model servers",
        )
    if {parser.type_name for parser in named} != {"passthrough-parser"}:
        _add_implicit(plugins, but=())
        # The first of equal claims wins, so the config's own parsers come first.
        return list(dict.fromkeys([*named, *plugins.having(Parser)]))
    _add_implicit(plugins, but=(Parser,))
    for plugin in plugins.all():
        if plugin.needs_usage:
            config.notice(plugins.node_of(plugin), f"{plugin.name!r} needs token usage, which no parser here reads")
    return named


def _scheduler(config: PickerConfig, plugins: Plugins, profiles: dict[str, Profile], hooks: Hooks) -> Scheduler:
    handler = _handler(config, plugins)
    try:
        return Scheduler(handler, profiles, hooks)
    except Exception as error:
        raise plugins.fault(handler, f"{handler.name!r} raised {registry.describe_crash(error)}") from error


def _profiles(config: PickerConfig, plugins: Plugins) -> dict[str, Profile]:
    def profile(name: str, members: Sequence[tuple[Plugin, float, Location]]) -> Profile:
        pickers = [(plugin, location) for plugin, _, location in members if isinstance(plugin, Picker)]
        if len(pickers) > 1:
            raise config.fault(pickers[1][1], f"profile {name!r} already has the picker {pickers[0][0].name!r}")
        picker = (
            pickers[0][0] if pickers else (plugins.having(Picker) or [plugins.named("max-score-picker", Picker)])[0]
        )
        return Profile(
            name,
            filters=[plugin for plugin, _, _ in members if isinstance(plugin, Filter)],
            scorers=[(plugin, weight) for plugin, weight, _ in members if isinstance(plugin, Scorer)],
            picker=picker,
        )

    profiles: dict[str, Profile] = {}
    for n, spec in enumerate(config.scheduling_profiles):
        if spec.name in profiles:
            raise config.fault(("schedulingProfiles", n, "name"), f"another profile is also called {spec.name!r}")
        members = [
            (plugins.named(member.plugin_ref, Plugin), member.weight, ("schedulingProfiles", n, "plugins", m))
            for m, member in enumerate(spec.plugins)
        ]
        profiles[spec.name] = profile(spec.name, members)
    everything = [(plugin, 1.0, ("plugins", n)) for n, plugin in enumerate(plugins.declared)]
    return profiles or {"default": profile("default", everything)}


def _handler(config: PickerConfig, plugins: Plugins) -> ProfileHandler:
    """One that another plugin asked for is that plugin's helper."""
    handlers: list[ProfileHandler] = [p for p in plugins.having(ProfileHandler) if p not in plugins.required]
    if len(handlers) > 1:
        raise plugins.fault(handlers[1], f"{handlers[0].name!r} is a profile handler too; a config can have one")
    if not handlers and len(plugins.profile_names) > 1:
        cause = "several profiles need a profile handler in `plugins`, such as disagg-profile-handler"
        raise config.fault(("schedulingProfiles", 1), cause)
    return handlers[0] if handlers else plugins.named("single-profile-handler", ProfileHandler)


def _add_implicit(plugins: Plugins, but: tuple[type, ...]) -> None:
    """Naming an implicit built-in sets its parameters. A subclass of one runs beside it, and not in its place."""
    for kind in registry.implicit():
        present = any(type(plugin) is kind for plugin in plugins.all())
        if not (present or registry.is_source(kind) or issubclass(kind, but)):
            plugins.add(kind, {})


def _report_idle(config: PickerConfig, plugins: Plugins, profiles: Collection[Profile]) -> None:
    """No plugin is accepted in silence if it can do nothing."""
    used = set(plugins.referenced)
    for profile in profiles:
        used.update(profile.filters, (scorer for scorer, _ in profile.scorers), [profile.picker])
    for plugin in plugins.declared:
        for warning in () if registry.is_built_in(type(plugin)) else signatures.warnings(type(plugin)):
            config.notice(plugins.node_of(plugin), warning)
        roles = set(signatures.roles_of(type(plugin)))
        if not roles and plugin not in plugins.required and plugin.type_name not in registry.built_ins():
            cause = f"plugin {plugin.name!r} has no role, and none requires it; inherit one, such as epp.Scorer"
            raise plugins.fault(plugin, cause)
        needs_reference = roles <= _CALLED_BY_REFERENCE or SaturationDetector in roles
        if needs_reference and plugin not in used and not registry.is_source(type(plugin)):
            config.notice(plugins.node_of(plugin), f"{plugin.name!r} has no effect: nothing refers to it")
