"""Searches for the highest load at which a policy holds the SLO."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from epp.config.schema import PickerConfig
from epp.simulation.replay import replay
from epp.simulation.results import SHARE_WITHIN_SLO, Outcome
from epp.simulation.scenario import Scenario
from epp.simulation.workloads import at_speed

_PRECISION = 1.02
_FIRST_STRIDE = 1.15
"""Each further stride is the square of the last, so a good first guess costs few runs, and a bad one not many."""
_SPEEDS = (1e-3, 1e4)


@dataclass(frozen=True, slots=True)
class Capacity:
    load: float
    """The number of users, or else a multiple of the scenario's speed. 0 if even the least load misses the SLO."""
    outcome: Outcome
    """At that load; or, if there is none, at the least."""
    is_bounded: bool = True
    """False if the SLO holds at the most that the scenario's requests can offer."""

    @property
    def requests_a_second(self) -> float:
        """As they were sent, so that a long last answer does not count against a short trace."""
        sent_over = max(request.arrived_at for request in self.outcome.served) if self.load else 0.0
        return (len(self.outcome.served) + self.outcome.refused - 1) / sent_over if sent_over else 0.0


def find_capacity(
    scenario: Scenario, config: PickerConfig, on_trial: Callable[[float, bool], None] = lambda *_: None
) -> Capacity:
    """Starts from the scenario's own load. `on_trial` is told each load tried, and whether the SLO held."""
    users = scenario.users
    least, most = (1, scenario.requests) if users else _SPEEDS

    def run(load: float, most_misses: float = math.inf) -> Outcome:
        if users:
            return replay(replace(scenario, users=int(load)), config, most_misses=most_misses)
        return replay(replace(scenario, arrivals=at_speed(scenario.arrivals, load)), config, most_misses=most_misses)

    best, too_much = None, math.inf
    load, stride = min(users or 1.0, most), _FIRST_STRIDE
    while True:
        outcome = run(load, most_misses=scenario.requests - math.ceil(SHARE_WITHIN_SLO * scenario.requests))
        on_trial(load, holds := outcome.holds_slo())
        if holds:
            best = Capacity(load, outcome, is_bounded=load < most)
        else:
            too_much = load
        if best is None:
            if load <= least:
                return Capacity(0, run(least))
            load = max(least, math.floor(load / stride) if users else load / stride)
        elif not best.is_bounded or too_much <= max(best.load * _PRECISION, best.load + 1 if users else 0):
            return best
        else:
            load = min(most, load * stride) if too_much == math.inf else math.sqrt(best.load * too_much)
            load = max(best.load + 1, math.floor(load)) if users else load
        stride = min(stride * stride, 8)
