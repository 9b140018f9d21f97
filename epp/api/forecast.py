"""Forecasts in seconds, and the costs behind a scorer's scores, for plugins, `epp explain` and `epp status`."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import starmap
from struct import Struct
from typing import ClassVar, NamedTuple

from epp.api.endpoint import Endpoint
from epp.api.plugin import Plugin
from epp.api.request import Request


class Forecast(NamedTuple):
    """How fast a request would be answered, if it were sent to an endpoint now."""

    first_token_seconds: float
    token_seconds: float
    """The mean time for each token after the first."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Speed:
    """An endpoint's measured speed. A step takes `step_seconds`, plus each other time for every unit in the step."""

    step_seconds: float
    prefill_token_seconds: float
    attention_pair_seconds: float
    """For each pair of a prefilled token and a token before it."""
    context_token_seconds: float
    """For each token of context of the requests that are decoding."""
    relative: float
    """Beside a typical endpoint of the pool: 0.5 is half as fast."""
    kv_tokens: int | None
    """The KV cache's capacity, where it is known."""
    slots: int | None = None
    """The most requests that it runs at once, where that has been seen to hold up a queue."""
    stall_share: float = 1.0
    """The share of a prefill's time for which the other requests stand still."""
    decoding_request_seconds: float = 0.0
    """For each request that is decoding, whatever its context."""


class Forecaster(Plugin):
    """Models the fleet. Neither method changes anything.

    `context.require(Forecaster)` gives the config's own, and adds the built-in one if it has none.
    """

    default_type: ClassVar[str] = "fleet-model"

    @abstractmethod
    def forecast(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Forecast]:
        """Returns one forecast for each endpoint."""

    @abstractmethod
    def speed(self, endpoint: Endpoint) -> Speed | None:
        """Returns what has been learned of the endpoint's speed, or None before anything has been measured."""


class Shortlister(Plugin):
    """A scorer that can tell cheaply which endpoints might win, so that a pick in a large pool scores only those.

    It is asked when it is its profile's only scorer, and more than `large_pool` endpoints have passed the filters.
    """

    large_pool: ClassVar[int] = 32

    @abstractmethod
    def shortlist(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[int]:
        """Returns the positions of the endpoints to score. If it returns none, all are scored."""


class Costs(list[float]):
    """Scores that keep the costs behind them. A scorer returns these, and `epp explain` shows the parts.

    Each endpoint has a row: its cost in seconds, the parts that `part_names` names, and the two figures of a
    `Forecast`. The cheapest endpoint scores 1, and one that costs twice as much scores 0.5.
    """

    __slots__ = ("_layout", "_packed_rows", "_part_names")

    def __init__(self, part_names: Sequence[str], rows: Sequence[Sequence[float]]) -> None:
        least = min([row[0] for row in rows])
        super().__init__([least / row[0] for row in rows])
        self._part_names, self._layout = part_names, _floats(len(rows[0]))
        # The last thousand decisions are kept. As objects, their rows would crowd all else out of the CPU's caches.
        self._packed_rows = b"".join(starmap(self._layout.pack, rows))

    def total(self, position: int) -> float:
        return self._row(position)[0]

    def parts(self, position: int) -> dict[str, float]:
        return dict(zip(self._part_names, self._row(position)[1:-2], strict=True))

    def forecast(self, position: int) -> Forecast:
        return Forecast(*self._row(position)[-2:])

    def _row(self, position: int) -> tuple[float, ...]:
        return self._layout.unpack_from(self._packed_rows, position * self._layout.size)


@cache
def _floats(count: int) -> Struct:
    return Struct(f"{count}d")
