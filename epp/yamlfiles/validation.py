"""Holds a YAML tree against a pydantic model, and words what is wrong for the file's author."""

import difflib
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from epp.yamlfiles.tree import Location, Node

M = TypeVar("M", bound=BaseModel)

_CONTAINERS = {
    "dict_type": "a mapping",
    "model_type": "a mapping",
    "list_type": "a list",
    "tuple_type": "a list",
    "set_type": "a list",
    "frozen_set_type": "a list",
}
_MOST_NAMES_SHOWN = 12


class Invalid(Exception):
    """What is wrong with a node. `all` has this fault and then any others that were found with it."""

    def __init__(self, node: Node, cause: str) -> None:
        super().__init__(cause)
        self.node = node
        self.cause = cause
        self.all = [self]


def suggestion(word: str, valid: Iterable[str], otherwise: str = "") -> str:
    """The end of a message about an unknown name: the nearest valid one, or all of them if they are few."""
    names = {name.lower(): name for name in valid}
    if nearest := difflib.get_close_matches(word.lower()[:100], names, n=1):
        return f"did you mean {names[nearest[0]]!r}?"
    if otherwise or len(names) > _MOST_NAMES_SHOWN:
        return otherwise or "nothing has a name like it"
    return f"expected one of {', '.join(names.values())}" if names else "none is expected here"


def validate(model: type[M], node: Node, unknown: list[Invalid] | None = None) -> M:
    """Raises `Invalid`. Given a list, fields that the model lacks are put there and passed over."""
    node = node.copy()
    while True:
        try:
            return model.model_validate({} if node.value is None else node.plain())
        except ValidationError as failure:
            errors = failure.errors(include_url=False)
        if not sum(_mend(model, node, error, unknown) for error in errors):
            raise _explain_all(model, node, errors)


def _explain_all(model: type[BaseModel], root: Node, errors: list[ErrorDetails]) -> Invalid:
    # A misspelt field explains a missing one, and each arm of a union complains of the same value.
    misspelt_in = {error["loc"][:-1] for error in errors if error["type"] == "extra_forbidden"}
    faults: dict[object, Invalid] = {}
    for error in sorted(errors, key=lambda error: (error["type"] == "missing", root.closest(error["loc"]).line)):
        if error["type"] != "missing":
            faults.setdefault(root.closest(error["loc"]), _explain(model, root, error))
        elif error["loc"][:-1] not in misspelt_in:
            faults[error["loc"]] = _explain(model, root, error)
    first, *others = faults.values()
    first.all += others
    return first


def _mend(model: type[BaseModel], root: Node, error: ErrorDetails, unknown: list[Invalid] | None) -> bool:
    """Forgives what Go's decoder does: an empty field is an absent one, and a field's name may be in any case."""
    if not error["loc"]:
        return False
    parent, key = root.closest(error["loc"][:-1]), error["loc"][-1]
    node = parent.child(key)
    if node is None:
        return False
    fields = {name.lower(): name for name in _field_names(model, error["loc"][:-1])}
    proper = fields.get(str(key).lower())
    if error["type"] == "string_type" and isinstance(node.value, bool):
        node.value = node.text
    elif proper and node.value is None:
        del parent.value[key]
    elif error["type"] == "extra_forbidden" and proper and not parent.child(proper):
        parent.value[proper] = parent.value.pop(key)
    elif error["type"] == "extra_forbidden" and unknown is not None:
        unknown.append(_explain(model, root, error))
        del parent.value[key]
    else:
        return False
    return True


def _explain(model: type[BaseModel], root: Node, error: ErrorDetails) -> Invalid:
    location, kind = error["loc"], error["type"]
    node = root.closest(location)
    if kind == "missing":
        return Invalid(root.closest(location[:-1]), f"{location[-1]!r} is required")
    if kind == "extra_forbidden":
        name, fields = str(location[-1]), _field_names(model, location[:-1])
        for field in root.closest(location[:-1]).entries.keys() & fields:
            if field != name and field.lower() == name.lower().replace("_", ""):
                return Invalid(node, f"{field!r} is given twice")
        return Invalid(node, f"unknown field {name!r}; {suggestion(name, fields)}")
    if kind in ("value_error", "assertion_error"):
        return Invalid(node, str(error["ctx"]["error"]))
    if node.value is None:
        return Invalid(node, "needs a value")
    wanted = f"should be {_CONTAINERS[kind]}" if kind in _CONTAINERS else error["msg"].removeprefix("Input ")
    shapes: dict[type, str] = {dict: "a mapping", list: "a list"}
    found = shapes.get(type(node.value)) or repr(node.text[:60])
    return Invalid(node, wanted if kind in ("too_short", "too_long") else f"{wanted}, not {found}")


def _field_names(model: type[BaseModel], location: Location) -> list[str]:
    for key in location:
        for name, field in model.model_fields.items():
            if key in (name, field.alias):
                if (nested := next(models_in(field.annotation), None)) is None:
                    return []
                model = nested
                break
    return [field.alias or name for name, field in model.model_fields.items()]


def models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    """The models inside a type such as `list[Band] | None`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from models_in(argument)
