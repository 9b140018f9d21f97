"""What came of one simulation, and the figures that sum it up."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, NamedTuple

from epp.simulation.scenario import NO_SLO, Slo
from epp.simulation.workloads import Arrival

SHARE_WITHIN_SLO = 0.9
LONGEST_P99_TTFT = 30.0
"""So that a policy cannot hold the SLO by leaving a few requests to wait for ever."""


class Served(NamedTuple):
    pod: int
    arrived_at: float
    routed_at: float
    first_token_at: float
    ended_at: float
    cached_tokens: int
    arrival: Arrival

    @property
    def ttft(self) -> float:
        return self.first_token_at - self.arrived_at

    @property
    def tpot(self) -> float:
        return (self.ended_at - self.first_token_at) / max(1, self.arrival.output_tokens - 1)

    def meets(self, slo: Slo) -> bool:
        return self.ttft <= slo.ttft_limit(self.arrival.prompt_tokens) and self.tpot <= slo.tpot


@dataclass(slots=True, kw_only=True, repr=False)  # asyncio takes the repr of its main task's result.
class Outcome:
    pods: int
    slo: Slo = NO_SLO
    seconds: float = 0.0
    """From the first request to the last answer."""
    served: list[Served] = field(default_factory=list)
    refusals: list[Arrival] = field(default_factory=list)
    """By the picker, or by a pod that the request could never fit."""
    plugin_errors: int = 0
    not_modelled: Sequence[str] = ()
    """What in the config the figures leave out."""

    @property
    def refused(self) -> int:
        return len(self.refusals)

    @property
    def ttfts(self) -> list[float]:
        """Ascending, like `latencies`. Both count any time spent in the picker's queue."""
        return sorted(request.ttft for request in self.served)

    @property
    def latencies(self) -> list[float]:
        return sorted(request.ended_at - request.arrived_at for request in self.served)

    @property
    def within_slo(self) -> int:
        return sum(request.meets(self.slo) for request in self.served)

    def holds_slo(self) -> bool:
        """A refused request has missed the SLO."""
        if self.within_slo < SHARE_WITHIN_SLO * (len(self.served) + self.refused):
            return False
        longest = LONGEST_P99_TTFT if self.slo.ttft == math.inf else max(LONGEST_P99_TTFT, self.slo.ttft)
        return _percentile(self.ttfts, 0.99) <= longest

    def summary(self) -> dict[str, Any]:
        """Latencies are in seconds, over the requests that were served; None if there were none."""
        served, within = self.served, self.within_slo
        figures: dict[str, float | None] = {}
        for name, values in (("ttft", self.ttfts), ("e2e", self.latencies)):
            figures[f"{name}_mean"] = fmean(values) if values else None
            figures[f"{name}_p99"] = _percentile(values, 0.99) if values else None
        tpots = sorted(request.tpot for request in served if request.arrival.output_tokens > 1)
        figures["tpot_p99"] = _percentile(tpots, 0.99) if tpots else None
        prompts = sum(max(1, request.arrival.prompt_tokens) for request in served)
        figures["cache_hit_rate"] = sum(request.cached_tokens for request in served) / prompts if served else None
        figures["throughput"] = len(served) / self.seconds if served else 0.0
        figures["goodput"] = within / self.seconds if served else 0.0
        figures["slo_met"] = within / (len(served) + self.refused)
        rounded = {name: figure and round(figure, 6) for name, figure in figures.items()}
        return {"served": len(served), "refused": self.refused, **rounded}

    def split_by(self, attribute: str) -> dict[Any, "Outcome"]:
        """An outcome for each value of one of the arrivals' fields, in order."""
        groups: dict[Any, Outcome] = {}

        def group_of(arrival: Arrival) -> Outcome:
            if (value := getattr(arrival, attribute)) not in groups:
                groups[value] = replace(self, served=[], refusals=[])
            return groups[value]

        for request in self.served:
            group_of(request.arrival).served.append(request)
        for arrival in self.refusals:
            group_of(arrival).refusals.append(arrival)
        return {value: groups[value] for value in sorted(groups)}


def _percentile(ascending: Sequence[float], share: float) -> float:
    return ascending[math.ceil(share * len(ascending)) - 1]
