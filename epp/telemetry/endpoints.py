"""Each endpoint's latency, errors, cache hits, health and learned speed. A pod's series leave with it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from epp.api.endpoint import Counters, Endpoint
from epp.api.forecast import Forecaster, Speed
from epp.api.metrics import Family, LabelValues
from epp.api.placement import Outcome
from epp.api.response import Response
from epp.api.slot import Slot
from epp.requestcontrol.director import Director
from epp.requestcontrol.exchange import Exchange
from epp.telemetry.recent import Fading, Latency, Ratio

SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)
"""Few, since a pool may have a thousand endpoints."""
LABELS = ("endpoint_name",)


@dataclass(slots=True)
class Traffic(Fading):
    """What an endpoint has done lately. Times run from the pick, so they leave out the picker's own queue."""

    duration: Latency = field(default_factory=Latency)
    first_token: Latency = field(default_factory=Latency)
    failures: Ratio = field(default_factory=Ratio)
    cache_hits: Ratio = field(default_factory=Ratio)


class EndpointMetrics:
    def __init__(self, director: Director) -> None:
        self._director, self._pool = director, director.pool
        self.traffic = Slot(lambda _: Traffic())
        self._counters: Slot[Counters] = Slot()
        """As last sampled, where the server counts its cached tokens."""
        metrics = director.context.metrics
        self._requests = metrics.counter(
            "epp_endpoint_requests_total", "Requests that each endpoint got, by how they ended.", (*LABELS, "outcome")
        )
        self._duration = metrics.histogram(
            "epp_endpoint_request_duration_seconds", "From the pick to the end of a good response.", SECONDS, LABELS
        )
        self._first_token = metrics.histogram(
            "epp_endpoint_ttft_seconds", "From the pick to a good stream's first chunk.", SECONDS, LABELS
        )
        self._prompt_tokens = metrics.counter(
            "epp_endpoint_prompt_tokens_total", "Prompt tokens, where the server also reports cache hits.", LABELS
        )
        self._cached_tokens = metrics.counter(
            "epp_endpoint_cached_tokens_total", "Prompt tokens that the server found in its cache.", LABELS
        )
        metrics.gauge("epp_endpoint_health", "0 is healthy, 1 suspect, and 2 ejected or asleep.", self._healths, LABELS)
        metrics.gauge("epp_endpoint_relative_speed", "Learned speed: 1 is typical.", self._relative_speeds, LABELS)
        self._pool.on_removed.append(self._forget)

    def on_routed(self, exchange: Exchange) -> None:
        pass

    def on_closed(self, exchange: Exchange) -> None:
        response = exchange.response
        if response is None:
            return
        if (picked := response.result.endpoint) is not response.endpoint:
            self._count(picked, Outcome.FELL_BACK)
        outcome = response.outcome
        if self._count(response.endpoint, outcome) and outcome is Outcome.SUCCEEDED and exchange.request.does_inference:
            self._measure(response, streamed=exchange.request.stream)

    def sample(self, elapsed: float) -> None:
        """Ages the recent figures by `elapsed` seconds, and takes in what the servers have counted meanwhile."""
        for endpoint in self._pool.endpoints:
            self.traffic[endpoint].fade(elapsed)
            now, before = endpoint.metrics and endpoint.metrics.counters, self._counters.get(endpoint)
            if not now or now.prompt_tokens is None or now.cached_tokens is None:
                continue
            self._counters[endpoint] = now
            if before is not None:
                prompt = now.prompt_tokens - (before.prompt_tokens or 0)
                cached = now.cached_tokens - (before.cached_tokens or 0)
                if prompt >= 0 and cached >= 0:  # Otherwise the server has restarted.
                    self._add_tokens(endpoint, cached, prompt)

    def speeds(self) -> Mapping[Endpoint, Speed]:
        """What the config's fleet model has learned, if it has one."""
        director = self._director
        model = next((plugin for plugin in director.plugins.all if isinstance(plugin, Forecaster)), None)
        if model is None:
            return {}
        learned = ((each, speed) for each in self._pool.endpoints if (speed := model.speed(each)))
        return director.hooks.optional("Forecaster", model, lambda: dict(learned)) or {}

    def _count(self, endpoint: Endpoint, outcome: Outcome) -> bool:
        """False for an endpoint that has left the pool, and must get no series again."""
        if self._pool.by_address.get(endpoint.address) is not endpoint:
            return False
        self._requests[endpoint.name, outcome].value += 1
        if outcome in (Outcome.SUCCEEDED, Outcome.SERVER_ERROR, Outcome.FELL_BACK):
            self.traffic[endpoint].failures.add(outcome is not Outcome.SUCCEEDED, 1)
        return True

    def _measure(self, response: Response, *, streamed: bool) -> None:
        endpoint, usage = response.endpoint, response.usage
        traffic, labels = self.traffic[endpoint], (endpoint.name,)
        if response.ended_at is not None:
            self._duration[labels].observe(seconds := response.ended_at - response.routed_at)
            traffic.duration.observe(seconds)
        if streamed and response.first_chunk_at is not None:
            self._first_token[labels].observe(seconds := response.first_chunk_at - response.routed_at)
            traffic.first_token.observe(seconds)
        if usage and usage.prompt_tokens and usage.cached_tokens is not None and not self._counters.get(endpoint):
            self._add_tokens(endpoint, usage.cached_tokens, usage.prompt_tokens)

    def _add_tokens(self, endpoint: Endpoint, cached: float, prompt: float) -> None:
        self._prompt_tokens[endpoint.name,].add(prompt)
        self._cached_tokens[endpoint.name,].add(cached)
        self.traffic[endpoint].cache_hits.add(cached, prompt)

    def _healths(self) -> list[tuple[LabelValues, float]]:
        return [((endpoint.name,), int(endpoint.health)) for endpoint in self._pool.endpoints]

    def _relative_speeds(self) -> list[tuple[LabelValues, float]]:
        return [((endpoint.name,), speed.relative) for endpoint, speed in self.speeds().items()]

    def _forget(self, endpoint: Endpoint) -> None:
        for outcome in Outcome:
            self._requests.series.pop((endpoint.name, outcome), None)
        families: list[Family[Any]] = [self._duration, self._first_token, self._prompt_tokens, self._cached_tokens]
        for family in families:
            family.series.pop((endpoint.name,), None)
