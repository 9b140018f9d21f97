"""The endpoints that may receive requests."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set

from epp.api.endpoint import Endpoint, Health, ModelInfo, ServerMetrics
from epp.api.slot import Slot

_QUEUE_MEMORY_SECONDS = 10.0
_HEALTH_REPORTS: Slot[dict[str, Health]] = Slot(lambda _: {})


class Pool:
    def __init__(self, name: str = "", namespace: str = "default") -> None:
        self.name = name
        self.namespace = namespace
        self.ready = False
        """Whether discovery has loaded the pool. It may be ready and empty."""
        self.endpoints: Sequence[Endpoint] = ()
        self.by_address: Mapping[str, Endpoint] = {}
        self.healthy: Sequence[Endpoint] = ()
        """The very same object as `endpoints` while all are healthy, so that a pick need not look at each."""
        self.revision = 0
        """Rises when the members, their engines or their models change."""
        self.on_added: list[Callable[[Endpoint], object]] = []
        self.on_removed: list[Callable[[Endpoint], object]] = []
        self.on_scraped: list[Callable[[Endpoint], object]] = []
        """Called when an endpoint's metrics are renewed or expire."""
        self.on_booked: list[Callable[[], None]] = []
        self.on_change: list[Callable[[], None]] = []
        """Called when capacity may have changed: on new members, new metrics and released load."""
        self.on_pressure: list[Callable[[], None]] = []
        """Called when a request is refused or made to wait, which fresher metrics might have spared it."""
        self.on_cache_emptied: list[Callable[[Endpoint], object]] = []
        """Called when a server has lost its KV cache, by a restart or a sleep."""
        self._dismissed: Set[str] = frozenset()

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
        self.revision += 1
        self._sort_by_health()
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
        _note_concurrency(endpoint, metrics, now)
        self._scraped(endpoint)

    def expire_metrics(self, endpoint: Endpoint) -> None:
        endpoint.metrics = None
        self._scraped(endpoint)

    def report_health(self, endpoint: Endpoint, health: Health, reporter: str) -> None:
        reports = _HEALTH_REPORTS[endpoint]
        reports[reporter] = Health.HEALTHY if reporter in self._dismissed else health
        if (worst := max(reports.values())) is not endpoint.health:
            endpoint.health = worst
            self._sort_by_health()
            self.changed()

    def replace_reporters(self, former: Set[str], current: Set[str]) -> None:
        """A plugin that a reload has removed can never clear an endpoint, so what it said, or still says, is void."""
        self._dismissed = (self._dismissed | former) - current
        for endpoint in self.endpoints:
            for reporter in self._dismissed & self.health_reports(endpoint).keys():
                self.report_health(endpoint, Health.HEALTHY, reporter)

    def health_reports(self, endpoint: Endpoint) -> dict[str, Health]:
        """Who thinks ill of the endpoint, and how ill."""
        return {reporter: health for reporter, health in _HEALTH_REPORTS[endpoint].items() if health}

    def report_models(self, endpoint: Endpoint, ready: Mapping[str, ModelInfo] | None, loading: frozenset[str]) -> None:
        if (ready, loading) != (endpoint.models, endpoint.loading_models):
            endpoint.models, endpoint.loading_models = ready, loading
            self.revision += 1
            self.changed()

    def note_engine_changed(self) -> None:
        self.revision += 1

    def note_pressure(self) -> None:
        for listener in self.on_pressure:
            listener()

    def note_cache_emptied(self, endpoint: Endpoint) -> None:
        for listener in self.on_cache_emptied:
            listener(endpoint)

    def changed(self) -> None:
        for listener in self.on_change:
            listener()

    def _scraped(self, endpoint: Endpoint) -> None:
        for listener in self.on_scraped:
            listener(endpoint)
        self.changed()

    def _sort_by_health(self) -> None:
        healthy = tuple(endpoint for endpoint in self.endpoints if not endpoint.health)
        self.healthy = self.endpoints if len(healthy) == len(self.endpoints) else healthy


def _note_concurrency(endpoint: Endpoint, metrics: ServerMetrics, now: float) -> None:
    """No server says how many requests it can run, but one that has a queue is running about that many."""
    if metrics.waiting:
        endpoint._concurrency, endpoint._queue_seen_at = metrics.running or 0, now
    elif endpoint._concurrency is not None:
        is_recent = now - endpoint._queue_seen_at <= _QUEUE_MEMORY_SECONDS
        endpoint._concurrency = max(endpoint._concurrency, metrics.running or 0) if is_recent else None
