"""A real Envoy at the direct transport's bounds, which are made small here. No request may fail."""

import asyncio
import contextlib
from collections import Counter

import httpx
import pytest

from epp.api.endpoint import Endpoint
from epp.extproc import direct
from epp.extproc.direct.connection import Bounds
from epp.extproc.direct.frames import Error
from epp.extproc.processor import Processor
from tests.harness.backend import Backend
from tests.harness.envoy import BUFFERED, Envoy, bootstrap
from tests.harness.http2 import listener
from tests.harness.inprocess import make_director
from tests.harness.processes import eventually, free_port

BODY = {"model": "m", "prompt": "hello"}


@pytest.fixture
async def gateway(tmp_path):
    async with contextlib.AsyncExitStack() as exits:
        backend = await exits.enter_async_context(Backend())
        processor = Processor(make_director(endpoints=[Endpoint(name="pod", host=backend.host, port=backend.port)]))
        picker = listener(free_port(), processor=processor)
        server = await direct.serve(picker, Bounds(streams=4, reset_burst=3, resets_per_second=0))
        exits.push_async_callback(server.stop, 0)
        envoy = exits.enter_context(Envoy.before(tmp_path, picker))
        client = await exits.enter_async_context(httpx.AsyncClient(base_url=envoy.url, timeout=60))
        yield backend, processor, client, server


def hold(client):
    return asyncio.create_task(client.post("/v1/completions", json=BODY, headers={"x-hold": "stream"}))


async def test_envoy_opens_another_connection_at_the_limit_of_streams(gateway):
    backend, _, client, _ = gateway
    held = []
    for _ in range(10):
        held.append(hold(client))
        await eventually(lambda: backend.active == len(held))
    backend.release.set()
    assert all(answer.text.endswith("[DONE]\n\n") for answer in await asyncio.gather(*held))


async def test_clients_that_abandon_their_uploads_do_not_trip_the_limit_on_resets(gateway, caplog):
    backend, processor, client, _ = gateway
    held = hold(client)
    await eventually(lambda: backend.active)
    for _ in range(8):
        _, writer = await asyncio.open_connection(client.base_url.host, client.base_url.port)
        writer.write(b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: 100\r\n\r\n{")
        await eventually(lambda: len(processor.streams) == 2)
        writer.transport.abort()
        await eventually(lambda: len(processor.streams) == 1)
        assert (await client.post("/v1/completions", json=BODY)).status_code == 200
        await eventually(lambda: len(processor.streams) == 1)
    backend.release.set()
    assert (await held).text.endswith("[DONE]\n\n")
    assert caplog.messages == []


async def test_envoy_keeps_its_open_streams_when_told_to_calm_down(gateway):
    backend, _, client, server = gateway
    held = hold(client)
    await eventually(lambda: backend.active)
    (connection,) = server._connections
    connection.go_away(Error.ENHANCE_YOUR_CALM)
    for _ in range(3):
        assert (await client.post("/v1/completions", json=BODY)).status_code == 200
    assert len(server._connections) == 2
    backend.release.set()
    assert (await held).text.endswith("[DONE]\n\n")
    await connection.lost


async def test_copies_of_the_filter_lose_no_request_when_connections_are_retired(tmp_path):
    """One copy's reply makes Envoy open the next copy's stream, on the connection that it is reading."""
    async with contextlib.AsyncExitStack() as exits:
        backend = await exits.enter_async_context(Backend())
        processor = Processor(make_director(endpoints=[Endpoint(name="pod", host=backend.host, port=backend.port)]))
        picker = listener(free_port(), processor=processor)
        server = await direct.serve(picker, Bounds(age_seconds=0.01, farewell_seconds=60))
        exits.push_async_callback(server.stop, 0)
        config = bootstrap(port := free_port(), [picker.port], BUFFERED, copies=3)
        envoy = exits.enter_context(Envoy(tmp_path, config, port))
        client = await exits.enter_async_context(httpx.AsyncClient(base_url=envoy.url, timeout=60))
        connections, statuses = set(), Counter()

        async def keep_sending():
            while len(connections) < 100:
                status = (await client.post("/v1/completions", json=BODY)).status_code
                statuses[status] += 1
                connections.update(server._connections)

        await asyncio.gather(*(keep_sending() for _ in range(8)))
    assert statuses.keys() == {200}, statuses
