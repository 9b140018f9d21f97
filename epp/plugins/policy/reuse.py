"""How likely an idle token in a cache is to be asked for again, by its age. It is learned from the traffic."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable
from functools import partial
from itertools import accumulate, pairwise

AGES = (0.0, *(2.0**power for power in range(-1, 10)))
"""The edges of the bins, in seconds."""

_HORIZON_SECONDS = 64
_REQUESTS_PER_UPDATE = 20
_KEPT_PER_UPDATE = 0.98
_LOSS_MEMORY_SECONDS = 60.0
_LEAST_CHANCE = 0.02
"""Of the chance at age 0. Where anything is reused, evicting the oldest token is still worse than evicting none."""
_MOST_UNUSED = 0.8
"""A lease that would save less than a fifth of the prefill is not worth holding anyone for."""
_RENT = 1.2
"""Keeping a whole cache idle for a second is taken to cost this many seconds of its endpoint's time."""


age_bin: Callable[[float], int] = partial(bisect_right, AGES[1:])
"""The bin that an age in seconds falls in."""


class Reuse:
    def __init__(self) -> None:
        self.chances = [0.0] * len(AGES)
        """By `age_bin`: the chance that a token is reused within a minute of falling idle, or four times its age."""
        self._never = [1.0] * len(AGES)
        """The share of tokens that have not been reused by each age."""
        self._reused = [0.0] * len(AGES)
        self._released = self._ever_released = self._lost = self._lost_at = 0.0
        self._requests = 0

    def saw_prompt(self, runs: Iterable[tuple[int, float | None]], cached: int, now: float) -> None:
        """`runs` has the parts of a prompt that were seen before, and when each fell idle. `cached` is what is left."""
        seen = 0
        for tokens, idle_since in runs:
            seen += tokens
            if idle_since is not None:
                self._reused[age_bin(now - idle_since)] += tokens
        if seen > cached:
            self._lost, self._lost_at = self.lost_tokens(now) + seen - cached, now

    def saw_release(self, ever_released: float) -> None:
        """Takes the running total of the tokens that have fallen idle."""
        self._released += max(0.0, ever_released - self._ever_released)
        self._ever_released = ever_released
        self._requests += 1
        if self._released and (self._requests < _REQUESTS_PER_UPDATE or self._requests % _REQUESTS_PER_UPDATE == 0):
            self._update()

    def lost_tokens(self, now: float) -> float:
        """The tokens that were lately computed again because they had been evicted."""
        return self._lost * math.exp(min(0.0, self._lost_at - now) / _LOSS_MEMORY_SECONDS)

    def lease(self, token_price: float, capacity: float) -> float:
        """For how many seconds an idle token is worth its room. It is 0 if reuse is too rare or too late to pay."""
        best, best_gain, held = 0.0, 0.0, 0.0
        for (earlier, never_earlier), (age, never) in pairwise(zip(AGES, self._never, strict=True)):
            held += (age - earlier) * (never_earlier + never) / 2
            if (gain := (1 - never) * token_price - _RENT * held / capacity) > best_gain and never < _MOST_UNUSED:
                best, best_gain = age, gain
        return best

    def _update(self) -> None:
        before = accumulate(self._reused[:-1], initial=0.0)
        never = self._never = [max(0.01, 1 - tokens / self._released) for tokens in before]
        chances = [1 - never[age_bin(max(_HORIZON_SECONDS, 4 * age))] / never[n] for n, age in enumerate(AGES)]
        self.chances = [max(chance, _LEAST_CHANCE * chances[0]) for chance in chances]
        self._reused = [tokens * _KEPT_PER_UPDATE for tokens in self._reused]
        self._released *= _KEPT_PER_UPDATE
