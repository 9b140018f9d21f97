"""A MetricSet as a Prometheus page, a few series at a time."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, islice
from operator import add
from typing import Any

from prometheus_client import CollectorRegistry, GCCollector, ProcessCollector, generate_latest
from prometheus_client.utils import floatToGoString

from epp.api.diagnostics import describe_error
from epp.api.metrics import Count, Distribution, Family, Gauge, LabelValues, Legacy, MetricSet

log = logging.getLogger(__name__)

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
SERIES_PER_PIECE = 16

_NOT_IN_NAMES = re.compile(r"^\d|[^\w:]", re.ASCII)
_SURROGATE = re.compile("[\ud800-\udfff]")
_HELP_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n"})
_LABEL_ESCAPES = _HELP_ESCAPES | str.maketrans({'"': r"\""})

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
                _Heading("gauge", gauge.name, gauge.help, gauge.labels), gauge.legacy, read_gauge(gauge)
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


def read_gauge(gauge: Gauge) -> Series:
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
    """One family in the text format, which prometheus-client could write only whole, holding up the event loop."""
    name = _NOT_IN_NAMES.sub("_", heading.name)
    if heading.kind == "counter":
        name = f"{name.removesuffix('_total')}_total"
    label_names = [_NOT_IN_NAMES.sub("_", label) for label in heading.labels]
    yield _encode([f"# HELP {name} {heading.help.translate(_HELP_ESCAPES)}", f"# TYPE {name} {heading.kind}"])
    for batch in _batches(series):
        lines = []
        for values, one in batch:
            pairs = sorted(zip(label_names, values, strict=False))
            labels = [f'{label}="{str(value).translate(_LABEL_ESCAPES)}"' for label, value in pairs]
            if isinstance(one, Count):
                lines.append(f"{name}{_braced(labels)} {_number(one.value)}")
            elif any(one.counts) or not values:
                lines += _histogram(name, labels, one)
        yield _encode(lines)


def _histogram(name: str, labels: list[str], one: Distribution) -> list[str]:
    opening = f"{name}_bucket{{" + "".join(f"{label}," for label in labels)
    buckets = zip(_bound_texts(tuple(one.bounds)), accumulate(one.counts), strict=True)
    return [
        *(f'{opening}le="{bound}"}} {count}' for bound, count in buckets),
        f"{name}_sum{_braced(labels)} {_number(one.total)}",
        f"{name}_count{_braced(labels)} {sum(one.counts)}",
    ]


@cache
def _bound_texts(bounds: tuple[float, ...]) -> list[str]:
    return [*(f"{bound:.15g}" for bound in bounds), "+Inf"]


def _number(value: float) -> str:
    return str(floatToGoString(value))  # type: ignore[no-untyped-call]


def _braced(labels: list[str]) -> str:
    return f"{{{','.join(labels)}}}" if labels else ""


def _encode(lines: list[str]) -> bytes:
    text = "".join(f"{line}\n" for line in lines)
    # JSON can spell a lone surrogate in a model's name, and UTF-8 cannot.
    return text.encode() if text.isascii() else _SURROGATE.sub(lambda lone: rf"\\u{ord(lone[0]):x}", text).encode()
