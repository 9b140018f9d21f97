"""Least expected wait, for requests that have no prompt to judge by."""

import math
from collections.abc import Sequence

import epp
from epp.plugins.policy.ledger import Ledger
from epp.plugins.policy.speeds import SpeedEstimates, Work

_MAX_KINDS = 256


class ServiceTimes:
    """Speed estimates for each model and operation, since endpoints can be compared only on the same work."""

    def __init__(self) -> None:
        self._kinds: dict[tuple[str, str], SpeedEstimates] = {}

    def waits(self, request: epp.Request, ledgers: Sequence[Ledger], now: float) -> list[float]:
        speeds = self._kinds.get((request.target_model, request.operation))
        if speeds is None:
            return [ledger.load(now) + 1 for ledger in ledgers]
        unusual, typical = speeds.unusual(now), speeds.typical
        return [(ledger.load(now) + 1) * unusual.get(ledger.endpoint, typical) for ledger in ledgers]

    def forget(self, endpoint: epp.Endpoint) -> None:
        for speeds in self._kinds.values():
            speeds.forget(endpoint)

    def observe(self, request: epp.Request, endpoint: epp.Endpoint, load: float, seconds: float, now: float) -> None:
        """`load` is what the endpoint had when the request was sent, counting the request."""
        kind = (request.target_model, request.operation)
        speeds = self._kinds.get(kind)
        if speeds is None:
            if len(self._kinds) >= _MAX_KINDS:
                del self._kinds[next(iter(self._kinds))]
            speeds = self._kinds[kind] = SpeedEstimates(Work(1.0))
        elif not speeds.wants(endpoint, now):
            return
        # Latency grows with load on a server that takes turns, and not at all on one that batches. The square root
        # lies between the two, and never makes an endpoint look better for having been given more.
        speeds.observe(endpoint, Work(math.sqrt(max(1.0, load))), seconds, now)
