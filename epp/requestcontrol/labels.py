"""The labels that request metrics carry. Clients choose three of the four, so their number is capped."""

from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

from epp.api.client_labels import Value
from epp.api.metrics import OVERFLOW, LabelValues, Legacy, MetricSet
from epp.api.placement import Outcome
from epp.api.request import Request
from epp.api.response import Response
from epp.api.slot import Slot
from epp.state.pool import Pool

MODEL_LABELS = ("model_name", "target_model_name")
REQUEST_LABELS = (*MODEL_LABELS, "fairness_id", "priority")
MAX_LABEL_SETS = 2000

_VERDICTS = {Outcome.SUCCEEDED: True, Outcome.CLIENT_ERROR: False}

T = TypeVar("T")


class ByRequestLabels(Generic[T]):
    """All the series of one set of `REQUEST_LABELS`, found with one lookup: `series[request]`."""

    def __init__(self, metrics: MetricSet, make: Callable[[LabelValues], T]) -> None:
        self._metrics = metrics
        self._make = make
        self.known: dict[LabelValues, T] = {}

    def __getitem__(self, request: Request) -> T:
        values = (request.model, request.versioned_target, request.fairness_id, str(request.priority))
        return self.known.get(values) or self._find_capped(*values)

    def _find_capped(self, model: str, target: str, tenant: str, priority: str) -> T:
        capped = self._metrics.capped
        values = (capped("model", model), capped("model", target), capped("tenant", tenant), priority)
        if values not in self.known and len(self.known) >= MAX_LABEL_SETS:
            values = (OVERFLOW,) * 4
        if values not in self.known:
            self.known[values] = self._make(values)
            self._metrics._client_labels.on_forgotten(REQUEST_LABELS, values, partial(self.known.pop, values, None))
        return self.known[values]


class LabelKeeper:
    """Keeps the label values of requests that servers accept, and forgets those of requests that they refuse."""

    def __init__(self, metrics: MetricSet) -> None:
        self._labels = metrics._client_labels
        self._held: Slot[tuple[Value, ...]] = Slot()

    def hold(self, request: Request) -> None:
        if self._labels.hold(values := _client_values(request)):
            self._held[request] = values

    def settle(self, request: Request, response: Response | None) -> None:
        if not self._labels.has_unproven:
            return
        held = self._held.pop(request) or ()
        accepted = _VERDICTS.get(response.outcome) if response is not None else None
        if accepted and not request.does_inference:  # A server answers a preflight whatever it names.
            accepted = None
        self._labels.settle(held, was_held=True, accepted=accepted)
        self._labels.settle([each for each in _client_values(request) if each not in held], False, accepted)


def _client_values(request: Request) -> tuple[Value, ...]:
    return ("model", request.model), ("model", request.versioned_target), ("tenant", request.fairness_id)


def legacy(name: str, *labels: str) -> Legacy:
    """An older name whose labels are spelled as today's."""
    return Legacy(name, {label: label for label in labels})


def pool_label(pool: Pool) -> str:
    """Without an InferencePool the pool has no name, and Prometheus would drop an empty label."""
    return pool.name or "default"
