"""The picker seldom collects garbage in full, so what goes on for ever must be freed by reference counts alone."""

import asyncio
import gc
import weakref

import pytest

from epp.api.endpoint import Endpoint
from epp.datalayer.scraping import client
from tests.harness.processes import eventually, free_port
from tests.harness.scraping import scraping
from tests.harness.sites import errors, hang, vllm


@pytest.fixture(autouse=True)
def no_collector():
    gc.disable()
    yield
    gc.enable()


async def hang_up(request):
    request.transport.close()
    await asyncio.Event().wait()


@pytest.mark.parametrize("page", ["no metrics here", hang, hang_up, "refused"])
async def test_a_pod_whose_scrapes_fail_is_freed_when_it_leaves(site, page, monkeypatch):
    monkeypatch.setattr(client, "READ_SECONDS", 0.05)
    server = await site({"/metrics": page})
    staying = (await site({"/metrics": vllm(0)})).endpoint()
    endpoint = Endpoint(name="pod", host=server.host, port=free_port() if page == "refused" else server.port)
    async with scraping([], "{type: marginal-cost-scorer}") as scraper:
        scraper.pool.replace([endpoint, staying])
        await eventually(lambda: errors(scraper) >= 3)
        scraper.pool.replace([staying])
        departed, endpoint = weakref.ref(endpoint), None
        await eventually(lambda: departed() is None)
