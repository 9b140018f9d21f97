"""Turns a server's counters into measurements: this much work took this long."""

from typing import NamedTuple

import epp
from epp.plugins.policy.speeds import Work

_SHORTEST_SECONDS = 1.0
_LONGEST_SECONDS = 10.0
_FETCH_MEMORY_PROMPTS = 100


class Measurement(NamedTuple):
    work: Work
    seconds: float
    output_tokens: float
    answers: float
    """How many answers those tokens amount to."""


class CounterMeter:
    """Measures one endpoint over spans of a second or more.

    Its counters tell the work. The time is that during which it had any of our requests.
    """

    def __init__(self) -> None:
        self.due_at = 0.0
        self.works = False
        """Whether the server has the counters."""
        self._opened: epp.ServerMetrics | None = None
        self._latest: epp.ServerMetrics | None = None
        self._shared = False
        self._prompts_since_fetch = _FETCH_MEMORY_PROMPTS
        self._opened_at = self._busy = self._requests = self._context = 0.0
        self._prompts = self._prefill_tokens = self._attention_pairs = 0.0

    def advance(self, seconds: float, requests: int, context_tokens: float) -> None:
        """Counts a stretch of time for which the endpoint had this load of ours."""
        self._busy += seconds
        self._requests += seconds * requests
        self._context += seconds * context_tokens

    def saw_prefill(self, tokens: float, attention_pairs: float) -> None:
        """`tokens` is 0 for a prompt that another pod prefills."""
        self._prompts_since_fetch = self._prompts_since_fetch + 1 if tokens else 0
        self._prompts += 1
        self._prefill_tokens += tokens
        self._attention_pairs += attention_pairs

    def read(self, metrics: epp.ServerMetrics, at: float, prefilling: bool, shared: bool) -> Measurement | None:
        """Closes the span, if this is a good moment. `shared` means that the server is also working for others."""
        previous, self._latest, opened, counters = self._latest, metrics, self._opened, metrics.counters
        self.works = None not in (counters.steps, counters.computed_tokens, counters.output_tokens)
        measurement = None
        if self.works and opened is not None and previous is not None:
            # A prompt is counted all at once, so a span that cut a prefill in two would misplace its work.
            if at < self._opened_at + _LONGEST_SECONDS and (prefilling or not _only_decoding(previous, metrics)):
                return None
            measurement = self._measure(opened, metrics, at - self._opened_at, shared or self._shared)
        self._opened = metrics if self.works else None
        self._opened_at, self.due_at, self._shared = at, at + _SHORTEST_SECONDS, shared
        self._busy = self._requests = self._context = 0.0
        self._prompts = self._prefill_tokens = self._attention_pairs = 0.0
        return measurement

    def _measure(
        self, opened: epp.ServerMetrics, closed: epp.ServerMetrics, elapsed: float, shared: bool
    ) -> Measurement | None:
        if not self._busy or (shared and self._busy < 0.95 * elapsed):
            return None  # There is no telling for how long others kept it busy.
        steps, computed, output = _rises(opened, closed)
        if not (1 <= steps < 1e12 and -1e12 < computed < 1e12 and 0 < output < 1e12):
            return None  # The server restarted, or did nothing.
        ours = min(1.0, self._requests * steps / self._busy / output) if shared else 1.0
        # A decode pod's counters may take the tokens that it fetched from a prefill pod for computed ones.
        fetches = self._prompts_since_fetch < _FETCH_MEMORY_PROMPTS
        computed = self._prefill_tokens / ours if fetches else max(0.0, computed)
        depth = self._attention_pairs / self._prefill_tokens if self._prefill_tokens else 0.0
        work = Work(steps, computed, output * self._context / self._requests, computed * depth, 0.0, output)
        # A request that began or ended in the span, but not both, gave it about half an answer.
        answers = self._prompts / ours - (requests_on(closed) - requests_on(opened)) / 2
        return Measurement(work, self._busy, output, max(0.0, answers))


def requests_on(metrics: epp.ServerMetrics) -> float:
    return (metrics.running or 0) + (metrics.waiting or 0)


def _rises(before: epp.ServerMetrics, after: epp.ServerMetrics) -> tuple[float, float, float]:
    """The steps, computed prompt tokens and output tokens between two readings."""
    old, new = before.counters, after.counters
    return (
        (new.steps or 0) - (old.steps or 0),
        (new.computed_tokens or 0) - (old.computed_tokens or 0),
        (new.output_tokens or 0) - (old.output_tokens or 0),
    )


def _only_decoding(before: epp.ServerMetrics, after: epp.ServerMetrics) -> bool:
    """Whether every running request has been getting a token a step."""
    steps, _, output = _rises(before, after)
    return not after.running or (steps > 0 and output / steps > after.running - 0.5)
