"""Modelled pods, as a picker sees them: members of a pool, with metrics pages."""

from collections.abc import Sequence
from ipaddress import IPv4Address

from epp.api.endpoint import Endpoint, ServerMetrics
from epp.datalayer.scraping.backoff import IdleBackoff
from epp.simulation.engine import Engine, EngineSpec
from epp.simulation.workloads import BLOCK_TOKENS
from epp.state.pool import Pool

_REPORTED_BLOCK_TOKENS = 16


class Fleet:
    def __init__(self, specs: Sequence[EngineSpec], pool: Pool, idle: float, tick: float) -> None:
        self._pool = pool
        self.engines = {_endpoint(n): Engine(spec, block_tokens=BLOCK_TOKENS) for n, spec in enumerate(specs)}
        self._backoffs = {endpoint: IdleBackoff(endpoint, n, idle, tick) for n, endpoint in enumerate(self.engines)}
        self._under_pressure = False
        pool.on_pressure.append(self._note_pressure)
        pool.replace(self.engines)

    def scrape(self, now: float) -> None:
        """Reads the pods that the picker's scraper would."""
        under_pressure, self._under_pressure = self._under_pressure, False
        for endpoint, backoff in self._backoffs.items():
            if under_pressure:
                backoff.reset()
            if not backoff.is_idle(now):
                self._pool.record_metrics(endpoint, _page(self.engines[endpoint]), now)
                backoff.saw_page(now)

    def _note_pressure(self) -> None:
        self._under_pressure = True


def _page(engine: Engine) -> ServerMetrics:
    counters = engine.counters()
    return ServerMetrics(
        waiting=engine.waiting,
        running=engine.running,
        kv_cache_usage=engine.kv_cache_usage,
        block_size=_REPORTED_BLOCK_TOKENS,
        block_count=engine.spec.kv_tokens // _REPORTED_BLOCK_TOKENS,
        extra={
            "steps_total": counters.steps,
            "prompt_tokens_total": counters.prompt_tokens,
            "prefix_hit_tokens_total": counters.prefix_hit_tokens,
            "generation_tokens_total": counters.generation_tokens,
        },
    )


def _endpoint(number: int) -> Endpoint:
    name = f"pod-{number}"
    return Endpoint(name=name, pod=name, host=str(IPv4Address("127.2.0.1") + number), port=8000, engine="vllm")
