"""Picks a few series out of a Prometheus text page. Parsing all of a vLLM page would cost far more."""

import heapq
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby, islice
from typing import Literal, NamedTuple, Self

from epp.datalayer.scraping.errors import Unreadable

MAX_SAMPLES = 10_000
MAX_LINES = 100_000
"""Those that are looked at, a history's included. A page of the default size limit holds about 70,000 of vLLM's."""
MANY_LINES = 64
NEWEST_KEPT = 8
MAX_LINE_BYTES = 16_384
MAX_VALUE = 1e18

_SPEC = re.compile(r"\s*([a-zA-Z_:][\w:]*)\s*(?:\{(.*)\})?\s*", re.ASCII)
_SPEC_LABEL = re.compile(r'\s*(\w+)\s*=\s*(?:"([^"]*)"|([^",=]*?))\s*(?:,\s*|$)', re.ASCII)
_TEXT = rb'(?:[^"\\]++|\\.)*+'
_LABEL = re.compile(rb'\b(\w++)\s*+=\s*+"(%b)"' % _TEXT)
_ESCAPE = re.compile(rb"\\(.)")
_SAMPLE = re.compile(rb'\s*+(?:\{((?:[^"}]++|"%b")*+)\})?\s*+(\S++)\s*+(-?\d++)?' % _TEXT)


class Sample(NamedTuple):
    labels: bytes
    """Undecoded, since most are never looked at."""
    value: float
    timestamp: float

    def label(self, name: str, default: str = "") -> str:
        return _decoded(self.labels).get(name, default)


@lru_cache(maxsize=128)  # The same few label sets come with every scrape.
def _decoded(labels: bytes) -> Mapping[str, str]:
    return {name.decode(): _unescaped(value) for name, value in _LABEL.findall(labels)}


@lru_cache(maxsize=128)
def _data_parallel_rank(labels: bytes) -> tuple[str, ...]:
    return tuple(value for name, value in _decoded(labels).items() if name == "rank" or name.endswith("dp_rank"))


def _unescaped(text: bytes) -> str:
    return _ESCAPE.sub(lambda escape: b"\n" if escape[1] == b"n" else escape[1], text).decode(errors="replace")


Samples = dict[bytes, list[Sample]]


@dataclass(frozen=True, slots=True)
class Series:
    name: bytes
    labels: Sequence[tuple[str, str]] = ()
    combine: Literal["newest", "sum", "mean"] = "newest"
    """What to do when several samples match. Without timestamps, the first is the newest."""
    older_name: bytes = b""
    """Read if the page lacks `name`."""
    by_rank: bool = False
    """Whether each data-parallel rank counts once, with its largest sample.

    A rank's other samples are copies from its tensor-parallel ranks, or the parts of its total by priority.
    """

    @classmethod
    def parse(cls, spec: str, combine: Literal["newest", "sum", "mean"] = "newest", *, by_rank: bool = False) -> Self:
        """`name` or `name{label=value,...}`, with or without quotes."""
        match = _SPEC.fullmatch(spec)
        if not match or _SPEC_LABEL.sub("", match[2] or "").strip():
            raise ValueError(f"{spec!r} is not a metric such as name or name{{label=value}}")
        labels = tuple((name, quoted or bare) for name, quoted, bare in _SPEC_LABEL.findall(match[2] or ""))
        return cls(match[1].encode(), labels, combine, by_rank=by_rank)

    def matching(self, samples: Samples) -> Sequence[Sample]:
        found = samples.get(self.name) or samples.get(self.older_name) or ()
        if not self.labels:
            return found
        return [sample for sample in found if all(sample.label(name) == value for name, value in self.labels)]

    def value(self, samples: Samples) -> float | None:
        found = self.matching(samples)
        if len(found) <= 1:
            return found[0].value if found else None
        if self.combine == "newest":
            return max(found, key=lambda sample: sample.timestamp).value
        if self.by_rank:
            by_value = sorted(found, key=lambda sample: sample.value)
            found = list({_data_parallel_rank(sample.labels): sample for sample in by_value}.values())
        total = sum(sample.value for sample in found)
        return total if self.combine == "sum" else total / len(found)


class Finder:
    """Finds every sample of some series, in one pass over the page.

    One of them may be a `history`: its value is a timestamp, and the server never removes its old samples. Of a long
    history only the newest few are kept.
    """

    def __init__(self, wanted: Iterable[Series], history: Series | None = None) -> None:
        names = sorted({name for series in wanted for name in (series.name, series.older_name) if name})
        any_name = _any_of(names) if names else b"(?!)"
        self._lines = re.compile(rb"\n(%b)([{ \t][^\n]{0,%d}+)(?=\n)" % (any_name, MAX_LINE_BYTES))
        self._history = history.name if history else None

    def find(self, page: bytes) -> Samples:
        lines = list(islice(self._lines.finditer(b"\n%b\n" % page), MAX_LINES))
        if len(lines) > MANY_LINES:
            newest = heapq.nlargest(NEWEST_KEPT, (line for line in lines if line[1] == self._history), _rough_value)
            lines = [line for line in lines if line[1] != self._history] + newest
        if len(lines) > MAX_SAMPLES:
            raise Unreadable(f"the page has more than {MAX_SAMPLES} samples of the wanted series")
        samples: Samples = {}
        for line in lines:
            if sample := _sample(line[2]):
                samples.setdefault(line[1], []).append(sample)
        return samples


def _rough_value(line: re.Match[bytes]) -> float:
    """A sample's value, without the cost of reading its labels."""
    try:
        value = float(line[2].rpartition(b"}")[2].split()[0])
    except (ValueError, IndexError):
        return -MAX_VALUE
    return value if value < MAX_VALUE else -MAX_VALUE


def _any_of(names: Sequence[bytes]) -> bytes:
    """A pattern for sorted names that spells each shared beginning once, so that most lines fail at their first try."""
    if len(names) == 1:
        return re.escape(names[0])
    branches = [
        re.escape(first) + _any_of([name[1:] for name in alike]) for first, alike in groupby(names, lambda n: n[:1])
    ]
    return branches[0] if len(branches) == 1 else b"(?:%b)" % b"|".join(branches)


@lru_cache(maxsize=512)  # The longest line, the cache's config, never changes; nor does any line of an idle server.
def _sample(text: bytes) -> Sample | None:
    """From what follows the name. None if it is malformed, or its value is NaN or infinite."""
    if not (parts := _SAMPLE.match(text)):
        return None
    try:
        sample = Sample(parts[1] or b"", float(parts[2]), float(parts[3] or 0))
    except ValueError:
        return None
    return sample if -MAX_VALUE < sample.value < MAX_VALUE else None
