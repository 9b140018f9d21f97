"""The question that a simulation answers: what traffic, on what fleet, within what limits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from epp.simulation.engine import EngineSpec
from epp.simulation.workloads import Arrival


@dataclass(frozen=True, slots=True, kw_only=True)
class Slo:
    """Limits in seconds, on the time to the first token and on the mean time for each token after it."""

    ttft: float = math.inf
    ttft_per_token: float = 0.0
    """A long prompt may take this for each of its tokens, where that is more than `ttft`."""
    tpot: float = math.inf

    def ttft_limit(self, prompt_tokens: int) -> float:
        return max(self.ttft, self.ttft_per_token * prompt_tokens)


NO_SLO = Slo()


@dataclass(frozen=True, slots=True, kw_only=True)
class Scenario:
    arrivals: Sequence[Arrival]
    users: int = 0
    """If set, this many users each play one session after another, whatever the arrivals' times."""
    limit: int = 0
    """How many requests the users send; 0 is as many as there are arrivals."""
    pods: Sequence[EngineSpec]
    prefill_pods: int = 0
    """If set, the first of `pods` are labelled for prefill, and the rest for decode."""
    replicas: int = 1
    shared_state: bool = True
    slo: Slo = NO_SLO
    seed: int = 0
    response_bodies: bool = True
    scrape_interval: float | None = None
    """A steady interval, as --refresh-metrics-interval gives. None leaves the pace to the config and the picker."""

    @property
    def requests(self) -> int:
        return self.limit if self.users and self.limit else len(self.arrivals)
