"""What a plugin holds for the requests that other replicas have in flight, and has yet to tell them of its own."""

import math
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import epp

_MOST_UNSENT = 10_000
REVIEW_SECONDS = 1.0
MOST_UNCOUNTED = 256
"""News of a request and its replica's count travel apart, so the two may disagree briefly, and by this many."""

T = TypeVar("T")


class Unsent(Generic[T]):
    """News for the other replicas. Past a bound, the latest is dropped."""

    def __init__(self) -> None:
        self._news: list[T] = []

    def add(self, *news: T) -> None:
        """Keeps all of them or none."""
        if len(self._news) < _MOST_UNSENT:
            self._news += news

    def take(self) -> list[T]:
        news, self._news = self._news, []
        return news


@dataclass(slots=True)
class _OnEndpoint(Generic[T]):
    keys: list[int] = field(default_factory=list)
    values: list[T] = field(default_factory=list)
    uncounted: int = 0
    """How many more there were than the replicas counted, at the last review."""

    def take_oldest(self, count: int) -> list[T]:
        count = max(0, count)
        oldest = self.values[:count]
        del self.keys[:count], self.values[:count]
        return oldest


class PeerRequests(Generic[T]):
    """The news of a request's end may never come: its replica may have died, or be of a release that sends none.

    So an endpoint's oldest are given up whenever it has more than the replicas themselves count.
    """

    def __init__(self) -> None:
        self._endpoints: dict[epp.Endpoint, _OnEndpoint[T]] = {}
        self._review_at = -math.inf

    def add(self, endpoint: epp.Endpoint, key: int, value: T) -> list[T]:
        """Returns any that are given up to make room. Keys may repeat."""
        held = self._endpoints.get(endpoint) or self._endpoints.setdefault(endpoint, _OnEndpoint())
        held.keys.append(key)
        held.values.append(value)
        return held.take_oldest(len(held.keys) - endpoint.in_flight_of_peers - MOST_UNCOUNTED)

    def get(self, endpoint: epp.Endpoint, key: int) -> T | None:
        held = self._endpoints.get(endpoint)
        return held.values[held.keys.index(key)] if held and key in held.keys else None

    def pop(self, endpoint: epp.Endpoint, key: int) -> T | None:
        held = self._endpoints.get(endpoint)
        if held is None or key not in held.keys:
            return None
        del held.keys[position := held.keys.index(key)]
        return held.values.pop(position)

    def give_up(self, now: float) -> list[T]:
        """Those that went uncounted at two reviews in a row."""
        if now < self._review_at:
            return []
        self._review_at, ended = now + REVIEW_SECONDS, []
        for endpoint, held in self._endpoints.items():
            ended += held.take_oldest(min(held.uncounted, len(held.keys) - endpoint.in_flight_of_peers))
            held.uncounted = len(held.keys) - endpoint.in_flight_of_peers
        self._endpoints = {endpoint: held for endpoint, held in self._endpoints.items() if held.keys}
        return ended
