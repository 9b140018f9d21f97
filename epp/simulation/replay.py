"""Plays a scenario through the real Director and plugins to a modelled fleet, in virtual time."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from random import Random

from epp.api.context import Context
from epp.api.errors import Reject
from epp.api.request import BYTES_PER_TOKEN
from epp.config.build import build_director
from epp.config.schema import PickerConfig
from epp.datalayer.scraping.backoff import INTERVAL_SECONDS, STALE_SECONDS, idle_interval
from epp.datalayer.sources.metrics import MetricsSource
from epp.requestcontrol.director import Director
from epp.requestcontrol.exchange import Exchange
from epp.simulation import wire
from epp.simulation.clients import Clients, Turn
from epp.simulation.engine import Job
from epp.simulation.fleet import POD, Pod
from epp.simulation.gaps import has_no_input, not_modelled
from epp.simulation.replicas import SharedState
from epp.simulation.results import Outcome, Served
from epp.simulation.scenario import Scenario
from epp.simulation.virtual_time import VirtualTimeLoop
from epp.state.objectives import Objectives
from epp.state.pool import Pool

_LONGEST_UNSCRAPED = 1.0
"""While requests run and none is queued. It bounds what a plugin sees from a timer of its own."""


def replay(
    scenario: Scenario,
    config: PickerConfig,
    on_progress: Callable[[int], None] = lambda _: None,
    most_misses: float = math.inf,
) -> Outcome:
    """`on_progress` is told how many requests have ended. The run stops once over `most_misses` have missed the SLO."""

    async def run() -> Outcome:
        return await _Replay(scenario, config, on_progress, most_misses).run()

    with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
        return runner.run(run())


@dataclass(eq=False, slots=True)
class _Call:
    """One request on its way."""

    turn: Turn
    director: Director
    exchange: Exchange
    jobs: list[tuple[Pod, Job]] = field(default_factory=list)
    """A prefill pod's comes first."""


class _Replay:
    def __init__(
        self, scenario: Scenario, config: PickerConfig, on_progress: Callable[[int], None], most_misses: float
    ) -> None:
        self._scenario, self._on_progress, self._misses_left = scenario, on_progress, most_misses
        self._loop = asyncio.get_running_loop()
        self._directors = [self._build_replica(config, number) for number in range(scenario.replicas)]
        self._random = Random(scenario.seed)
        plugins, pools = self._directors[0].plugins.all, [director.pool for director in self._directors]
        configured = next((plugin.params.interval for plugin in plugins if isinstance(plugin, MetricsSource)), 0)
        steady = configured or scenario.scrape_interval
        self._interval = steady or INTERVAL_SECONDS
        idle = 0.0 if steady else idle_interval(STALE_SECONDS, plugins)
        self._pods = [Pod(number, scenario, pools, self._interval, idle) for number in range(len(scenario.pods))]
        for number, pool in enumerate(pools):
            pool.replace(pod.endpoints[number] for pod in self._pods)
        shares = scenario.replicas > 1 and scenario.shared_state
        self._share = SharedState(self._directors, self._catch_up).wake if shares else lambda: None
        self._clients = Clients(scenario, self._arrive)
        self._outcome = Outcome(pods=len(self._pods), slo=scenario.slo, not_modelled=not_modelled(plugins, scenario))
        self._finished: asyncio.Future[None] = self._loop.create_future()
        self._arrived = self._queued = self._ended = 0
        self._scrape_timer: asyncio.TimerHandle | None = None

    def _build_replica(self, config: PickerConfig, number: int) -> Director:
        scenario, pool, objectives = self._scenario, Pool("simulated"), Objectives()
        objectives.priorities = {str(arrival.priority): arrival.priority for arrival in scenario.arrivals}
        context = Context(pool, self._loop.time, Random(scenario.seed + (number << 32)))
        return build_director(config, pool, context, objectives)

    async def run(self) -> Outcome:
        self._loop.set_exception_handler(self._on_crash)
        plugins = [plugin for director in self._directors for plugin in director.plugins.background]
        jobs = [asyncio.create_task(plugin.run()) for plugin in plugins if not has_no_input(plugin)]
        self._clients.start()
        await self._finished
        for job in jobs:
            job.cancel()
        for director in self._directors:
            failures = director.context.metrics.counters["epp_plugin_errors_total"]
            self._outcome.plugin_errors += int(sum(count.value for count in failures.series.values()))
        return self._outcome

    def _on_crash(self, loop: asyncio.AbstractEventLoop, details: dict[str, object]) -> None:
        """A callback that raised has lost its request, so the run would never end."""
        if not self._finished.done() and isinstance(error := details.get("exception"), Exception):
            self._finished.set_exception(error)

    def _catch_up(self) -> None:
        for pod in self._pods:
            pod.catch_up()

    def _scrape(self) -> None:
        self._scrape_timer = None
        self._catch_up()
        self._plan_scrape()

    def _plan_scrape(self) -> None:
        """Any page may release a queued request, so none is put off while there is one."""
        due = self._loop.time() + (0 if self._queued else _LONGEST_UNSCRAPED)
        due, timer = (int(due / self._interval + 1e-6) + 1) * self._interval, self._scrape_timer
        if self._ended < self._arrived and (timer is None or due < timer.when()):
            if timer is not None:
                timer.cancel()
            self._scrape_timer = self._loop.call_at(due, self._scrape)

    def _arrive(self, turn: Turn) -> None:
        self._catch_up()
        arrival, number, director = turn.arrival, self._arrived, self._random.choice(self._directors)
        self._arrived += 1
        call = _Call(turn, director, director.open(wire.request_headers(turn, number, self._scenario.slo)))
        wire.ARRIVAL[call.exchange.request] = arrival
        call.exchange.interrupt = partial(self._evict, call)
        try:
            if arrival.prompt_tokens > director.context.limits.body_bytes // BYTES_PER_TOKEN:
                raise Reject("the body is too large", 413)
            waiting = director.route(call.exchange, wire.request_body(arrival, number))
        except Reject as refusal:
            self._refuse(call, refusal)
        else:
            if waiting is None:
                self._forward(call)
            else:
                self._queued += 1
                waiting.add_done_callback(partial(self._after_waiting, call))
        self._plan_scrape()

    def _after_waiting(self, call: _Call, waiting: asyncio.Task[None]) -> None:
        self._queued -= 1
        if waiting.cancelled() or call.exchange.closed:
            return
        try:
            waiting.result()
        except Reject as refusal:
            self._refuse(call, refusal)
        else:
            self._forward(call)

    def _forward(self, call: _Call) -> None:
        """As the decode pod's sidecar does: first to the prefill pod, if the picker named one, for one token."""
        request = call.exchange.request
        request._release_body()
        self._share()
        if prefiller := call.director.pool.by_address.get(request.headers.get("x-prefiller-host-port", "")):
            self._submit(call, POD[prefiller], 1, lambda _: self._decode(call))
        else:
            self._decode(call)

    def _decode(self, call: _Call) -> None:
        exchange = call.exchange
        assert exchange.response is not None
        pod, output_tokens = POD[exchange.response.endpoint], max(1, call.turn.arrival.output_tokens)
        if self._submit(call, pod, output_tokens, partial(self._on_tokens, call)):
            self._respond(call, dict(wire.RESPONSE_HEADERS))  # A stream's headers come at once.
            changes = exchange.response._header_changes
            call.turn.session.echoed.update({name: value for name, value in changes.items() if value})

    def _submit(self, call: _Call, pod: Pod, output_tokens: int, on_progress: Callable[[Job], None]) -> bool:
        arrival = call.turn.arrival
        job = Job(
            prompt_tokens=max(1, arrival.prompt_tokens),
            output_tokens=output_tokens,
            blocks=arrival.blocks,
            on_progress=on_progress,
            prefilled_elsewhere=bool(call.jobs),
        )
        try:
            pod.engine.submit(job)
        except ValueError:
            self._respond(call, {":status": "400"})
            self._end(call, None)
            return False
        call.jobs.append((pod, job))
        return True

    def _respond(self, call: _Call, headers: dict[str, str]) -> None:
        responses = call.director.responses
        bodies_on = self._scenario.response_bodies or responses.needs_chunks(call.exchange)
        responses.headers(call.exchange, headers, bodies_on=bodies_on)

    def _on_tokens(self, call: _Call, job: Job) -> None:
        exchange, responses, response = call.exchange, call.director.responses, call.exchange.response
        assert response is not None
        prefiller, prefill = call.jobs[0]
        if prefill is not job:  # Its booking ends with the first token.
            prefiller.catch_up()
            self._share()
        if exchange.bodies_on:
            if response.first_chunk_at is None:
                responses.chunk(exchange, wire.TOKEN_EVENT, False)
            if job.done:
                response.chunks = job.output_tokens  # The events in between are counted, but not played.
                responses.chunk(exchange, wire.last_events(job), True)
        if job.done:
            times = exchange.request.received_at, response.routed_at, job.first_token_at, self._loop.time()
            self._end(call, Served(POD[response.endpoint].number, *times, prefill.cached_tokens, call.turn.arrival))

    def _evict(self, call: _Call, refusal: Reject) -> None:
        for pod, job in call.jobs:
            pod.engine.cancel(job)
        self._refuse(call, refusal)

    def _refuse(self, call: _Call, refusal: Reject) -> None:
        call.exchange.refusal = refusal
        self._end(call, None)

    def _end(self, call: _Call, served: Served | None) -> None:
        if self._finished.done():
            return
        outcome = self._outcome
        call.director.close(call.exchange, aborted=call.exchange.refusal is not None)
        self._share()
        if served is None:
            outcome.refusals.append(call.turn.arrival)
        else:
            outcome.served.append(served)
        outcome.seconds = self._loop.time()
        self._ended += 1
        self._misses_left -= served is None or not served.meets(outcome.slo)
        self._on_progress(self._ended)
        if self._ended == self._scenario.requests or self._misses_left < 0:
            self._finished.set_result(None)
        else:
            self._clients.answered(call.turn, refused=served is None)
