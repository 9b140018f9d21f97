"""Describes plugin types from their code, for `epp plugins` and the reference page."""

import inspect
import json
import types
import typing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from epp.api.plugin import Plugin
from epp.config import registry, signatures
from epp.config.upgrade import TYPE_ALIASES
from epp.yamlfiles.validation import models_in

_SCALARS = {str: "text", int: "integer", float: "number", bool: "boolean"}
_UNITS = ("duration", "quantity")


@dataclass(frozen=True)
class Parameter:
    name: str
    """As in YAML. A nested one is written `profiles.decode` or `conditions[].metric`."""
    type: str
    required: bool
    default: Any
    """As in YAML; None where there is none, or it is empty."""
    description: str


@dataclass(frozen=True)
class PluginType:
    type: str
    aliases: list[str]
    roles: list[str]
    implicit: bool
    description: str
    parameters: list[Parameter]


def describe(type_name: str, kind: type[Plugin]) -> PluginType:
    signatures.check(kind)
    return PluginType(
        type=type_name,
        aliases=[old for old, new in TYPE_ALIASES.items() if new == type_name],
        roles=_roles(kind),
        implicit=kind in registry.implicit(),
        description=inspect.cleandoc(vars(kind).get("__doc__") or ""),
        parameters=list(parameters_of(kind.Params)),
    )


def parameters_of(model: type[BaseModel], prefix: str = "", within: tuple[type, ...] = ()) -> Iterator[Parameter]:
    model.model_rebuild()
    for name, field in model.model_fields.items():
        name = prefix + (field.alias or name)
        type_ = next((unit for unit in _UNITS if unit in field.metadata), None) or _type(field.annotation)
        description = " ".join((field.description or "").split())
        yield Parameter(name, type_, field.is_required(), _default(field, type_), description)
        for nested in models_in(field.annotation):
            if nested not in (model, *within):
                yield from parameters_of(nested, name + ("[]." if type_.startswith("list") else "."), (model, *within))


def _roles(kind: type[Plugin]) -> list[str]:
    """The picker's roles, and those that built-ins define for each other, such as Decider."""
    abstract = (base for base in kind.__mro__ if inspect.isabstract(base) and Plugin in base.__bases__)
    found = [*signatures.roles_of(kind), *abstract]
    return list(dict.fromkeys(role.__name__ for role in found)) or [
        "DataLayer" if registry.is_source(kind) else "Helper"
    ]


def _type(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), [a for a in get_args(annotation) if a not in (type(None), ...)]
    if origin is Annotated:
        return next((unit for unit in _UNITS if unit in arguments), None) or _type(arguments[0])
    if origin is Literal:
        return " or ".join(map(str, arguments))
    if origin in (typing.Union, types.UnionType):
        return " or ".join(map(_type, arguments))
    kind = origin or annotation
    if isinstance(kind, type) and issubclass(kind, Mapping | BaseModel):
        return "mapping"
    if arguments:
        return f"list of {_type(arguments[0])}"
    return _SCALARS.get(kind) or str(getattr(kind, "__name__", kind)).lower()


def _default(field: FieldInfo, type_: str) -> Any:
    value = None if field.is_required() else field.get_default(call_default_factory=True, validated_data={})
    if value in (None, "", (), [], {}) or isinstance(value, BaseModel):
        return None
    if type_ == "duration":
        return f"{value * 1000:g}ms" if 0 < value < 1 else f"{value:g}s"
    return json.loads(json.dumps(value, default=_jsonable))


def _jsonable(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump(by_alias=True, exclude_defaults=True)
    return sorted(value) if isinstance(value, set | frozenset) else str(value)


def shown_default(parameter: Parameter) -> str:
    if parameter.default is None:
        return ""
    return parameter.default if isinstance(parameter.default, str) else json.dumps(parameter.default)
