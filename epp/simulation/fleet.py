"""Modelled pods, as the pickers see them: members of a pool, with metrics pages.

Scrapes fall on a fixed grid, and nearly all are replaced before anything looks at them. So none is made until it
matters: just before a decision, or before the pod changes, it is read as of the last tick.
"""

import asyncio
import math
from collections.abc import Sequence
from ipaddress import IPv4Address

from epp.api.endpoint import Endpoint, ServerMetrics
from epp.api.slot import Slot
from epp.datalayer.scraping.backoff import QUIET_CACHE_USAGE, QUIET_PAGES, IdleBackoff
from epp.requestcontrol.admission import ROLE_LABEL
from epp.simulation.engine import Engine
from epp.simulation.scenario import Scenario
from epp.state.pool import Pool

_REPORTED_BLOCK_TOKENS = 16


class Pod:
    """An engine, and each replica's endpoint for it. A quiet pod may go unread for `idle` seconds."""

    def __init__(self, number: int, scenario: Scenario, pools: Sequence[Pool], interval: float, idle: float) -> None:
        self.number = number
        seed = f"{scenario.seed}/{number}"
        block_tokens = scenario.arrivals[0].block_tokens
        self.engine = Engine(scenario.pods[number], block_tokens=block_tokens, seed=seed, before_change=self.catch_up)
        self.endpoints = [_endpoint(number, scenario.prefill_pods) for _ in pools]
        self._readers = [
            (pool, endpoint, IdleBackoff(endpoint, number, idle, interval) if idle else None)
            for pool, endpoint in zip(pools, self.endpoints, strict=True)
        ]
        self._interval = interval
        self._ticks_that_matter = math.ceil(idle / interval) + QUIET_PAGES + 1 if idle else 1
        """Each page of a quiet pod bears on when the next is read."""
        self._now = asyncio.get_running_loop().time
        self._next_tick = 0
        for pool, endpoint, backoff in self._readers:
            POD[endpoint] = self
            if backoff is not None:
                pool.on_pressure.append(backoff.reset)

    def catch_up(self) -> None:
        """Makes the scrapes that have fallen due."""
        last = int(self._now() / self._interval + 1e-6)
        if last < self._next_tick:
            return
        engine = self.engine
        is_busy = engine.waiting or engine.kv_cache_usage >= QUIET_CACHE_USAGE
        first = last if is_busy else max(self._next_tick, last + 1 - self._ticks_that_matter)
        self._next_tick = last + 1
        for tick in range(first, last + 1):
            at, page = tick * self._interval, None
            for pool, endpoint, backoff in self._readers:
                if backoff is None or not backoff.is_idle(at):
                    page = page or self._page(at)
                    pool.record_metrics(endpoint, page, at)
                    if backoff is not None:
                        backoff.saw_page(at)

    def _page(self, at: float) -> ServerMetrics:
        engine = self.engine
        counters = engine.counters(at)
        extra: dict[str, float] = {
            "prompt_tokens_total": counters.prompt_tokens,
            "prefix_hit_tokens_total": counters.prefix_hit_tokens,
            "generation_tokens_total": counters.generation_tokens,
        }
        if engine.spec.counts_steps:
            extra["steps_total"] = counters.steps
        return ServerMetrics(
            waiting=engine.waiting,
            running=engine.running,
            kv_cache_usage=engine.kv_cache_usage,
            block_size=_REPORTED_BLOCK_TOKENS,
            block_count=engine.spec.kv_tokens // _REPORTED_BLOCK_TOKENS,
            extra=extra,
        )


POD: Slot[Pod] = Slot()
"""What is behind an endpoint."""


def _endpoint(number: int, prefill_pods: int) -> Endpoint:
    name, host = f"pod-{number}", str(IPv4Address("127.2.0.1") + number)
    labels = {ROLE_LABEL: "prefill" if number < prefill_pods else "decode"} if prefill_pods else {}
    return Endpoint(name=name, pod=name, host=host, port=8000, labels=labels, engine="vllm")
