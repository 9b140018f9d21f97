"""Recent decisions, with nothing in them that a client wrote but the model's name."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from hashlib import blake2b
from itertools import chain
from typing import NamedTuple

from epp.api.metrics import MAX_VALUE_LENGTH
from epp.api.placement import Outcome
from epp.api.response import Response, SchedulingResult
from epp.api.slot import Slot
from epp.requestcontrol import headers
from epp.requestcontrol.exchange import Exchange
from epp.scheduling.record import Record
from epp.state.pool import Pool
from epp.telemetry.recent import Latency

DECISIONS_KEPT = 1000
NOTABLE_KEPT = 100
"""Of slow requests, and of failed ones. At a high rate they would otherwise be gone before anyone looks."""
SLOW_FACTOR = 3.0
SLOW_SECONDS = 0.1
NOT_KEPT = "(not kept)"


def reference(request_id: str) -> str:
    """Stands for a request in the history and the logs. The id itself is a client's header, and may be anything."""
    return blake2b(request_id.encode(errors="replace"), digest_size=6).hexdigest()


class Ending(NamedTuple):
    """What came of a routed request. Times run from the pick."""

    outcome: Outcome
    status: int
    endpoint: str
    seconds: float
    first_token_seconds: float | None
    token_seconds: float | None

    @classmethod
    def of(cls, response: Response, now: float, *, streamed: bool) -> "Ending":
        first_at = response.first_chunk_at if streamed else None
        tokens = (response.usage and response.usage.output_tokens) or 0
        return cls(
            response.outcome,
            response.status,
            response.endpoint.name,
            now - response.routed_at,
            None if first_at is None else first_at - response.routed_at,
            None if first_at is None or tokens < 2 else (now - first_at) / (tokens - 1),
        )


@dataclass(slots=True)
class Decision:
    reference: str
    at: float
    waited: float
    model: str
    target_model: str
    priority: int
    record: Record
    result: SchedulingResult | None
    headers: Mapping[str, str | None]
    """None for one that was removed."""
    refusal: tuple[int, str] | None
    """The status and the dropped-reason. The message may quote the client."""
    ending: Ending | None = None

    @classmethod
    def of(cls, exchange: Exchange, now: float, changes: Mapping[str, str | None], target_model: str) -> "Decision":
        request, response, refusal = exchange.request, exchange.response, exchange.refusal
        return cls(
            reference(request.id),
            now,
            now - request.received_at,
            request.model[:MAX_VALUE_LENGTH],
            target_model[:MAX_VALUE_LENGTH],
            request.priority,
            exchange.record,
            response.result if response and not refusal else None,
            changes,
            (refusal.status, refusal.reason) if refusal else None,
        )


class History:
    def __init__(self, pool: Pool, now: Callable[[], float]) -> None:
        self._pool = pool
        self._now = now
        self.decisions: deque[Decision] = deque(maxlen=DECISIONS_KEPT)
        self.slow: deque[Decision] = deque(maxlen=NOTABLE_KEPT)
        self.failed: deque[Decision] = deque(maxlen=NOTABLE_KEPT)
        self._open: Slot[Decision] = Slot()
        self._usual = Latency(memory=DECISIONS_KEPT)
        """Of good requests, with their time in the queue."""

    def on_routed(self, exchange: Exchange) -> None:
        self._open[exchange.request] = self._keep(exchange)

    def on_closed(self, exchange: Exchange) -> None:
        request, response, decision = exchange.request, exchange.response, self._open.pop(exchange.request)
        if (refusal := exchange.refusal) is not None:
            decision = self._keep(exchange)
            if refusal.status == 429 or refusal.status >= 500:
                self.failed.append(decision)
        elif decision is not None and response is not None:
            ending = decision.ending = Ending.of(response, self._now(), streamed=request.stream)
            seconds = decision.waited + ending.seconds
            if ending.outcome is Outcome.SERVER_ERROR:
                self.failed.append(decision)
            elif seconds > SLOW_SECONDS and seconds > SLOW_FACTOR * (self._usual.typical or seconds):
                self.slow.append(decision)
            if ending.outcome is Outcome.SUCCEEDED and request.does_inference:
                self._usual.observe(seconds)

    def find(self, id_or_reference: str) -> Decision | None:
        """The latest, since clients may use an id again."""
        wanted = (reference(id_or_reference), id_or_reference)
        kept = chain(reversed(self.decisions), reversed(self.failed), reversed(self.slow))
        return next((decision for decision in kept if decision.reference in wanted), None)

    def _keep(self, exchange: Exchange) -> Decision:
        request = exchange.request
        # A plugin may build a header from a prompt or a credential, so only addresses are safe to keep.
        changes = {
            name: value if value is None or name in headers.ROUTING or value in self._pool.by_address else NOT_KEPT
            for name, value in request._header_changes.items()
        }
        target_model = request.target_model
        if target_model != request.model and headers.either(request.headers, headers.MODEL_REWRITE):
            target_model = NOT_KEPT
        self.decisions.append(decision := Decision.of(exchange, self._now(), changes, target_model))
        return decision
