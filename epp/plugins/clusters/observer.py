"""Learns how each endpoint's time to first token grows with its load, from responses alone."""

import math
from bisect import insort
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from statistics import fmean
from typing import NamedTuple, Self

from pydantic import Field, model_validator

import epp
from epp.experimental import Bookkeeper, Duration, Outcome, Placement, ResponseStart, Stage

FLOOR_PERCENTILE = 10
LOAD_BAND = 10
"""A percentile's load is the mean of the observations within this many percentiles of it."""


class Point(NamedTuple):
    seconds: float
    in_flight: float


class Curve(NamedTuple):
    """An endpoint's time to first token: with no load, and at a low and a typical load if it was seen lately."""

    floor: float
    low: Point | None = None
    typical: Point | None = None


@dataclass(slots=True)
class _Observations:
    window: deque[tuple[float, Point]]
    """Each with its time, oldest first."""
    count: int = 0
    bucket_opened_at: float = 0.0
    floors: list[float] = field(default_factory=list)
    """The lowest of the past buckets' floors, in order."""
    curve: Curve | None = None
    curve_expires_at: float = -math.inf


class LatencyObserver(Bookkeeper, ResponseStart):
    """Times the first chunk of each streamed response, for `latency-observation-scorer-hub`. It scrapes nothing."""

    type_name = "latency-observer-producer-hub"

    class Params(epp.Params):
        interval_duration: Duration = Field(1.0, gt=0)
        """How often an endpoint's curve is worked out again."""
        window_size: int = Field(5000, gt=0)
        """The observations kept for each endpoint."""
        max_observation_age: Duration = Field(180.0, gt=0)
        """Older observations do not shape the points under load."""
        max_requests: int = Field(100, gt=0)
        """The latest observations that do."""
        min_requests: int = Field(10, gt=0)
        """The observations needed for a floor, and the recent ones needed for the points under load."""
        low_percentile: float = Field(25, gt=0)
        typical_percentile: float = Field(50, lt=100)
        bucket_duration: Duration = Field(60.0, gt=0)
        """The floor is the 10th percentile of the 10th percentiles of periods this long."""
        bucket_history_size: int = Field(1000, ge=2)
        """The periods that are remembered. The slowest are forgotten first."""
        in_flight_load_producer_name: str | None = None
        """Not needed: the picker counts requests in flight itself."""

        @model_validator(mode="after")
        def _is_in_order(self) -> Self:
            if self.low_percentile >= self.typical_percentile:
                raise ValueError("lowPercentile must be less than typicalPercentile")
            if self.max_requests > self.window_size:
                raise ValueError("maxRequests cannot be more than windowSize")
            return self

    params: Params

    def setup(self) -> None:
        size = self.params.window_size
        self._observations = self.context.keep(
            (self.name, "observations", size), lambda: epp.Slot(lambda _: _Observations(deque(maxlen=size)))
        )
        self._sent = epp.Slot[tuple[float, int]]()
        """When a request was sent, and how many others were in flight there."""

    def on_placed(self, request: epp.Request, placement: Placement) -> None:
        if request.stream and placement.stage is Stage.SERVE:
            request.needs_response_body = True  # A server sends its headers before it has a token.
            self._sent[request] = (placement.placed_at, placement.endpoint.in_flight - 1)

    def on_start(self, request: epp.Request, response: epp.Response) -> None:
        if (sent := self._sent.pop(request)) and response.outcome is Outcome.SUCCEEDED:
            self.observe(response.endpoint, Point(self.context.now() - sent[0], sent[1]))

    def observe(self, endpoint: epp.Endpoint, point: Point) -> None:
        seen, now = self._observations[endpoint], self.context.now()
        if not seen.count or now >= seen.bucket_opened_at + self.params.bucket_duration:
            if bucket := sorted(each.seconds for at, each in seen.window if at >= seen.bucket_opened_at):
                insort(seen.floors, bucket[_rank(bucket, FLOOR_PERCENTILE)])
                del seen.floors[self.params.bucket_history_size :]
            seen.bucket_opened_at = now
        seen.window.append((now, point))
        seen.count += 1

    def curve(self, endpoint: epp.Endpoint) -> Curve | None:
        """None until the endpoint has been seen often enough."""
        seen, now = self._observations[endpoint], self.context.now()
        if seen.count < self.params.min_requests:
            return None
        if now >= seen.curve_expires_at:
            seen.curve, seen.curve_expires_at = self._fit(seen, now), now + self.params.interval_duration
        return seen.curve

    def _fit(self, seen: _Observations, now: float) -> Curve:
        params = self.params
        latest = list(islice(reversed(seen.window), params.max_requests))
        floors = seen.floors or sorted(point.seconds for _, point in latest)
        floor = floors[_rank(floors, FLOOR_PERCENTILE)]
        recent = sorted(point for at, point in latest if now - at <= params.max_observation_age)
        if len(recent) < params.min_requests:
            return Curve(floor)
        return Curve(floor, _point_at(recent, params.low_percentile), _point_at(recent, params.typical_percentile))


def _rank(ordered: Sequence[object], percentile: float) -> int:
    return round((len(ordered) - 1) * min(100, max(0, percentile)) / 100)


def _point_at(ordered: Sequence[Point], percentile: float) -> Point:
    band = ordered[_rank(ordered, percentile - LOAD_BAND) : _rank(ordered, percentile + LOAD_BAND) + 1]
    return Point(ordered[_rank(ordered, percentile)].seconds, fmean(point.in_flight for point in band))
