"""Whether a request should wait here for a slot, where servers run only so many at once."""

import math
from collections.abc import Sequence

import epp
from epp.plugins.policy.fleet import Fleet

QUEUED_ON_A_POD = 1
"""So that a slot is filled the moment that it is free, and a server that has gained slots shows it."""
RIGHT_OF_WAY_SECONDS = 1.0


class SlotQueue:
    """A request with a deadline waits here, to take the next slot on any pod.

    While it can still be in time, it goes before any of no higher priority that is late or has no deadline.
    """

    def __init__(self, fleet: Fleet) -> None:
        self._ledgers = fleet.ledgers
        self._claims: epp.Slot[tuple[float, int]] = epp.Slot()
        """Until when an endpoint's next slot is spoken for, and at what priority."""

    def may_go(self, request: epp.Request, endpoints: Sequence[epp.Endpoint], slack: float, now: float) -> bool:
        """`slack` is how long the request can wait and still be in time. It is infinite if there is no deadline."""
        if not 0 < slack < math.inf:
            unclaimed = (endpoint for endpoint in endpoints if not self._is_claimed(endpoint, request.priority, now))
            return any(slack == math.inf or self._has_a_slot(endpoint) for endpoint in unclaimed)
        if any(map(self._has_a_slot, endpoints)):
            return True
        for endpoint in () if request.dry_run else endpoints:
            if not self._is_claimed(endpoint, request.priority + 1, now):
                self._claims[endpoint] = (now + RIGHT_OF_WAY_SECONDS, request.priority)
        return False

    def _has_a_slot(self, endpoint: epp.Endpoint) -> bool:
        ledger = self._ledgers[endpoint]
        return endpoint.in_flight + ledger.bypassing < ledger.slots + QUEUED_ON_A_POD

    def _is_claimed(self, endpoint: epp.Endpoint, least_priority: int, now: float) -> bool:
        claim = self._claims.get(endpoint)
        return claim is not None and now <= claim[0] and claim[1] >= least_priority
