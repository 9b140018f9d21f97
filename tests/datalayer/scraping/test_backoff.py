import asyncio

import pytest

from epp.api.endpoint import Endpoint, ServerMetrics
from epp.datalayer.scraping.backoff import BURST, QUIET_PAGES, IdleBackoff, IdleEndpoints, idle_interval
from epp.simulation.virtual_time import VirtualTimeLoop
from epp.state.pool import Pool
from tests.harness.inprocess import make_director

TICK = 0.05
QUIET = {"waiting": 0, "running": 2, "kv_cache_usage": 0.05}


class Watched:
    def __init__(self, number=0, idle=0.5):
        self.endpoint = Endpoint(name="a", host="127.0.0.1", port=1, in_flight=2)
        self.backoff = IdleBackoff(self.endpoint, number, idle, TICK)

    def read(self, now, **changes):
        Pool().record_metrics(self.endpoint, ServerMetrics(**QUIET | changes), now)
        self.backoff.saw_page(now)

    def ticks_read(self, ticks, **changes):
        read = []
        for tick in ticks:
            if not self.backoff.is_idle(tick * TICK):
                self.read(tick * TICK, **changes)
                read.append(tick)
        return read


def test_a_quiet_endpoint_is_read_once_an_idle_interval():
    assert Watched().ticks_read(range(35)) == [0, 1, 2, 3, 10, 20, 30]


def test_quiet_endpoints_are_read_a_few_at_a_time():
    assert [Watched(number).ticks_read(range(25))[-1] for number in (0, 7, 8, 16)] == [20, 20, 21, 22]


@pytest.mark.parametrize(
    "page",
    [{"waiting": 1}, {"waiting": None}, {"running": 3}, {"kv_cache_usage": 0.6}],
    ids=["a queue", "no queue reported", "requests that we did not send", "a filling cache"],
)
def test_an_endpoint_whose_pages_tell_something_is_read_on_every_tick(page):
    assert Watched().ticks_read(range(30), **page) == list(range(30))


@pytest.mark.parametrize("change", [{"kv_cache_usage": 0.2}, {"running_adapters": frozenset({"sql"})}])
def test_a_change_ends_the_back_off_until_it_has_settled(change):
    watched = Watched()
    watched.ticks_read(range(10))
    assert watched.ticks_read(range(10, 21), **change) == [*range(10, 11 + QUIET_PAGES), 20]


def test_without_a_back_off_every_tick_is_read():
    assert Watched(idle=0).ticks_read(range(9)) == list(range(9))


@pytest.mark.parametrize(
    ("booked", "pressure", "woken_at"), [(BURST - 1, False, 0.5), (BURST, False, 0.25), (0, True, 0.25)]
)
def test_a_burst_or_a_refusal_ends_the_back_off_at_the_next_tick(booked, pressure, woken_at):
    async def rest():
        loop, watched = asyncio.get_running_loop(), Watched()
        watched.ticks_read(range(4))
        await asyncio.sleep(3 * TICK)
        idle_endpoints = IdleEndpoints(TICK, loop.time)
        idle_endpoints.wait(watched.backoff, 0).cancel()
        loop.call_at(0.22, setattr, watched.endpoint, "in_flight", 2 + booked)
        if pressure:
            loop.call_at(0.22, idle_endpoints.note_pressure)
        await idle_endpoints.wait(watched.backoff, loop.time() + TICK)
        return loop.time()

    with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
        assert runner.run(rest()) == pytest.approx(woken_at)


def test_the_idle_interval_is_well_inside_every_staleness_threshold():
    config = (
        "plugins: [{type: queue-scorer}, {type: utilization-detector, parameters: {metricsStalenessThreshold: 200ms}}]"
    )
    assert [idle_interval(60, ()), idle_interval(1, ()), idle_interval(2, make_director(config).plugins.all)] == [
        0.5,
        0.25,
        0.05,
    ]


@pytest.mark.parametrize(("depth", "idle"), [(BURST - 1, 0), (BURST, 0.5)])
def test_there_is_no_back_off_if_fewer_requests_than_a_burst_would_fill_an_endpoint(depth, idle):
    config = f"plugins: [{{type: utilization-detector, parameters: {{queueDepthThreshold: {depth}}}}}]"
    assert idle_interval(2, make_director(config).plugins.all) == idle


@pytest.mark.parametrize(("most", "idle"), [(1, 0), (2, 0.5)])
def test_nor_if_a_filter_drops_an_endpoint_with_so_short_a_queue(most, idle):
    conditions = f"[{{metric: waiting-queue, maxValue: {most}}}, {{metric: kv-cache-utilization, maxValue: 0.5}}]"
    config = f"plugins: [{{type: utilization-filter, parameters: {{conditions: {conditions}}}}}]"
    assert idle_interval(2, make_director(config).plugins.all) == idle
