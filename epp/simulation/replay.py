"""Plays arrivals through the real Director and plugins to a modelled fleet, in virtual time."""

import asyncio
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random

from epp.api.context import Context
from epp.api.errors import Reject
from epp.api.request import BYTES_PER_TOKEN
from epp.config.build import build_director
from epp.config.schema import PickerConfig
from epp.datalayer.scraping.backoff import INTERVAL_SECONDS, QUIET_PAGES, STALE_SECONDS, idle_interval
from epp.datalayer.sources.metrics import MetricsSource
from epp.requestcontrol.exchange import Exchange
from epp.simulation.engine import EngineSpec, Job
from epp.simulation.fleet import Fleet
from epp.simulation.results import Outcome, Served
from epp.simulation.virtual_time import VirtualTimeLoop
from epp.simulation.wire import REQUEST_HEADERS, RESPONSE_HEADERS, TOKEN_EVENT, last_events, request_body
from epp.simulation.workloads import Arrival
from epp.state.pool import Pool

_LONGEST_UNSCRAPED = 1.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Scenario:
    arrivals: Sequence[Arrival]
    pods: Sequence[EngineSpec]
    seed: int = 0
    response_bodies: bool = True
    scrape_interval: float | None = None
    """A steady interval, as --refresh-metrics-interval gives. None leaves the pace to the config and the picker."""


def replay(scenario: Scenario, config: PickerConfig, on_progress: Callable[[int], None] = lambda _: None) -> Outcome:
    """`on_progress` is told how many requests have ended."""

    async def run() -> Outcome:
        return await _Replay(scenario, config, on_progress).run()

    with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
        return runner.run(run())


class _Replay:
    def __init__(self, scenario: Scenario, config: PickerConfig, on_progress: Callable[[int], None]) -> None:
        self._scenario = scenario
        self._on_progress = on_progress
        self._loop = asyncio.get_running_loop()
        pool = Pool("simulated")
        self._director = build_director(config, pool, Context(pool, self._loop.time, Random(scenario.seed)))
        plugins = self._director.plugins.all
        configured = next((plugin.params.interval for plugin in plugins if isinstance(plugin, MetricsSource)), 0)
        steady = configured or scenario.scrape_interval
        self._interval = steady or INTERVAL_SECONDS
        idle = 0.0 if steady else idle_interval(STALE_SECONDS, plugins)
        self._lead = idle and idle + QUIET_PAGES * self._interval
        """How long before a request the scrapes of an idle fleet start to bear on it."""
        self._longest_unscraped = 0 if idle else _LONGEST_UNSCRAPED  # Each page bears on when the next is read.
        self._fleet = Fleet(scenario.pods, pool, idle, self._interval)
        self._pod_numbers = {endpoint: number for number, endpoint in enumerate(self._fleet.engines)}
        self._outcome = Outcome(pods=len(scenario.pods))
        self._finished: asyncio.Future[None] = self._loop.create_future()
        self._arrived = self._queued = self._ended = 0
        self._tick = 0
        self._scrape_timer: asyncio.TimerHandle | None = None

    async def run(self) -> Outcome:
        self._loop.set_exception_handler(self._on_crash)
        jobs = [asyncio.create_task(plugin.run()) for plugin in self._director.plugins.background]
        self._scrape(0)
        self._loop.call_at(self._scenario.arrivals[0].at, self._arrive)
        await self._finished
        for job in jobs:
            job.cancel()
        failures = self._director.context.metrics.counters["epp_plugin_errors_total"]
        self._outcome.plugin_errors = int(sum(count.value for count in failures.series.values()))
        return self._outcome

    def _on_crash(self, loop: asyncio.AbstractEventLoop, details: dict[str, object]) -> None:
        """A callback that raised has lost its request, so the run would never end."""
        if not self._finished.done() and isinstance(error := details.get("exception"), Exception):
            self._finished.set_exception(error)

    def _scrape(self, tick: int) -> None:
        self._tick = tick
        self._fleet.scrape(self._loop.time())
        self._plan_scrape()

    def _plan_scrape(self) -> None:
        """Scrapes fall on a fixed grid. Those that a later one would replace before any decision are left out."""
        scenario, interval, tick = self._scenario, self._interval, self._tick + 1
        if not self._queued:
            due = self._loop.time() + self._longest_unscraped
            if self._arrived < len(scenario.arrivals):
                upcoming = scenario.arrivals[self._arrived].at - self._lead
                due = min(due, upcoming) if self._ended < self._arrived else upcoming
            tick = max(tick, math.floor(due / interval))
        tick = max(tick, math.floor(self._loop.time() / interval))
        timer = self._scrape_timer
        if timer is None or timer.when() != tick * interval:
            if timer is not None:
                timer.cancel()
            self._scrape_timer = self._loop.call_at(tick * interval, self._scrape, tick)

    def _arrive(self) -> None:
        arrivals, number = self._scenario.arrivals, self._arrived
        arrival = arrivals[number]
        self._arrived += 1
        if self._arrived < len(arrivals):
            self._loop.call_at(arrivals[self._arrived].at, self._arrive)
        exchange = self._director.open({**REQUEST_HEADERS, "x-request-id": str(number)})
        try:
            if arrival.prompt_tokens > self._director.context.limits.body_bytes // BYTES_PER_TOKEN:
                raise Reject("the body is too large", 413)
            waiting = self._director.route(exchange, request_body(arrival, number))
        except Reject as refusal:
            self._refuse(exchange, refusal)
        else:
            if waiting is None:
                self._forward(exchange, arrival)
            else:
                self._queued += 1
                waiting.add_done_callback(partial(self._after_waiting, exchange, arrival))
        self._plan_scrape()

    def _after_waiting(self, exchange: Exchange, arrival: Arrival, waiting: asyncio.Task[None]) -> None:
        self._queued -= 1
        if waiting.cancelled():
            return
        try:
            waiting.result()
        except Reject as refusal:
            self._refuse(exchange, refusal)
        else:
            self._forward(exchange, arrival)

    def _forward(self, exchange: Exchange, arrival: Arrival) -> None:
        assert exchange.response is not None
        request, responses, bodies = exchange.request, self._director.responses, self._sees_bodies(exchange)
        request.body, request.prompt, request.raw_fields = b"", b"", {}
        job = Job(
            prompt_tokens=max(1, arrival.prompt_tokens),
            output_tokens=max(1, arrival.output_tokens),
            blocks=arrival.blocks,
            on_progress=partial(self._on_tokens, exchange),
        )
        try:
            self._fleet.engines[exchange.response.endpoint].submit(job)
        except ValueError:
            responses.headers(exchange, {":status": "400"}, bodies_on=bodies)
            self._outcome.refused += 1
            self._end(exchange)
        else:
            responses.headers(exchange, dict(RESPONSE_HEADERS), bodies_on=bodies)  # A stream's headers come at once.

    def _sees_bodies(self, exchange: Exchange) -> bool:
        return self._scenario.response_bodies or self._director.responses.needs_chunks(exchange)

    def _on_tokens(self, exchange: Exchange, job: Job) -> None:
        response = exchange.response
        assert response is not None
        if exchange.bodies_on:
            if response.first_chunk_at is None:
                self._director.responses.chunk(exchange, TOKEN_EVENT, False)
            if job.done:
                response.chunks = job.output_tokens  # The events in between are counted, but not played.
                self._director.responses.chunk(exchange, last_events(job), True)
        if job.done:
            times = exchange.request.received_at, response.routed_at, job.first_token_at, self._loop.time()
            pod = self._pod_numbers[response.endpoint]
            self._outcome.served.append(Served(pod, *times, job.prompt_tokens, job.cached_tokens))
            self._end(exchange)

    def _refuse(self, exchange: Exchange, refusal: Reject) -> None:
        exchange.refusal = refusal
        self._outcome.refused += 1
        self._end(exchange)

    def _end(self, exchange: Exchange) -> None:
        self._director.close(exchange, aborted=exchange.refusal is not None)
        self._ended += 1
        self._on_progress(self._ended)
        if self._ended == len(self._scenario.arrivals):
            self._finished.set_result(None)
