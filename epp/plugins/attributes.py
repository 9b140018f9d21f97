"""Routes by one number about each endpoint: a custom metric, or what a data source such as DCGM reports."""

import operator
from collections.abc import Sequence
from typing import Literal, Self

from pydantic import Field, model_validator

import epp
from epp.experimental import get_attribute
from epp.plugins.scorers.load import lowest_is_best

_OPERATORS = {
    "LessThan": operator.lt,
    "LessThanOrEqual": operator.le,
    "GreaterThan": operator.gt,
    "GreaterThanOrEqual": operator.ge,
    "Equal": operator.eq,
    "NotEqual": operator.ne,
}


def lowest_known_is_best(values: Sequence[float | None]) -> list[float]:
    """Scores from 1 for the lowest value to 0 for the highest. A missing value scores 0."""
    known = [value for value in values if value is not None]
    scores = iter(lowest_is_best(known) if known else ())
    return [0.0 if value is None else next(scores) for value in values]


class FixedRange(epp.Params):
    min: float = 0.0
    max: float = 0.0

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.min >= self.max:
            raise ValueError("min must be less than max")
        return self

    def position(self, value: float) -> float:
        return min(1.0, max(0.0, (value - self.min) / (self.max - self.min)))


class Normalization(epp.Params):
    fixed_range: FixedRange | None = None
    """Values outside it count as its nearer end."""
    adaptive_range: epp.Params | None = None
    """The default: the range of the candidates' values. If all are equal, all score 1."""

    @model_validator(mode="after")
    def _has_one_range(self) -> Self:
        if self.fixed_range and self.adaptive_range:
            raise ValueError("give fixedRange or adaptiveRange, not both")
        return self


class Scoring(epp.Params):
    type: Literal["linear_higher_is_better", "linear_lower_is_better"]
    normalization: Normalization = Field(default_factory=Normalization)


class AttributeScorer(epp.Scorer):
    """Scores by where an attribute's value lies in a range. An endpoint without the attribute scores 0."""

    type_name = "endpoint-attribute-scorer"

    class Params(epp.Params):
        attribute_key: str = Field(min_length=1)
        """A custom metric's `attributeKey`, or `GPUUtilization` from `dcgm-extractor`."""
        producer: str | None = None
        """The plugin that provides it. The key alone identifies an attribute here, so this may be left out."""
        algorithm: Scoring

    params: Params

    def score(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> list[float]:
        algorithm, now = self.params.algorithm, self.context.now()
        values = [get_attribute(endpoint, self.params.attribute_key, now) for endpoint in endpoints]
        lower_is_better, fixed = algorithm.type == "linear_lower_is_better", algorithm.normalization.fixed_range
        if fixed is None:
            return lowest_known_is_best([value if value is None or lower_is_better else -value for value in values])
        positions = [None if value is None else fixed.position(value) for value in values]
        return [0.0 if each is None else 1 - each if lower_is_better else each for each in positions]


class Threshold(epp.Params):
    operator: Literal["LessThan", "LessThanOrEqual", "GreaterThan", "GreaterThanOrEqual", "Equal", "NotEqual"]
    value: float = 0.0


class Filtering(epp.Params):
    type: Literal["threshold"]
    threshold: Threshold


class AttributeFilter(epp.Filter):
    """Keeps the endpoints whose attribute passes a comparison with a threshold."""

    type_name = "endpoint-attribute-filter"
    drops_busy_endpoints = True

    class Params(epp.Params):
        attribute: str = Field(min_length=1)
        """A custom metric's `attributeKey`, or `GPUUtilization` from `dcgm-extractor`."""
        producer: str | None = None
        """The plugin that provides it. The key alone identifies an attribute here, so this may be left out."""
        on_missing: Literal["Pass", "Fail", ""] = "Pass"
        """Whether an endpoint without the attribute is kept."""
        fallback_on_empty: bool = False
        """Keep all when none passes."""
        algorithm: Filtering

    params: Params

    def filter(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> Sequence[epp.Endpoint]:
        params, threshold, now = self.params, self.params.algorithm.threshold, self.context.now()

        def passes(endpoint: epp.Endpoint) -> bool:
            value = get_attribute(endpoint, params.attribute, now)
            if value is None:
                return params.on_missing != "Fail"
            return bool(_OPERATORS[threshold.operator](value, threshold.value))

        kept = list(filter(passes, endpoints))
        return endpoints if not kept and params.fallback_on_empty else kept
