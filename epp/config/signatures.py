"""Checks a plugin class against its roles at load, so that a mistake does not wait for a request to show it."""

import difflib
import inspect
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from epp.api import experimental_roles, forecast, prefix_index, roles, sources
from epp.api.later_hooks import LATER_HOOKS, has_namesake
from epp.api.plugin import Params, Plugin
from epp.config.registry import Unusable, describe_crash

ROLES: tuple[type[Plugin], ...] = tuple(
    value
    for module in (roles, experimental_roles, prefix_index, forecast, sources)
    for value in vars(module).values()
    if isinstance(value, type) and Plugin in value.__bases__
)

_FIRST_RELEASE_HOOKS = frozenset(
    {
        *("validate", "schedule", "filter", "score", "pick", "pre_request", "on_headers", "on_chunk", "on_complete"),
        *("claim", "parse", "on_request", "saturation", "prepare", "sort_key", "next_flow", "ceiling", "screen"),
        *("admit", "avoid", "on_booked", "on_start", "on_endpoint_removed", "take_updates", "apply_updates", "run"),
    }
)
"""One of these without its role is refused. A later hook only warns: an older plugin may have taken its name."""


def roles_of(kind: type[Plugin]) -> list[type[Plugin]]:
    return [role for role in ROLES if issubclass(kind, role)]


def public_name(role: type) -> str:
    if role.__module__ in (experimental_roles.__name__, prefix_index.__name__, forecast.__name__, sources.__name__):
        return f"epp.experimental.{role.__name__}"
    return f"epp.{role.__name__}" if role.__module__ == roles.__name__ else role.__name__


@cache
def check(kind: type[Plugin]) -> None:
    """Raises `Unusable`, naming the class and the hook."""
    if kind.__init__ is not Plugin.__init__:
        raise Unusable(f"{kind.__name__} overrides __init__; build its state in setup(self) instead")
    _check_params(kind)
    for name, hook in _hooks(kind):
        if hook not in LATER_HOOKS:
            _check_hook(kind, name, hook)
    for name, remark in _stray_hooks(kind):
        if name in _FIRST_RELEASE_HOOKS:
            raise Unusable(remark)


def warnings(kind: type[Plugin]) -> Iterator[str]:
    """What looks like a hook but is not called, in a class that has passed `check`."""
    yield from (remark for _, remark in _stray_hooks(kind))
    for name, hook in _hooks(kind):
        if hook in LATER_HOOKS and has_namesake(kind, hook):
            yield f"{kind.__name__}.{name} is not called as a hook, which would be {_declaration(name, hook)}"


def _check_params(kind: type[Plugin]) -> None:
    declared: object = kind.Params
    if not (isinstance(declared, type) and issubclass(declared, Params)):
        raise Unusable(f"{kind.__name__}.Params must inherit epp.Params")
    try:
        declared.model_rebuild()
    except Exception as error:
        cause = getattr(error, "message", None) or describe_crash(error)
        raise Unusable(f"{kind.__name__}.Params cannot be used: {cause.splitlines()[0]}") from error


def _check_hook(kind: type[Plugin], name: str, hook: Callable[..., Any]) -> None:
    method, title = getattr(kind, name), f"{kind.__name__}.{name}"
    wanted = _declaration(name, hook)
    if getattr(method, "__isabstractmethod__", False):
        near = difflib.get_close_matches(name, [own for own in vars(kind) if own != name], n=1)
        raise Unusable(f"{kind.__name__} lacks {wanted}" + (f"; is {near[0]!r} meant to be it?" if near else ""))
    if not callable(method):
        raise Unusable(f"{title} is not a method; it must be {wanted}")
    is_async = inspect.iscoroutinefunction(method) or inspect.iscoroutinefunction(inspect.unwrap(method))
    if inspect.isasyncgenfunction(method) or is_async != inspect.iscoroutinefunction(hook):
        why = "; only prepare and run, and watch_endpoint, may wait" if is_async else ""
        raise Unusable(f"{title} must be {wanted}{why}")
    if inspect.isgeneratorfunction(method) and inspect.signature(hook).return_annotation in (None, "None"):
        raise Unusable(f"{title} yields, so its body would never run")
    if not _accepts(kind, name, len(_names(hook)) - 1):
        raise Unusable(f"{title} takes ({', '.join(_names(method))}), but it must be {wanted}")


def _stray_hooks(kind: type[Plugin]) -> Iterator[tuple[str, str]]:
    """Each hook that lacks its role, with a remark. An experimental one must match in its parameters' names too."""
    for role in ROLES:
        if role is prefix_index.PrefixIndex:  # Other plugins call it, and `match` is a common name.
            continue
        for name in () if issubclass(kind, role) else role.__abstractmethods__:
            owner = next((base for base in kind.__mro__ if name in vars(base)), None)
            if owner is None or _is_ours(owner) or not inspect.isfunction(method := getattr(kind, name)):
                continue
            ours, theirs = _names(getattr(role, name)), _names(method)
            if ours == theirs or (role.__module__ == roles.__name__ and len(ours) == len(theirs)):
                cure = f"inherit {public_name(role)}, or rename it"
                yield name, f"{kind.__name__}.{name} would never be called; {cure}"


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("epp.")


def _hooks(kind: type) -> Iterator[tuple[str, Callable[..., Any]]]:
    """Every method of the class's roles, and what a built-in's base leaves to its subclasses."""
    for base in filter(_is_ours, kind.__mro__[1:]):
        is_role = base is Plugin or base in ROLES
        for name, value in vars(base).items():
            if inspect.isfunction(value) and (name[0] != "_" if is_role else hasattr(value, "__isabstractmethod__")):
                yield name, value


def _declaration(name: str, hook: Callable[..., Any]) -> str:
    return f"`{'async ' if inspect.iscoroutinefunction(hook) else ''}def {name}({', '.join(_names(hook))})`"


def _names(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def _accepts(kind: type[Plugin], name: str, arguments: int) -> bool:
    takes_self = not isinstance(inspect.getattr_static(kind, name), staticmethod | classmethod)
    try:
        inspect.signature(getattr(kind, name)).bind(*[None] * (arguments + takes_self))
    except TypeError:
        return False
    return True
