"""Sums over recent traffic. An observation loses half its weight every `HALF_LIFE_SECONDS`, so none need be kept."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields

from epp.api.metrics import LabelValues, MetricSet

HALF_LIFE_SECONDS = 30.0
SHORTEST_SECONDS = 1e-4
LATEST_KEPT = 3


@dataclass(slots=True)
class Latency:
    """Kept as logarithms: one long answer barely moves a geometric mean."""

    memory: int = 20
    """Only about this many of the latest observations count, so that a change shows soon however busy the past was."""
    count: float = 0.0
    logs: float = 0.0
    squares: float = 0.0
    latest: tuple[float, ...] = ()
    """The last few, in seconds."""

    def observe(self, seconds: float) -> None:
        log = math.log(max(seconds, SHORTEST_SECONDS))
        if self.count > self.memory - 1:
            self.scale((self.memory - 1) / self.count)
        self.latest = (*self.latest[1 - LATEST_KEPT :], seconds)
        self.count += 1
        self.logs += log
        self.squares += log * log

    @property
    def typical(self) -> float | None:
        """The geometric mean, or None once the observations have all but faded."""
        return math.exp(self.logs / self.count) if self.count >= 0.1 else None

    @property
    def scatter(self) -> float:
        """The sum of the logarithms' squared distances from their mean."""
        return max(0.0, self.squares - self.logs**2 / self.count) if self.count else 0.0

    def scale(self, weight: float) -> None:
        self.count, self.logs, self.squares = self.count * weight, self.logs * weight, self.squares * weight


@dataclass(slots=True)
class Ratio:
    """A part of a whole, such as failures among requests or cached tokens among prompt tokens."""

    part: float = 0.0
    whole: float = 0.0

    def add(self, part: float, whole: float) -> None:
        self.part += part
        self.whole += whole

    @property
    def share(self) -> float | None:
        return min(1.0, self.part / self.whole) if self.whole >= 0.1 else None

    def scale(self, weight: float) -> None:
        self.part, self.whole = self.part * weight, self.whole * weight


@dataclass(slots=True)
class Fading:
    """The base of a dataclass whose fields are all `Latency` or `Ratio`."""

    def fade(self, seconds: float) -> None:
        weight = _weight_after(seconds)
        for field in fields(self):
            getattr(self, field.name).scale(weight)


class Rises:
    """How much some counters have risen lately. A counter that the config does not have never rises."""

    def __init__(self, metrics: MetricSet, names: Iterable[str]) -> None:
        self._metrics = metrics
        self._rises: dict[str, dict[LabelValues, float]] = {name: {} for name in names}
        self._totals: dict[tuple[str, LabelValues], float] = {}

    def sample(self, elapsed: float) -> None:
        weight = _weight_after(elapsed)
        for name, rises in self._rises.items():
            family = self._metrics.counters.get(name)
            for labels, count in family.series.items() if family else ():
                rises[labels] = rises.get(labels, 0) * weight + count.value - self._totals.get((name, labels), 0)
                self._totals[name, labels] = count.value

    def of(self, name: str) -> Mapping[LabelValues, float]:
        return self._rises[name]


def _weight_after(seconds: float) -> float:
    return math.pow(0.5, seconds / HALF_LIFE_SECONDS)
