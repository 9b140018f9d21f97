"""Kubernetes label selectors."""

import re
from collections.abc import Mapping
from typing import Literal, Self

from pydantic import Field, model_validator

from epp.api.plugin import Params

_Operator = Literal["In", "NotIn", "Exists", "DoesNotExist"]
_OPERATORS: dict[str, _Operator] = {
    **dict.fromkeys(("=", "==", "in"), "In"),
    **dict.fromkeys(("!=", "notin"), "NotIn"),
    "": "Exists",
    "!": "DoesNotExist",
}
_REQUIREMENT = re.compile(
    r"!\s*(?P<absent>[\w./-]+)|(?P<key>[\w./-]+)"
    r"(?:\s*(?P<sign>==?|!=)\s*(?P<value>[\w.-]*)|\s+(?P<word>in|notin)\s*\((?P<values>[\w.,\s-]*)\))?"
)


class Requirement(Params):
    key: str
    operator: _Operator
    values: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _values_fit_the_operator(self) -> Self:
        if bool(self.values) != self.operator.endswith("In"):
            raise ValueError(f"{self.operator} {'takes no' if self.values else 'needs'} values")
        return self

    def matches(self, labels: Mapping[str, str]) -> bool:
        found = labels.get(self.key) in self.values if self.values else self.key in labels
        return found == (self.operator in ("In", "Exists"))


class LabelSelector(Params):
    match_labels: dict[str, str] = Field(default_factory=dict)
    """Labels that a pod must have."""
    match_expressions: tuple[Requirement, ...] = ()
    """Kubernetes `key`, `operator`, `values` requirements, all of which must hold."""

    def matches(self, labels: Mapping[str, str]) -> bool:
        return self.match_labels.items() <= labels.items() and all(r.matches(labels) for r in self.match_expressions)

    @classmethod
    def parse(cls, text: str) -> "LabelSelector":
        """From kubectl's syntax, such as `app in (a,b),tier!=gold,!canary`. Raises ValueError."""
        return LabelSelector(match_expressions=tuple(map(_requirement, re.split(r",(?![^(]*\))", text))))


def _requirement(text: str) -> Requirement:
    if not (found := _REQUIREMENT.fullmatch(text.strip())):
        raise ValueError(f"{text.strip()!r} is not a label selector, such as app=a, app in (a,b) or !canary")
    sign = found["sign"] or found["word"] or ("!" if found["absent"] else "")
    values = found["value"] if found["sign"] else found["values"]
    return Requirement(
        key=found["absent"] or found["key"],
        operator=_OPERATORS[sign],
        values=() if values is None else tuple(value.strip() for value in values.split(",")),
    )
