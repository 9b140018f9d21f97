import asyncio

import pytest

from epp.api.endpoint import Endpoint, ServerMetrics
from epp.datalayer.scraping.cadence import BURST, CALM_PAGES, Cadence, Lulls, lull_seconds
from epp.simulation.virtual_time import VirtualTimeLoop
from epp.state.pool import Pool
from tests.harness.inprocess import make_director

TICK = 0.05
CALM = {"waiting": 0, "running": 2, "kv_cache_usage": 0.05}


class Watched:
    def __init__(self, number=0, lull=0.5):
        self.endpoint = Endpoint(name="a", host="127.0.0.1", port=1, in_flight=2)
        self.cadence = Cadence(self.endpoint, number, lull, TICK)

    def read(self, now, **changes):
        Pool().record_metrics(self.endpoint, ServerMetrics(**CALM | changes), now)
        self.cadence.saw_page(now)

    def ticks_read(self, ticks, **changes):
        read = []
        for tick in ticks:
            if not self.cadence.rests(tick * TICK):
                self.read(tick * TICK, **changes)
                read.append(tick)
        return read


def test_a_quiet_endpoint_is_read_once_a_lull():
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
def test_a_change_ends_the_lull_until_it_has_settled(change):
    watched = Watched()
    watched.ticks_read(range(10))
    assert watched.ticks_read(range(10, 21), **change) == [*range(10, 11 + CALM_PAGES), 20]


def test_without_a_lull_every_tick_is_read():
    assert Watched(lull=0).ticks_read(range(9)) == list(range(9))


@pytest.mark.parametrize(("booked", "woken_at"), [(BURST - 1, 0.5), (BURST, 0.25)])
def test_a_burst_ends_a_rest_at_the_next_tick(booked, woken_at):
    async def rest():
        loop, watched = asyncio.get_running_loop(), Watched()
        watched.ticks_read(range(4))
        await asyncio.sleep(3 * TICK)
        lulls = Lulls(TICK, loop.time)
        lulls.wait(watched.cadence, 0).cancel()
        loop.call_at(0.22, setattr, watched.endpoint, "in_flight", 2 + booked)
        await lulls.wait(watched.cadence, loop.time() + TICK)
        return loop.time()

    with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
        assert runner.run(rest()) == pytest.approx(woken_at)


def test_a_lull_is_well_inside_every_staleness_threshold():
    config = (
        "plugins: [{type: queue-scorer}, {type: utilization-detector, parameters: {metricsStalenessThreshold: 200ms}}]"
    )
    assert [lull_seconds(60, ()), lull_seconds(1, ()), lull_seconds(2, make_director(config).plugins.all)] == [
        0.5,
        0.25,
        0.05,
    ]


@pytest.mark.parametrize(("depth", "lull"), [(BURST - 1, 0), (BURST, 0.5)])
def test_there_is_no_lull_if_fewer_requests_than_a_burst_would_fill_an_endpoint(depth, lull):
    config = f"plugins: [{{type: utilization-detector, parameters: {{queueDepthThreshold: {depth}}}}}]"
    assert lull_seconds(2, make_director(config).plugins.all) == lull
