"""How many of the requests on an endpoint would miss their limit on the time per token, if one more were sent."""

import math
from bisect import bisect_right, insort
from collections import deque

from epp.plugins.policy.ledger import Ledger

_REMEMBERED_ANSWERS = 1000
_SLOWEST_PACE = 0.95
"""A request is always taken to gain a little on its limit, so that harm stays finite on a crowded endpoint."""


class AnswerLengths:
    """The lengths of recent answers. A stall is made up only by an answer that goes on for long enough."""

    def __init__(self) -> None:
        self.ascending: list[float] = []
        self._in_order: deque[float] = deque()

    def add(self, tokens: float) -> None:
        if len(self._in_order) >= _REMEMBERED_ANSWERS:
            del self.ascending[bisect_right(self.ascending, self._in_order.popleft()) - 1]
        self._in_order.append(tokens)
        insort(self.ascending, tokens)


def harm(
    ledger: Ledger, lengths: AnswerLengths, stall: float, paces: tuple[float, float], now: float, enough: float
) -> float:
    """The expected number of requests that a newcomer would push over their limits. It stops counting at `enough`.

    The newcomer holds them up for `stall` seconds. `paces` are the seconds for each later token, without it and with.
    A request that has spent `spent` seconds on `made` tokens is back within its limit at a length of
    `(spent - made * pace) / (limit - pace)`, so it is harmed if its answer ends between the old length and the new.
    """
    ascending, total, steps = lengths.ascending, 0.0, ledger.steps(now)
    backlog, per_token = max(0.0, ledger.free_at - now), ledger.timings(now)[1]
    limit, pace, later_pace = math.inf, 0.0, 0.0
    for booking in reversed(ledger.bookings):  # The newest have the least slack.
        if booking.token_limit != limit:
            limit = booking.token_limit
            pace, later_pace = min(paces[0], _SLOWEST_PACE * limit), min(paces[1], _SLOWEST_PACE * limit)
        if booking.first_step is None:
            made, spent = 0.0, (ledger.prefill_booked - booking.position) * per_token
        else:
            made, spent = max(0.0, steps - booking.first_step), now - booking.first_token_at + backlog
        if limit == math.inf or spent + stall <= made * limit:
            continue
        before = max(made, (spent - made * pace) / (limit - pace))
        after = (spent + stall - made * later_pace) / (limit - later_pace)
        harmed = bisect_right(ascending, after) - bisect_right(ascending, before)
        if harmed > 0:
            total += harmed / (len(ascending) - bisect_right(ascending, made))
            if total >= enough:
                break
    return total
