import pytest

from epp.datalayer.scraping.ports import METRICS_PORT_LABEL
from epp.datalayer.scraping.reachability import FAILURES_TO_EJECT
from epp.datalayer.scraping.scraper import Scraper, Settings
from epp.testing import make_endpoint
from tests.harness.inprocess import make_director, route
from tests.harness.processes import eventually, free_port
from tests.harness.scraping import running, scraping
from tests.harness.sites import errors, waiting_is


def page(waiting=0, born=1_700_000_000, tokens=5000, awake=(1,)):
    states = "".join(
        f'vllm:engine_sleep_state{{engine="{n}",sleep_state="awake"}} {state}\n'
        f'vllm:engine_sleep_state{{engine="{n}",sleep_state="weights_offloaded"}} {1 - state}\n'
        for n, state in enumerate(awake)
    )
    start = f"process_start_time_seconds {born}\n" if born else ""
    return f"{start}vllm:num_requests_waiting {waiting}\nvllm:generation_tokens_total {tokens}\n{states}"


@pytest.mark.parametrize(
    ("change", "times"),
    [
        ({"tokens": 9000}, 0),
        ({"born": 1_700_000_000.5}, 0),
        ({"born": 1_700_000_900, "tokens": 9000}, 1),
        ({"born": None, "tokens": 0}, 1),
        ({"awake": (0,)}, 1),
    ],
    ids=["work", "a start time that jitters", "a new start time", "counters that fell", "sleep"],
)
async def test_a_lost_cache_is_announced_once_even_after_the_metrics_expired(site, change, times):
    server, emptied = await site({"/metrics": page()}), []
    async with scraping([endpoint := server.endpoint()], staleness=0.1) as scraper:
        scraper.pool.on_cache_emptied.append(emptied.append)
        await waiting_is(endpoint, 0)
        del server.pages["/metrics"]
        await eventually(lambda: endpoint.metrics is None)
        server.pages["/metrics"] = page(1, **change)
        await server.is_read("/metrics", 5)
    assert emptied == [endpoint] * times


@pytest.mark.parametrize("awake", [(0,), (1, 0)], ids=["one engine", "one of two engines"])
@pytest.mark.parametrize("afterwards", [page(), None], ids=["it wakes", "its page is lost"])
async def test_a_sleeping_engine_gets_no_requests(site, awake, afterwards):
    servers = [await site({"/metrics": page(awake=awake)}), await site({"/metrics": page(9)})]
    sleeper, busy = endpoints = [server.endpoint() for server in servers]
    director = make_director("plugins: [{type: queue-scorer}]", endpoints)
    scraper = Scraper(director.pool, director.context, director.plugins.all, Settings(staleness=0.3, cpu_budget=10))
    async with running(scraper):
        await eventually(lambda: sleeper.metrics and busy.metrics)
        assert {route(director).response.endpoint for _ in range(20)} == {busy}
        servers[0].pages["/metrics"] = afterwards
        await eventually(lambda: not sleeper.health)
        assert route(director).response.endpoint is sleeper


async def test_a_pod_that_takes_no_connections_is_ejected_until_it_answers(site):
    well, port = await site({"/metrics": page()}), free_port()
    dead = make_endpoint(host="127.0.0.1", port=port)
    unscrapable = (await site({})).endpoint(**{METRICS_PORT_LABEL: str(free_port())})
    async with scraping([well.endpoint(), dead, unscrapable]):
        await eventually(lambda: dead.ejected)
        await well.is_read("/metrics", 2)
        assert (dead.scrape_error, unscrapable.ejected) == (f"cannot connect to port {port}", False)
        await site({}, port=port)
        await eventually(lambda: not dead.health and not dead.scrape_error)


async def test_a_picker_that_can_reach_no_pod_ejects_none():
    endpoints = [make_endpoint(host="127.0.0.1", port=free_port()) for _ in range(2)]
    async with scraping(endpoints) as scraper:
        await eventually(lambda: errors(scraper) > 4 * FAILURES_TO_EJECT)
    assert not any(endpoint.health for endpoint in endpoints)


async def test_a_restarted_engine_is_not_credited_with_its_old_prompts(site):
    server = await site({"/metrics": page()})
    director = make_director("plugins: [{type: prefix-cache-scorer}]", [endpoint := server.endpoint()])

    def match():
        exchange = route(director, {"model": "m", "prompt": "a long document " * 500})
        director.responses.headers(exchange, {":status": "200"})
        director.close(exchange)
        return exchange.record.profiles["default"].totals[0]

    async with running(Scraper(director.pool, director.context, director.plugins.all, Settings(cpu_budget=10))):
        await waiting_is(endpoint, 0)
        assert [match(), match()] == [0, 1]
        server.pages["/metrics"] = page(1, tokens=0)
        await waiting_is(endpoint, 1)
        assert [match(), match()] == [0, 1]
