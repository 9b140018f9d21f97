"""Builds a Director from a config, filling in what the config leaves out. No I/O."""

from collections.abc import Collection, Sequence

from epp.api.context import Context
from epp.api.experimental_roles import FairnessPolicy, OrderingPolicy, Parser, SaturationDetector, UsageLimitPolicy
from epp.api.plugin import Plugin
from epp.api.roles import Filter, Picker, ProfileHandler, Scorer
from epp.config import registry, signatures
from epp.config.data_layer import wire_data_layer
from epp.config.flow import build_admission
from epp.config.plugins import Plugins
from epp.config.schema import PickerConfig
from epp.requestcontrol.director import Director
from epp.requestcontrol.resolution import Resolver
from epp.requestcontrol.roster import Roster
from epp.scheduling.hooks import Hooks
from epp.scheduling.profile import Profile
from epp.scheduling.scheduler import Scheduler
from epp.state.objectives import Objectives
from epp.state.pool import Pool
from epp.yamlfiles.tree import Location

_CALLED_BY_REFERENCE = {Filter, Scorer, Picker, FairnessPolicy, OrderingPolicy, UsageLimitPolicy}


def build_director(
    config: PickerConfig, pool: Pool, context: Context | None = None, objectives: Objectives | None = None
) -> Director:
    context = context or Context(pool)
    hooks = Hooks(context.metrics)
    plugins = Plugins(config, context)
    profiles = _profiles(config, plugins)
    handler = _handler(config, plugins)
    admission, queue = build_admission(config, plugins, pool, context, hooks)
    wire_data_layer(config, plugins)
    named_parsers = [plugins.named(ref.plugin_ref, Parser) for ref in config.request_handler.parsers]
    parses_nothing = {parser.type_name for parser in named_parsers} == {"passthrough-parser"}
    _add_implicit(plugins, but=(Parser,) if parses_nothing else ())
    _report_idle(config, plugins, profiles.values())
    plugins.complete = True
    # The first of equal claims wins, so the config's own parsers come first.
    parsers = named_parsers if parses_nothing else list(dict.fromkeys([*named_parsers, *plugins.having(Parser)]))
    roster = Roster(plugins.all(), parsers)
    return Director(
        pool=pool,
        context=context,
        plugins=roster,
        hooks=hooks,
        resolver=Resolver(objectives or Objectives(), context),
        admission=admission,
        queue=queue,
        scheduler=Scheduler(handler, profiles, roster.steerers, hooks),
    )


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
        roles = set(signatures.roles_of(type(plugin)))
        if not roles and plugin not in plugins.required and plugin.type_name not in registry.built_ins():
            cause = f"plugin {plugin.name!r} has no role, and none requires it; inherit one, such as epp.Scorer"
            raise plugins.fault(plugin, cause)
        needs_reference = roles <= _CALLED_BY_REFERENCE or SaturationDetector in roles
        if needs_reference and plugin not in used and not registry.is_source(type(plugin)):
            config.notice(plugins.node_of(plugin), f"{plugin.name!r} has no effect: nothing refers to it")
