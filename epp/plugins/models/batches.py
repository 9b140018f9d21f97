"""Fills one server's batch before opening another's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import Field

import epp
from epp.experimental import Bookkeeper, Duration, Outcome, Placement, Stage

_BATCHED_OPERATIONS = frozenset({"infer", "generate", "predict"})
_MAX_OPEN_BATCHES = 256


@dataclass(slots=True)
class _Batch:
    size: int
    closes_at: float
    filled: int = 0


_OpenBatches = dict[tuple[str, str], _Batch]
"""By model and version."""


class BatchFillScorer(epp.Scorer, Bookkeeper):
    """Prefers an endpoint that is waiting for more requests to batch, and of those the one nearest to full.

    An open batch with room scores above 0.5, and any other endpoint 0. Give it at least twice the weight of a load
    scorer, which then chooses where each new batch opens.
    """

    type_name = "batch-fill-scorer"

    class Params(epp.Params):
        batch_size: int = Field(default=0, ge=0)
        """For a model whose server does not say: Triton and TorchServe do, and MLServer does not."""
        batch_window: Duration = 0.0
        """For such a model, how long the server waits for a batch to fill."""

    params: Params

    def setup(self) -> None:
        if bool(self.params.batch_size) != bool(self.params.batch_window):
            raise ValueError("give both batchSize and batchWindow, or neither")
        self._batches = self.context.keep((self.name, "batches"), lambda: epp.Slot[_OpenBatches](lambda _: {}))
        self._joined: epp.Slot[_Batch] = epp.Slot()

    def score(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> list[float]:
        if request.operation not in _BATCHED_OPERATIONS:
            return [0.0] * len(endpoints)
        now = self.context.now()
        batches = (self._joinable(request, endpoint, now) for endpoint in endpoints)
        return [0.5 + 0.5 * batch.filled / (batch.size - 1) if batch else 0.0 for batch in batches]

    def on_placed(self, request: epp.Request, placement: Placement) -> None:
        if request.operation not in _BATCHED_OPERATIONS or placement.stage is not Stage.SERVE:
            return
        if request.result is not None and placement.endpoint is not request.result.endpoint:
            return  # A fallback is known only from its response, when its batch has already run.
        endpoint, now = placement.endpoint, self.context.now()
        if batch := self._joinable(request, endpoint, now) or self._open(request, endpoint, now):
            batch.filled += _rows(request, endpoint)
            self._joined[placement] = batch

    def on_released(self, request: epp.Request, placement: Placement, why: Outcome) -> None:
        if why in (Outcome.FELL_BACK, Outcome.REFUSED) and (batch := self._joined.get(placement)):
            batch.filled -= _rows(request, placement.endpoint)
            if not batch.filled:  # The server never saw it, so no batch is open there.
                batch.closes_at = -math.inf

    def _joinable(self, request: epp.Request, endpoint: epp.Endpoint, now: float) -> _Batch | None:
        batch = self._batches[endpoint].get((request.target_model, request.model_version))
        fits = batch is not None and now < batch.closes_at and batch.filled + _rows(request, endpoint) <= batch.size
        return batch if fits else None

    def _open(self, request: epp.Request, endpoint: epp.Endpoint, now: float) -> _Batch | None:
        info = endpoint.models.get(request.target_model) if endpoint.models else None
        batching = info if info is not None and info.batch_size else self.params
        if batching.batch_size < 2 or not batching.batch_window:
            return None
        batches, key = self._batches[endpoint], (request.target_model, request.model_version)
        batches.pop(key, None)
        if len(batches) >= _MAX_OPEN_BATCHES:
            del batches[next(iter(batches))]
        return batches.setdefault(key, _Batch(batching.batch_size, now + batching.batch_window))


def _rows(request: epp.Request, endpoint: epp.Endpoint) -> int:
    return 1 if endpoint.traits.batches_by_request else max(1, request.batch_rows)
