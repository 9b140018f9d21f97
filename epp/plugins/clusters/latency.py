"""Scores by the time to first token that an endpoint's own past responses predict."""

from collections.abc import Sequence

from pydantic import Field

import epp
from epp.plugins.clusters.observer import Curve, LatencyObserver, Point
from epp.plugins.scorers.load import lowest_is_best


class LatencyObservationScorer(epp.Scorer):
    """Prefers the lowest predicted time to first token, on straight lines through what the observer has measured.

    An endpoint with no measurements under load scores 1 with the chance `explorationRate`, and otherwise 0.
    """

    type_name = "latency-observation-scorer-hub"

    class Params(epp.Params):
        exploration_rate: float = Field(0.1, ge=0, le=1)
        """With 0, such an endpoint is taken to be at its fastest, or as fast as the best if it was never measured."""
        min_inflight_gap: float = Field(2.0, gt=0)
        """How far apart the low and the typical load must be for the line to bend at the low one."""
        round_ttft_step: float = Field(0.0, ge=0, alias="roundTTFTStep")
        """Predictions are rounded to this many seconds, so that close ones tie."""
        ttft_percentiles_producer_name: str | None = None
        """The `latency-observer-producer-hub` to read. One is added if the config has none."""
        in_flight_load_producer_name: str | None = None
        """Not needed: the picker counts requests in flight itself."""

    params: Params

    def setup(self) -> None:
        self.observer = self.context.require(LatencyObserver, self.params.ttft_percentiles_producer_name)

    def score(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> list[float]:
        curves = [self.observer.curve(endpoint) for endpoint in endpoints]
        predictions = [c and self._predict(c, e.in_flight) for c, e in zip(curves, endpoints, strict=True)]
        best = min((each for each in predictions if each is not None), default=None)
        if best is None:
            return [1.0] * len(endpoints)
        scores = lowest_is_best([best if each is None else each for each in predictions])
        if rate := self.params.exploration_rate:
            unmeasured = [n for n, curve in enumerate(curves) if curve is None or _loaded_point(curve) is None]
            for n in unmeasured:
                if self.context.random.random() < rate:
                    scores[n] = 1.0
                elif len(unmeasured) < len(endpoints):
                    scores[n] = 0.0
        return scores

    def _predict(self, curve: Curve, in_flight: int) -> float:
        seconds, low = curve.floor, curve.low
        if end := _loaded_point(curve):
            start, gap = Point(curve.floor, 0), self.params.min_inflight_gap
            if low and start.seconds < low.seconds < end.seconds and 0 < low.in_flight <= end.in_flight - gap:
                start, end = (start, low) if in_flight < low.in_flight else (low, end)
            slope = (end.seconds - start.seconds) / (end.in_flight - start.in_flight)
            seconds = start.seconds + slope * (in_flight - start.in_flight)
        step = self.params.round_ttft_step
        return round(seconds / step) * step if step else seconds


def _loaded_point(curve: Curve) -> Point | None:
    """The typical point, if it says how load slows the endpoint."""
    typical = curve.typical
    return typical if typical and typical.in_flight > 0 and typical.seconds > curve.floor else None
