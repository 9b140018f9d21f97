"""Measures how much of the traffic's prompts was seen before, which is what large enough caches would have held.

The prefix index cannot tell: it forgets a prompt when the server's cache does.
"""

from dataclasses import dataclass, field

from xxhash import xxh3_64_intdigest

from epp.api.placement import Outcome
from epp.api.slot import Slot
from epp.requestcontrol.exchange import Exchange
from epp.telemetry.recent import Fading, Ratio

SHORTEST_PREFIX = 1024
LONGEST_PREFIX = 1 << 18
PROMPTS_PER_SECOND = 100
"""A busier picker passes over the rest, so that it pays next to nothing for this."""
MEMORY_SECONDS = 150.0
MEMORY_SIZE = 10_000
"""Prefixes are remembered in two generations, each of this many at most, and for that long."""


@dataclass(slots=True)
class Reuse(Fading):
    bytes: Ratio = field(default_factory=Ratio)
    requests: Ratio = field(default_factory=Ratio)
    """Those that repeated anything."""


class PromptReuse:
    """Only prefixes of 1, 2, 4... KiB are remembered, so the figure errs on the low side."""

    def __init__(self) -> None:
        self.recent = Reuse()
        self._unanswered: Slot[tuple[int, int]] = Slot()
        """The bytes of a request's prompt that were repeated, and all of them."""
        self._new: set[int] = set()
        self._old: set[int] = set()
        self._new_since = self._second = self._read_this_second = 0.0

    def on_routed(self, exchange: Exchange) -> None:
        request = exchange.request
        if not request.generates_text or not self._has_time(request.received_at):
            return
        if len(self._new) >= MEMORY_SIZE or request.received_at - self._new_since > MEMORY_SECONDS:
            is_recent = request.received_at - self._new_since < 2 * MEMORY_SECONDS
            self._old, self._new, self._new_since = self._new if is_recent else set(), set(), request.received_at
        repeated = 0
        if len(request.prompt) >= SHORTEST_PREFIX:
            prompt, start, end = memoryview(request.prompt)[:LONGEST_PREFIX], 0, SHORTEST_PREFIX
            key = hash((request.target_model, request.cache_salt)) & 0xFFFF_FFFF
            while end <= len(prompt):
                key = xxh3_64_intdigest(prompt[start:end], key)
                if key in self._new or key in self._old:
                    repeated = end
                self._new.add(key)
                start, end = end, 2 * end
        self._unanswered[request] = repeated, len(request.prompt)

    def on_closed(self, exchange: Exchange) -> None:
        """Only now have the server's hits been reported. Until then a repeat would look like a miss."""
        sizes, response = self._unanswered.pop(exchange.request), exchange.response
        if sizes is not None and response is not None and response.outcome is Outcome.SUCCEEDED:
            repeated, size = sizes
            self.recent.bytes.add(repeated, size)
            self.recent.requests.add(bool(repeated), 1)

    def _has_time(self, now: float) -> bool:
        if now >= self._second + 1:
            self._second, self._read_this_second = now, 0
        self._read_this_second += 1
        return self._read_this_second <= PROMPTS_PER_SECOND
