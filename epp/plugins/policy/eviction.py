"""What one endpoint would evict next: a summary of the prefix index's mirror that is quick to price."""

import math
from collections.abc import Sequence
from itertools import islice

from epp.plugins.policy.reuse import age_bin
from epp.plugins.prefix.mirror import Mirror

_AMPLE_TOKENS = 131_072
"""With this much unused, hardly any request would evict anything."""
_PARTS = 8
"""Past these the cache is taken to be as old as the last of them. Small parts come close together in age."""


class EvictionOrder:
    __slots__ = ("_parts", "_sizes", "free_tokens")

    def __init__(self) -> None:
        self.free_tokens = math.inf
        self._parts: list[tuple[float, float]] = []
        self._sizes = (-1.0, -1.0, -1.0)

    def read(self, mirror: Mirror, answer_tokens: float) -> None:
        """`answer_tokens` is the room that the running requests' answers will take."""
        sizes = capacity, running, idle = mirror.capacity, mirror.running, mirror.idle_tokens
        if sizes == self._sizes:
            return
        self._sizes, self._parts = sizes, []
        doomed = running + answer_tokens + idle - capacity
        self.free_tokens = max(0.0, -doomed)
        if self.free_tokens > _AMPLE_TOKENS:
            return
        idle -= max(0.0, doomed)
        parts = mirror.idle()
        for since, tokens in parts:  # Those that running requests are about to evict are not a newcomer's doing.
            if (doomed := doomed - tokens) < 0:
                self._parts = [(since, min(tokens, -doomed)), *islice(parts, _PARTS)]
                self._parts.append((self._parts[-1][0], max(0.0, idle - sum([part[1] for part in self._parts]))))
                return

    def expected_loss(self, tokens: float, chances: Sequence[float], now: float) -> float:
        """How many of the tokens evicted to make room for `tokens` would have been asked for again."""
        tokens -= self.free_tokens
        loss = 0.0
        if tokens <= 0.0:
            return loss
        for since, size in self._parts:
            chance = chances[age_bin(now - since)]
            if tokens <= size:
                return loss + tokens * chance
            loss += size * chance
            tokens -= size
        return loss
