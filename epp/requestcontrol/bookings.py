"""Puts requests on endpoints and takes them off. Nothing else changes our in-flight counts or calls a Bookkeeper.

A placement holds the endpoint itself, so a pod that left and came back is never credited for another's request.
"""

from collections.abc import Callable
from itertools import takewhile

from epp.api.endpoint import Endpoint
from epp.api.placement import Outcome, Placement, Stage
from epp.api.response import SchedulingResult
from epp.api.slot import Slot
from epp.requestcontrol.exchange import Exchange
from epp.state.pool import Pool

ARRIVAL_SECONDS = 0.5
"""How long a request may take to reach a prefill or encode pod, and to show on its metrics page."""


class Bookings:
    def __init__(self, pool: Pool, now: Callable[[], float]) -> None:
        self._pool = pool
        self._now = now
        self._helping: Slot[dict[Placement, Exchange]] = Slot(lambda _: {})
        """Each endpoint's prefill and encode placements, oldest first."""
        pool.on_scraped.append(self._release_finished_helpers)

    def book(self, exchange: Exchange, result: SchedulingResult) -> None:
        now = self._now()
        for profile, picks in result.picks.items():
            if (stage := result.stages[profile]) in (Stage.PREFILL, Stage.ENCODE):
                placement = Placement(picks[0], stage, profile, now)
                self._helping[placement.endpoint][placement] = exchange
                self._place(exchange, placement)
        self._place(exchange, Placement(result.endpoint, Stage.SERVE, result.primary, now))
        for listener in self._pool.on_booked:
            listener()

    def fall_back(self, exchange: Exchange, endpoint: Endpoint) -> None:
        """The gateway served the request from another endpoint than the pick."""
        missed = exchange.placements[-1]
        self._release(exchange, missed, Outcome.FELL_BACK)
        self._place(exchange, Placement(endpoint, Stage.SERVE, missed.profile, self._now()))
        self._pool.changed()

    def release_helpers(self, exchange: Exchange, why: Outcome) -> None:
        """Prefill and encode pods are done once the answer starts."""
        for placement in exchange.placements[:-1]:
            self._release(exchange, placement, why)
        self._pool.changed()  # Also for plugins, which count prompt tokens as load until now.

    def release_all(self, exchange: Exchange, why: Outcome) -> None:
        while exchange.placements:
            self._release(exchange, exchange.placements[0], why)
        self._pool.changed()

    def _place(self, exchange: Exchange, placement: Placement) -> None:
        placement.endpoint.in_flight += 1
        exchange.placements.append(placement)
        told: Exchange | None = exchange
        while told is not None:
            for keeper in told.plugins.bookkeepers:
                told.pipeline.hooks.optional("Placed", keeper, keeper.on_placed, told.request, placement)
            told = told.shadow

    def _release(self, exchange: Exchange, placement: Placement, why: Outcome) -> None:
        placement.endpoint.in_flight -= 1
        exchange.placements.remove(placement)
        if placement.stage is not Stage.SERVE:
            del self._helping[placement.endpoint][placement]
        told: Exchange | None = exchange
        while told is not None:
            for keeper in told.plugins.bookkeepers:
                told.pipeline.hooks.optional("Released", keeper, keeper.on_released, told.request, placement, why)
            told = told.shadow

    def _release_finished_helpers(self, endpoint: Endpoint) -> None:
        """An answer that does not stream starts only when it is whole, so only the helper's page shows it is done."""
        helping, metrics = self._helping.get(endpoint), endpoint.metrics
        if not helping or metrics is None or metrics.running is None:
            return
        latest = self._now() - ARRIVAL_SECONDS
        arrived = list(takewhile(lambda placement: placement.placed_at <= latest, helping))
        finished = len(arrived) - metrics.running - (metrics.waiting or 0)
        for placement in arrived[: int(max(0, finished))]:
            self._release(helping[placement], placement, Outcome.SUCCEEDED)
        endpoint._in_flight_at_scrape = endpoint.in_flight
