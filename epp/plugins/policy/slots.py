"""Whether a request with a deadline should wait here for a slot, where servers run only so many at once."""

import math
from collections.abc import Sequence

import epp
from epp.plugins.policy.ledger import Ledger

QUEUED_ON_A_POD = 1
"""So that a slot is filled the moment that it is free, and a server that has gained slots shows it."""
RIGHT_OF_WAY_SECONDS = 1.0


class SlotQueue:
    """A request that waits here takes the next slot on any pod, and one that is late anyway can let others pass."""

    def __init__(self) -> None:
        self._wanted: epp.Slot[tuple[float, float]] = epp.Slot(lambda _: (-math.inf, 0))
        """When a request that could still be in time last found an endpoint full, and its priority."""

    def may_go(self, request: epp.Request, ledgers: Sequence[Ledger], in_time: bool, now: float) -> bool:
        for ledger in ledgers:
            if ledger.load(now) < ledger.slots + QUEUED_ON_A_POD:
                wanted_at, priority = self._wanted[ledger.endpoint]
                if in_time or request.priority > priority or now > wanted_at + RIGHT_OF_WAY_SECONDS:
                    return True
        if in_time:
            for ledger in ledgers:
                self._wanted[ledger.endpoint] = (now, request.priority)
        return False
