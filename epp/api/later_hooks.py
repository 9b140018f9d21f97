"""Optional hooks that a role gained after its release. An older plugin may have a member of its own by such a name."""

import inspect
from collections.abc import Callable
from functools import cache
from types import MethodType
from typing import Any, Concatenate, ParamSpec, TypeVar

from epp.api.experimental_roles import Parser, PoolObserver, SaturationDetector, UsageLimitPolicy
from epp.api.plugin import Plugin
from epp.api.roles import ProfileHandler

P = ParamSpec("P")
T = TypeVar("T")

LATER_HOOKS: tuple[Callable[..., Any], ...] = (
    Parser.set_field,
    Parser.ask_for_usage,
    Parser.is_handshake,
    PoolObserver.on_scraped,
    PoolObserver.on_cache_emptied,
    ProfileHandler.stage_of,
    SaturationDetector.stage_saturation,
    SaturationDetector.at_capacity,
    UsageLimitPolicy.ceiling_among,
)


@cache
def has_namesake(kind: type[Plugin], hook: Callable[..., Any]) -> bool:
    """Whether the class uses the hook's name for something else. An override has the hook's parameter names too."""
    member = inspect.getattr_static(kind, hook.__name__)
    if not inspect.isfunction(member) or inspect.iscoroutinefunction(member):
        return True
    return [name.lstrip("_") for name in inspect.signature(member).parameters] != [*inspect.signature(hook).parameters]


def later_hook(plugin: Plugin, hook: Callable[Concatenate[Any, P], T]) -> Callable[P, T]:
    """The plugin's override of a role's method, or else the role's default, ready to call."""
    kind = type(plugin)
    return MethodType(hook if has_namesake(kind, hook) else getattr(kind, hook.__name__), plugin)
