"""Ejects a pod whose serving port takes no connections. A gateway that retries elsewhere may never tell us of it."""

import logging
import math
from collections.abc import Callable

from epp.api.endpoint import Endpoint, Health
from epp.api.slot import Slot
from epp.datalayer.scraping.errors import NoConnection, ScrapeError, Unreachable
from epp.state.pool import Pool

log = logging.getLogger(__name__)

UNREACHABLE = "unreachable"
"""The name under which its health is reported."""
FAILURES_TO_EJECT = 3
EVIDENCE_SECONDS = 120.0
"""If no pod at all has been reached for this long, the fault is in the picker's own network."""

_FAILURES = Slot(lambda _: 0)


class Reachability:
    def __init__(self, pool: Pool, now: Callable[[], float]) -> None:
        self._pool, self._now = pool, now
        self._reached_at = -math.inf

    def note(self, endpoint: Endpoint, error: ScrapeError | None) -> None:
        """Takes the result of one scrape."""
        if not isinstance(error, Unreachable):
            self._reached_at = self._now()
        if not (isinstance(error, NoConnection) and error.port == endpoint.port):
            self.clear(endpoint)
        elif self._now() - self._reached_at < EVIDENCE_SECONDS:
            _FAILURES[endpoint] += 1
            if _FAILURES[endpoint] == FAILURES_TO_EJECT:
                log.warning("ejecting an endpoint that takes no connections", extra={"endpoint": endpoint.address})
                self._pool.report_health(endpoint, Health.EJECTED, UNREACHABLE)

    def clear(self, endpoint: Endpoint) -> None:
        if _FAILURES.pop(endpoint):
            self._pool.report_health(endpoint, Health.HEALTHY, UNREACHABLE)
