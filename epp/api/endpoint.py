"""One port of one model-server pod, and what is known about it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Self, overload

from epp.api.engines import ORDINARY, TRAITS, EngineTraits


@dataclass(frozen=True, slots=True, kw_only=True)
class Counters:
    """A server's totals since it started, with one meaning on every engine. None means that it has no such count."""

    prompt_tokens: float | None = None
    """All prompt tokens, whether they were computed or found in the cache."""
    computed_tokens: float | None = None
    """The prompt tokens that were not in the cache."""
    cached_tokens: float | None = None
    """The prompt tokens that were."""
    output_tokens: float | None = None
    steps: float | None = None
    """Forward passes."""

    @classmethod
    def from_extra(cls, extra: Mapping[str, float]) -> Self:
        """From the keys under which `ServerMetrics.extra` holds the same counts."""
        prompt, cached = extra.get("prompt_tokens_total"), extra.get("prefix_hit_tokens_total")
        return cls(
            prompt_tokens=prompt,
            computed_tokens=None if prompt is None else prompt - (cached or 0),
            cached_tokens=cached,
            output_tokens=extra.get("generation_tokens_total"),
            steps=extra.get("steps_total"),
        )


_NO_COUNTERS = Counters()


@dataclass(frozen=True, slots=True, kw_only=True)
class ServerMetrics:
    """One reading of a server's metrics page. None means that its engine does not report the figure."""

    waiting: float | None = None
    running: float | None = None
    kv_cache_usage: float | None = None
    block_size: int | None = None
    block_count: int | None = None
    max_adapters: int = 0
    running_adapters: frozenset[str] = frozenset()
    waiting_adapters: frozenset[str] = frozenset()
    extra: Mapping[str, float] = field(default_factory=dict)
    """Further series, by the key that the engine mapping gives them."""
    counters: Counters = _NO_COUNTERS
    """Experimental. If they are not given, they are taken from `extra`."""
    base_model: str = ""
    """Experimental: the model that the page says it serves, as opposed to the adapters."""
    started_at: float | None = None
    """Experimental: when the server's process started, in seconds since 1970."""
    asleep: bool = False
    """Experimental: the server is in sleep mode, and holds any request until it is woken."""

    def __post_init__(self) -> None:
        if self.counters is _NO_COUNTERS and self.extra:
            object.__setattr__(self, "counters", Counters.from_extra(self.extra))


@dataclass(frozen=True, slots=True)
class TensorSpec:
    name: str
    datatype: str
    shape: tuple[int, ...]
    """Batch dimension included; -1 is any size."""
    optional: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelInfo:
    """A model that is loaded and ready on an endpoint. Empty values mean that the server does not say."""

    versions: frozenset[str] = frozenset()
    inputs: tuple[TensorSpec, ...] = ()
    batch_size: int = 0
    batch_window: float = 0.0


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


_ASSUMED_CONCURRENCY = 100


class Health(IntEnum):
    """Whether an endpoint should get requests. One in worse health is picked only if no better one could serve."""

    HEALTHY = 0
    SUSPECT = 1
    """It has been failing, and gets only the requests that test it."""
    EJECTED = 2
    """It is known not to work."""


class _HealthFlag:
    """One value of `Endpoint.health`, seen as a boolean field."""

    def __init__(self, value: Health) -> None:
        self._value = value

    @overload
    def __get__(self, endpoint: None, owner: type) -> None: ...
    @overload
    def __get__(self, endpoint: "Endpoint", owner: type) -> bool: ...
    def __get__(self, endpoint: "Endpoint | None", owner: type) -> bool | None:
        """On the class it gives the field's default, None, which leaves `health` as it was given."""
        return None if endpoint is None else endpoint.health is self._value

    def __set__(self, endpoint: "Endpoint", is_so: bool | None) -> None:
        if is_so:
            endpoint.health = max(endpoint.health, self._value)
        elif is_so is not None and endpoint.health is self._value:
            endpoint.health = Health.HEALTHY


@dataclass(eq=False, kw_only=True)
class Endpoint:
    """One port of one pod. Plugins read it and never write it. A pod that leaves and comes back is a new Endpoint."""

    name: str
    """Unique in the pool."""
    host: str
    """An IP address."""
    port: int
    """The port that serves requests."""
    namespace: str = "default"
    """The pod's Kubernetes namespace."""
    pod: str = ""
    """The pod's name. A pod with several ports is several endpoints."""
    hostname: str = ""
    """Experimental: the pod's `spec.hostname`, if it has one."""
    node_host: str = ""
    """Experimental: the IP address of the pod's node, where Kubernetes gives it."""
    labels: Mapping[str, str] = field(default_factory=dict)
    """The pod's labels."""
    address: str = field(init=False)
    """`host:port`, as the gateway gets it."""

    in_flight: int = 0
    """Requests booked here and not yet finished, by this picker and by the replicas that it shares state with."""
    in_flight_of_peers: int = 0
    """Experimental: how many of those the other replicas booked."""
    metrics: ServerMetrics | None = None
    """The latest scrape, or None while there is no fresh one."""
    scraped_at: float | None = None
    """When its metrics were last read, on the `Context.now` clock."""
    scrape_error: str = ""
    """Experimental: why the latest scrape failed, if it did. Never having had a metrics page is no failure."""
    health: Health = Health.HEALTHY
    """Experimental: the worst that anything has reported with `Context.report_health`."""
    ejected: _HealthFlag = _HealthFlag(Health.EJECTED)
    """Found to be failing. It is picked only as a probe, or when no other endpoint could serve a request."""
    suspect: _HealthFlag = _HealthFlag(Health.SUSPECT)
    """Experimental: failing often, and given only a small share of requests until it is ejected or cleared."""
    engine: str = ""
    """`vllm`, `sglang`, `triton` and so on; empty until it is known."""
    models: Mapping[str, ModelInfo] | None = None
    """The models that are ready here, or None when the list cannot be read."""
    loading_models: frozenset[str] = frozenset()
    """Experimental: the models that the server is still loading."""

    _concurrency: float | None = field(default=None, repr=False)
    _queue_seen_at: float = field(default=-math.inf, repr=False)
    _in_flight_at_scrape: int = field(default=0, repr=False)
    _slots: dict[Any, Any] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        self.address = join_address(self.host, self.port)

    @property
    def traits(self) -> EngineTraits:
        """Experimental: what is particular to its engine."""
        return TRAITS.get(self.engine, ORDINARY)

    @property
    def booked_since_scrape(self) -> int:
        """How far the in-flight count has risen above what the latest scrape could have seen."""
        return max(0, self.in_flight - self._in_flight_at_scrape)

    @property
    def waiting(self) -> float:
        """The server's queue, counting what was booked since it was read. Without metrics, the in-flight count."""
        metrics = self.metrics
        if metrics is None or metrics.waiting is None:
            return self.in_flight
        return metrics.waiting + self.booked_since_scrape

    @property
    def queued(self) -> float:
        """Experimental: like `waiting`, but what was booked since the scrape counts only past what the server can run.

        It can run as many requests as it did when it last had a queue. If it has had none lately, it is taken to run
        100, or a quarter more than it is running.
        """
        metrics = self.metrics
        if metrics is None or metrics.waiting is None or metrics.waiting:
            return self.waiting
        running = metrics.running or 0
        can_run = max(_ASSUMED_CONCURRENCY, 1.25 * running) if self._concurrency is None else self._concurrency
        return max(0.0, running + self.booked_since_scrape - can_run)

    @property
    def load(self) -> float:
        """Requests in flight, plus those that the server reports and that we did not send or cannot see."""
        metrics = self.metrics
        if metrics is None:
            return self.in_flight
        unseen = (metrics.waiting or 0) + (metrics.running or 0) - self._in_flight_at_scrape
        return self.in_flight + unseen if unseen > 0 else self.in_flight
