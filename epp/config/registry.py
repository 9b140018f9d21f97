"""Finds the class behind a plugin type."""

import importlib
import importlib.util
import pkgutil
import sys
import traceback
from functools import cache
from importlib.machinery import PathFinder
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

from epp.api.plugin import Plugin
from epp.config.unsupported import NEAREST_TYPE
from epp.yamlfiles.validation import suggestion

ENTRY_POINT_GROUP = "epp.plugins"

# Data sources are configured as plugins, but do their work in the data layer.
_SOURCES_PACKAGE = "epp.datalayer.sources"
_PACKAGES = ("epp.plugins", _SOURCES_PACKAGE)


class Unusable(Exception):
    """Why a type cannot be used. Whoever catches it knows the line."""


@cache
def built_ins() -> dict[str, type[Plugin]]:
    """Every class in those packages that has a `type_name` of its own. Adding one needs no other edit."""
    found = {}
    for package in map(importlib.import_module, _PACKAGES):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            for value in vars(importlib.import_module(module.name)).values():
                if isinstance(value, type) and issubclass(value, Plugin) and vars(value).get("type_name"):
                    found[value.type_name] = value
    return dict(sorted(found.items()))


def is_built_in(kind: type[Plugin]) -> bool:
    """False for a user's subclass, although it inherits a `type_name`."""
    return built_ins().get(kind.type_name) is kind


def is_source(kind: type[Plugin]) -> bool:
    return any(base.__module__.startswith(_SOURCES_PACKAGE) for base in kind.__mro__)


def implicit() -> list[type[Plugin]]:
    return [kind for kind in built_ins().values() if vars(kind).get("implicit")]


def installed() -> list[EntryPoint]:
    """The types that other packages offer. None is imported until it is used, and none replaces a built-in."""
    return sorted((e for e in entry_points(group=ENTRY_POINT_GROUP) if e.name not in built_ins()), key=lambda e: e.name)


def resolve(type_name: str, folder: Path | None = None) -> type[Plugin]:
    """A module that is not installed is looked for in `folder`, and then in the working directory."""
    if type_name in built_ins():
        return built_ins()[type_name]
    if ":" in type_name:
        return _import(type_name, [*([folder] if folder else []), Path.cwd()])
    offers = installed()
    targets = sorted({f"{offer.module}:{offer.attr}" for offer in offers if offer.name == type_name})
    if len(targets) > 1:
        raise Unusable(f"several packages offer {type_name!r}; write {' or '.join(targets)}")
    if targets:
        return _import(targets[0], [])
    if type_name in NEAREST_TYPE:
        raise Unusable(f"{type_name!r} is not supported; the nearest is {NEAREST_TYPE[type_name]!r}")
    otherwise = "`epp plugins` lists them, and a class of your own is written module:Class"
    if "." in type_name:
        nearest = f"did you mean {':'.join(type_name.rsplit('.', 1))!r}?"
    else:
        nearest = suggestion(type_name, [*built_ins(), *(offer.name for offer in offers)], otherwise)
    raise Unusable(f"unknown plugin type {type_name!r}; {nearest}")


def describe_crash(error: BaseException) -> str:
    """One line, with the last place in the author's own file."""
    text = " ".join(f"{type(error).__name__}: {error}".split())
    machinery = ("<", f"{Path(__file__).parents[1]}/", importlib.__file__)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(machinery)]
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    return f"{text} ({own[-1].filename}:{own[-1].lineno})" if own else text


def _import(target: str, folders: list[Path]) -> type[Plugin]:
    module_name, _, class_name = target.partition(":")
    if module_name.endswith(".py") or not all(map(str.isidentifier, f"{module_name}.{class_name}".split("."))):
        raise Unusable(f"{target!r} is not module:Class; for the class Zone in zones.py, write zones:Zone")
    _find(module_name.partition(".")[0], folders)
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        raise Unusable(f"importing {module_name} raised {describe_crash(error)}") from error
    found: object = module
    for part in class_name.split("."):
        found = getattr(found, part, None)
    if found is None:
        nearest = suggestion(class_name, [name for name, value in vars(module).items() if _is_plugin(value)], "")
        raise Unusable(f"{getattr(module, '__file__', None) or module_name} has no {class_name!r}; {nearest}")
    if not (isinstance(found, type) and issubclass(found, Plugin)):
        raise Unusable(f"{target} is not a plugin; it must be a class that inherits a role, such as epp.Scorer")
    return found


def _is_plugin(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Plugin)


def _find(package: str, folders: list[Path]) -> None:
    """A folder joins the end of the path, so that a file in it cannot shadow a library."""
    importlib.invalidate_caches()
    if package in sys.modules or importlib.util.find_spec(package):
        return
    for folder in folders:
        if PathFinder.find_spec(package, [str(folder)]):
            sys.path.append(str(folder))
            return
    places = " or ".join(dict.fromkeys(map(str, folders)))
    raise Unusable(f"no module {package!r} is installed" + (f", or in {places}" if places else ""))
