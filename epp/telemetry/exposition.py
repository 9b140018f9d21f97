"""A MetricSet as a Prometheus page, a few series at a time."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice
from operator import add
from typing import Any

from prometheus_client import CollectorRegistry, GCCollector, Metric, ProcessCollector, generate_latest

from epp.api.diagnostics import describe_error
from epp.api.metrics import Count, Distribution, Family, Gauge, LabelValues, Legacy, MetricSet

log = logging.getLogger(__name__)

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
SERIES_PER_PIECE = 16

Series = Mapping[LabelValues, Any]
"""Each value is a Count or a Distribution."""


class Exposition:
    def __init__(self, metrics: MetricSet) -> None:
        self._metrics = metrics
        self._process = CollectorRegistry()
        ProcessCollector(registry=self._process)
        GCCollector(registry=self._process)

    def pieces(self) -> Iterator[bytes]:
        """The page, in pieces (some empty) that are each little work. Series may change between them."""
        metrics = self._metrics
        for gauge in list(metrics.gauges.values()):
            yield from _under_both_names(
                _Heading("gauge", gauge.name, gauge.help, gauge.labels), gauge.legacy, _read(gauge)
            )
        families: list[Family[Any]] = [*metrics.counters.values(), *metrics.histograms.values()]
        for family in families:
            heading = _Heading(family.kind, family.name, family.help, family.labels)
            yield from _under_both_names(heading, family.legacy, dict(family.series))
        yield generate_latest(self._process)


@dataclass(frozen=True, slots=True)
class _Heading:
    kind: str
    name: str
    help: str
    labels: Sequence[str]


@dataclass(frozen=True, slots=True)
class _Collector:
    metric: Metric

    def collect(self) -> Iterable[Metric]:
        return [self.metric]


def _read(gauge: Gauge) -> Series:
    series: dict[LabelValues, Count] = {}
    try:
        for read in gauge.readers:
            for values, value in read():
                series.setdefault(values, Count()).add(value)
    except Exception as error:  # A plugin's gauge must not cost the operator the whole page.
        log.error("a gauge could not be read", extra={"metric": gauge.name, **describe_error(error)})
    return series


def _under_both_names(heading: _Heading, legacy: Legacy | None, series: Series) -> Iterator[bytes]:
    yield from _render(heading, series)
    if legacy is None:
        return
    kept = [heading.labels.index(label) for label in legacy.labels.values()]
    sums: dict[LabelValues, Any] = {}
    for batch in _batches(series):
        for values, one in batch:
            key = tuple(values[position] for position in kept)
            sums[key] = _sum(sums[key], one) if key in sums else one
        yield b""
    yield from _render(_Heading(heading.kind, legacy.name, heading.help, list(legacy.labels)), sums)


def _sum(first: Any, second: Any) -> Count | Distribution:
    if isinstance(first, Count):
        count = Count()
        count.add(first.value + second.value)
        return count
    merged = Distribution(first.bounds)
    merged.counts, merged.total = list(map(add, first.counts, second.counts)), first.total + second.total
    return merged


def _batches(series: Series) -> Iterator[list[tuple[LabelValues, Any]]]:
    items = iter(series.items())
    while batch := list(islice(items, SERIES_PER_PIECE)):
        yield batch


def _render(heading: _Heading, series: Series) -> Iterator[bytes]:
    yield b"\n".join(_lines(heading, "", [])) + b"\n"
    for batch in _batches(series):
        if heading.kind == "histogram":
            yield _histograms(heading, [(values, one) for values, one in batch if any(one.counts) or not values])
        else:
            suffix = "_total" if heading.kind == "counter" else ""
            yield b"\n".join(_lines(heading, suffix, [(values, one.value) for values, one in batch])[2:]) + b"\n"


def _lines(heading: _Heading, suffix: str, samples: Iterable[tuple[LabelValues, float]]) -> list[bytes]:
    """HELP, TYPE, and then one line for each sample."""
    name = heading.name.removesuffix("_total") if heading.kind == "counter" else heading.name
    metric = Metric(name, heading.help, heading.kind)
    for values, value in samples:
        # JSON can spell a lone surrogate in a model's name, and UTF-8 cannot.
        texts = [str(text).encode(errors="backslashreplace").decode() for text in values]
        metric.add_sample(name + suffix, dict(zip(heading.labels, texts, strict=False)), value)
    return generate_latest(_Collector(metric)).split(b"\n")[:-1]


def _histograms(heading: _Heading, batch: Sequence[tuple[LabelValues, Distribution]]) -> bytes:
    """Buckets are most of a page, so their labels are copied from the `_sum` line and not escaped anew for each."""
    if not batch:
        return b""
    name = heading.name.encode()
    bounds = [*(b"%.15g" % bound for bound in batch[0][1].bounds), b"+Inf"]
    sum_lines = _lines(heading, "_sum", [(values, one.total) for values, one in batch])[2:]
    lines = []
    for sum_line, (_, one) in zip(sum_lines, batch, strict=True):
        labels = sum_line[len(name + b"_sum") : sum_line.rindex(b" ")]
        start = name + b"_bucket" + (labels[:-1] + b"," if labels else b"{")
        lines += [b'%ble="%b"} %d' % (start, *bucket) for bucket in zip(bounds, accumulate(one.counts), strict=True)]
        lines += [sum_line, b"%b_count%b %d" % (name, labels, sum(one.counts))]
    return b"\n".join(lines) + b"\n"
