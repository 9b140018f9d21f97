"""Metrics that cost little to update: no locks, and nothing is summed or formatted until they are scraped."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import add
from typing import Generic, TypeVar

from epp.api.client_labels import MAX_VALUE_LENGTH as MAX_VALUE_LENGTH
from epp.api.client_labels import MAX_VALUES, ClientLabels
from epp.api.client_labels import OVERFLOW as OVERFLOW

MAX_SERIES = 5000

LabelValues = tuple[str, ...]
S = TypeVar("S", "Count", "Distribution")


@dataclass(frozen=True, slots=True)
class Legacy:
    """An older name for the same figures. Series are summed over the labels that it lacks."""

    name: str
    labels: Mapping[str, str] = field(default_factory=dict)
    """Its label names, each with the current label that gives the value."""


class Count:
    __slots__ = ("value",)

    def __init__(self) -> None:
        self.value = 0.0

    def add(self, amount: float = 1) -> None:
        self.value += amount

    def absorb(self, other: "Count") -> None:
        self.value += other.value


class Distribution:
    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.total += value * times

    def absorb(self, other: "Distribution") -> None:
        self.counts[:] = map(add, self.counts, other.counts)
        self.total += other.total


@dataclass(eq=False, slots=True)
class Family(Generic[S]):
    """`family["a", "b"]` is one series. Past `MAX_SERIES`, new label values all count as `other`."""

    kind: str
    name: str
    help: str
    labels: Sequence[str]
    legacy: Legacy | None
    new_series: Callable[[], S]
    client_labels: ClientLabels
    series: dict[LabelValues, S] = field(default_factory=dict)

    def __getitem__(self, values: LabelValues) -> S:
        series = self.series.get(values)
        if series is None:
            if len(self.series) >= MAX_SERIES:
                values = (OVERFLOW,) * len(values)
            series = self.series.setdefault(values, self.new_series())
            self.client_labels.on_forgotten(self.labels, values, partial(self._merge_into_other, values))
        return series

    def _merge_into_other(self, values: LabelValues) -> None:
        if (series := self.series.pop(values, None)) is not None:
            self[self.client_labels.without_forgotten(self.labels, values)].absorb(series)


@dataclass(eq=False, slots=True)
class Gauge:
    """Read when scraped, so it cannot drift from the state that it reports."""

    name: str
    help: str
    labels: Sequence[str]
    legacy: Legacy | None
    readers: list[Callable[[], Iterable[tuple[LabelValues, float]]]] = field(default_factory=list)


class MetricSet:
    """All of one picker's metrics. Declaring a name twice gives the same family, so counts outlive a reload."""

    def __init__(self) -> None:
        self.counters: dict[str, Family[Count]] = {}
        self.histograms: dict[str, Family[Distribution]] = {}
        self.gauges: dict[str, Gauge] = {}
        self._client_labels = ClientLabels()

    def counter(self, name: str, help: str, labels: Sequence[str] = (), legacy: Legacy | None = None) -> Family[Count]:
        return self.counters.setdefault(name, Family("counter", name, help, labels, legacy, Count, self._client_labels))

    def histogram(
        self, name: str, help: str, bounds: Sequence[float], labels: Sequence[str] = (), legacy: Legacy | None = None
    ) -> Family[Distribution]:
        family = Family("histogram", name, help, labels, legacy, lambda: Distribution(bounds), self._client_labels)
        return self.histograms.setdefault(name, family)

    def gauge(
        self,
        name: str,
        help: str,
        read: Callable[[], Iterable[tuple[LabelValues, float]]],
        labels: Sequence[str] = (),
        legacy: Legacy | None = None,
    ) -> None:
        self.gauges.setdefault(name, Gauge(name, help, labels, legacy)).readers.append(read)

    def read(self, gauge: str) -> list[tuple[LabelValues, float]]:
        """A gauge's samples now. One that nothing has declared has none."""
        return [sample for read in self.gauges[gauge].readers for sample in read()] if gauge in self.gauges else []

    def limit_values(self, kind: str, most: int) -> None:
        """Sets how many values of this kind `capped` lets through."""
        self._client_labels.limits[kind] = most

    def limit_of(self, kind: str) -> int:
        """How many values of this kind the metrics may name."""
        return self._client_labels.limits.get(kind, MAX_VALUES)

    def capped(self, kind: str, value: str) -> str:
        """A label value that a client chose, such as a `model` or a `tenant`, or `other` once there are too many."""
        return self._client_labels.capped(kind, value)


class MetricScope(MetricSet):
    """The same metrics, for a part of the picker that may end. Its gauges are read only while it is published."""

    def __init__(self, whole: MetricSet) -> None:
        vars(self).update(vars(whole))
        self._own: list[Gauge] = []
        self._is_published = False

    def gauge(
        self,
        name: str,
        help: str,
        read: Callable[[], Iterable[tuple[LabelValues, float]]],
        labels: Sequence[str] = (),
        legacy: Legacy | None = None,
    ) -> None:
        self._own.append(Gauge(name, help, labels, legacy, [read]))
        if self._is_published:
            super().gauge(name, help, read, labels, legacy)

    def publish(self) -> None:
        self._is_published = True
        for own in self._own:
            super().gauge(own.name, own.help, own.readers[0], own.labels, own.legacy)

    def withdraw(self) -> None:
        for own in self._own if self._is_published else ():
            readers = self.gauges[own.name].readers
            readers.remove(own.readers[0])
            if not readers:
                del self.gauges[own.name]
        self._is_published = False
