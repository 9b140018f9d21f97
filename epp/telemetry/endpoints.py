"""Each endpoint's latency, errors, cache hits, health and learned speed. A pod's series leave with it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from epp.api.endpoint import Counters, Endpoint
from epp.api.forecast import Forecaster, Speed
from epp.api.metrics import LabelValues, MetricSet
from epp.api.placement import Outcome
from epp.api.response import Response
from epp.api.slot import Slot
from epp.requestcontrol.director import Director
from epp.requestcontrol.exchange import Exchange
from epp.telemetry.recent import Fading, Latency, Ratio

SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)
"""Few, since a pool may have a thousand endpoints."""
LABELS = ("endpoint_name",)

_PREDICTIONS = ("epp_prefix_expected_tokens_total", "epp_prefix_sent_tokens_total")
"""A prefix index counts these, where the config has one."""
_FAILED = {Outcome.SUCCEEDED: False, Outcome.SERVER_ERROR: True, Outcome.FELL_BACK: True}
"""The other outcomes say nothing about the endpoint."""


@dataclass(slots=True)
class Traffic(Fading):
    """What an endpoint has done lately. Times run from the pick, so they leave out the picker's own queue."""

    duration: Latency = field(default_factory=Latency)
    first_token: Latency = field(default_factory=Latency)
    failures: Ratio = field(default_factory=Ratio)
    cache_hits: Ratio = field(default_factory=Ratio)
    predicted_hits: Ratio = field(default_factory=Ratio)


class _Families:
    def __init__(self, metrics: MetricSet) -> None:
        self.requests = metrics.counter(
            "epp_endpoint_requests_total", "Requests that each endpoint got, by how they ended.", (*LABELS, "outcome")
        )
        self.duration = metrics.histogram(
            "epp_endpoint_request_duration_seconds", "From the pick to the end of a good response.", SECONDS, LABELS
        )
        self.first_token = metrics.histogram(
            "epp_endpoint_ttft_seconds", "From the pick to a good stream's first chunk.", SECONDS, LABELS
        )
        self.prompt_tokens = metrics.counter(
            "epp_endpoint_prompt_tokens_total", "Prompt tokens, where the server also reports cache hits.", LABELS
        )
        self.cached_tokens = metrics.counter(
            "epp_endpoint_cached_tokens_total", "Prompt tokens that the server found in its cache.", LABELS
        )

    def drop(self, name: str) -> None:
        for outcome in Outcome:
            self.requests.series.pop((name, outcome), None)
        for family in (self.duration, self.first_token, self.prompt_tokens, self.cached_tokens):
            family.series.pop((name,), None)


class _Series:
    """One endpoint's series in every family, and its recent traffic."""

    def __init__(self, families: _Families, name: str) -> None:
        self.traffic = Traffic()
        self._families, self._name = families, name
        self._duration, self._first_token = families.duration[name,], families.first_token[name,]
        self._counters: Counters | None = None
        """As last sampled, if the server counts its cached tokens."""
        self._predicted = Ratio()
        """The prefix index's totals, as last sampled."""

    def count(self, outcome: Outcome) -> None:
        self._families.requests[self._name, outcome].value += 1
        if (failed := _FAILED.get(outcome)) is not None:
            self.traffic.failures.add(failed, 1)

    def measure(self, response: Response, *, streamed: bool) -> None:
        if response.ended_at is not None:
            self._duration.observe(seconds := response.ended_at - response.routed_at)
            self.traffic.duration.observe(seconds)
        if streamed and response.first_chunk_at is not None:
            self._first_token.observe(seconds := response.first_chunk_at - response.routed_at)
            self.traffic.first_token.observe(seconds)
        usage = response.usage
        if self._counters is None and usage and usage.prompt_tokens and usage.cached_tokens is not None:
            self._add_tokens(usage.cached_tokens, usage.prompt_tokens)

    def read_counters(self, now: Counters) -> None:
        if now.prompt_tokens is None or now.cached_tokens is None:
            return
        before, self._counters = self._counters or now, now
        prompt, cached = (
            now.prompt_tokens - (before.prompt_tokens or 0),
            now.cached_tokens - (before.cached_tokens or 0),
        )
        if prompt >= 0 and cached >= 0:  # Otherwise the server has restarted.
            self._add_tokens(cached, prompt)

    def read_predictions(self, totals: Ratio) -> None:
        before, self._predicted = self._predicted, totals
        if totals.whole > before.whole:
            self.traffic.predicted_hits.add(totals.part - before.part, totals.whole - before.whole)

    def _add_tokens(self, cached: float, prompt: float) -> None:
        self._families.prompt_tokens[self._name,].add(prompt)
        self._families.cached_tokens[self._name,].add(cached)
        self.traffic.cache_hits.add(cached, prompt)


def learned_speeds(director: Director) -> Mapping[Endpoint, Speed]:
    """What the config's fleet model has learned, if it has one."""
    model = next((plugin for plugin in director.plugins.all if isinstance(plugin, Forecaster)), None)
    if model is None:
        return {}
    learned = ((each, speed) for each in director.pool.endpoints if (speed := model.speed(each)))
    return director.hooks.optional("Forecaster", model, lambda: dict(learned)) or {}


class EndpointMetrics:
    def __init__(self, director: Director) -> None:
        self._director, self._pool = director, director.pool
        metrics = director.context.metrics
        self._families = _Families(metrics)
        self._series = Slot(self._new_series)
        metrics.gauge("epp_endpoint_health", "0 is healthy, 1 suspect, and 2 ejected or asleep.", self._healths, LABELS)
        metrics.gauge("epp_endpoint_relative_speed", "Learned speed: 1 is typical.", self._relative_speeds, LABELS)
        self._pool.on_removed.append(self._forget)

    def on_routed(self, exchange: Exchange) -> None:
        pass

    def on_closed(self, exchange: Exchange) -> None:
        response, request = exchange.response, exchange.request
        if response is None:
            return
        if (picked := response.result.endpoint) is not response.endpoint:
            self._series[picked].count(Outcome.FELL_BACK)
        series, outcome = self._series[response.endpoint], response.outcome
        series.count(outcome)
        if outcome is Outcome.SUCCEEDED and request.does_inference:
            series.measure(response, streamed=request.stream)

    def traffic(self, endpoint: Endpoint) -> Traffic:
        return self._series[endpoint].traffic

    def sample(self, elapsed: float) -> None:
        """Ages the recent figures by `elapsed` seconds, and takes in what the servers have counted meanwhile."""
        counters = self._director.context.metrics.counters
        expected, sent = (counters[name].series if name in counters else {} for name in _PREDICTIONS)
        for endpoint in self._pool.endpoints:
            series, labels = self._series[endpoint], (endpoint.name,)
            series.traffic.fade(elapsed)
            if labels in expected and labels in sent:
                series.read_predictions(Ratio(expected[labels].value, sent[labels].value))
            if endpoint.metrics is not None:
                series.read_counters(endpoint.metrics.counters)

    def _new_series(self, endpoint: Endpoint) -> _Series:
        """An endpoint that has left the pool may still finish requests, which count where no page shows them."""
        is_member = self._pool.by_address.get(endpoint.address) is endpoint
        return _Series(self._families if is_member else _Families(MetricSet()), endpoint.name)

    def _healths(self) -> list[tuple[LabelValues, float]]:
        return [((endpoint.name,), int(endpoint.health)) for endpoint in self._pool.endpoints]

    def _relative_speeds(self) -> list[tuple[LabelValues, float]]:
        return [((endpoint.name,), speed.relative) for endpoint, speed in learned_speeds(self._director).items()]

    def _forget(self, endpoint: Endpoint) -> None:
        self._series.pop(endpoint)
        self._families.drop(endpoint.name)
