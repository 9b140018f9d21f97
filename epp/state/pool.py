"""The endpoints that may receive requests."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from epp.api.endpoint import Endpoint, ServerMetrics


class Pool:
    def __init__(self, name: str = "", namespace: str = "default") -> None:
        self.name = name
        self.namespace = namespace
        self.ready = False
        """Whether discovery has loaded the pool. It may be ready and empty."""
        self.endpoints: Sequence[Endpoint] = ()
        self.by_address: Mapping[str, Endpoint] = {}
        self.on_added: list[Callable[[Endpoint], object]] = []
        self.on_removed: list[Callable[[Endpoint], object]] = []
        self.on_booked: list[Callable[[], None]] = []
        self.on_change: list[Callable[[], None]] = []
        """Called when capacity may have changed: on new members, new metrics and released load."""
        self.on_pressure: list[Callable[[], None]] = []
        """Called when a request is refused or made to wait, which fresher metrics might have spared it."""
        self.on_cache_emptied: list[Callable[[Endpoint], object]] = []
        """Called when a server has lost its KV cache, by a restart or a sleep."""

    def replace(self, discovered: Iterable[Endpoint]) -> None:
        """Makes `discovered` the members. One with a known name and address keeps its object, and so its load."""
        departed = dict(self.by_address)
        members: dict[str, Endpoint] = {}
        added = []
        for found in discovered:
            if found.address in members:
                continue
            known = departed.get(found.address)
            if known is not None and (known.namespace, known.name) == (found.namespace, found.name):
                known.labels = found.labels
                members[found.address] = departed.pop(found.address)
            else:
                members[found.address] = found
                added.append(found)
        self.by_address = members
        self.endpoints = tuple(members.values())
        self.ready = True
        for endpoints, listeners in ((departed.values(), self.on_removed), (added, self.on_added)):
            for endpoint in endpoints:
                for listener in listeners:
                    listener(endpoint)
        self.changed()

    def unload(self) -> None:
        """The pool itself is gone."""
        self.replace(())
        self.ready = False

    def record_metrics(self, endpoint: Endpoint, metrics: ServerMetrics, now: float) -> None:
        endpoint.metrics = metrics
        endpoint.scraped_at = now
        endpoint._in_flight_at_scrape = endpoint.in_flight
        self.changed()

    def expire_metrics(self, endpoint: Endpoint) -> None:
        endpoint.metrics = None
        self.changed()

    def note_pressure(self) -> None:
        for listener in self.on_pressure:
            listener()

    def note_cache_emptied(self, endpoint: Endpoint) -> None:
        for listener in self.on_cache_emptied:
            listener(endpoint)

    def changed(self) -> None:
        for listener in self.on_change:
            listener()
