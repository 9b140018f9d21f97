"""Too many requests, too many bytes, and requests that could take others down with them."""

import asyncio

import h2.connection
import pytest

from tests.harness import envoy
from tests.harness.processes import eventually, free_port

BODY = {"model": "m", "prompt": "hello"}
FAULTY = "plugins: [{type: 'tests.harness.faulty:Faulty'}]"
OBJECTIVES = """
apiVersion: llm-d.ai/v1alpha2
kind: InferenceObjective
metadata: {name: urgent}
spec: {priority: 10}
"""


async def hold_stream(client):
    return await client.send(
        client.build_request("POST", "/v1/completions", json=BODY, headers={"x-hold": "stream"}), stream=True
    )


async def is_unharmed(stream, backend):
    backend.release.set()
    return (await stream.aread()).endswith(b"[DONE]\n\n")


async def test_the_excess_is_refused_while_probes_streams_and_urgent_requests_go_on(stack):
    (backend,) = await stack.backends(1)
    (objectives := stack.folder / "objectives.yaml").write_text(OBJECTIVES)
    picker, client = await stack.gateway([backend], f"--objectives-file={objectives}", config=FAULTY)
    stream, answers, stop = await hold_stream(client), [], asyncio.Event()

    async def keep_asking():
        while not stop.is_set():
            answers.append(await client.post("/v1/completions", json=BODY, headers={"x-fault": "slow"}))
            await asyncio.sleep(0.3 * answers[-1].is_error)

    load = asyncio.gather(*(keep_asking() for _ in range(30)))
    stack.exits.callback(load.cancel)
    await eventually(lambda: any(answer.is_error for answer in answers))
    for _ in range(5):
        urgent = await client.post("/v1/completions", json=BODY, headers={"x-llm-d-inference-objective": "urgent"})
        assert urgent.status_code == 200
    assert await asyncio.to_thread(picker.health, "liveness") == "SERVING"
    await eventually(lambda: asyncio.to_thread(lambda: picker.metric("epp_busy_ratio") == 1))
    assert await is_unharmed(stream, backend)
    stop.set()
    await load
    refusals = [answer for answer in answers if answer.is_error]
    assert {(answer.status_code, answer.headers["retry-after"]) for answer in refusals} == {(429, "1")}
    assert picker.metric("epp_overload_refusals_total") == len(refusals)
    assert (await client.post("/v1/completions", json=BODY)).status_code == 200


@pytest.mark.parametrize("wiring", [envoy.Wiring(), envoy.ENVOY_GATEWAY], ids=["duplex", "buffered"])
async def test_uploads_beyond_the_budget_are_refused_and_give_their_bytes_back(stack, wiring):
    (backend,) = await stack.backends(1)
    picker, client = await stack.gateway([backend], "--max-buffered-size=6Mi", wiring=wiring)

    async def upload(size):
        body = b'{"prompt": "%b"}' % (b"a" * size)
        reader, writer = await asyncio.open_connection(client.base_url.host, client.base_url.port)
        stack.exits.callback(writer.transport.abort)
        writer.write(b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body))
        return int((await reader.readline()).split()[1])

    assert await upload(7_000_000) == 429
    assert set(await asyncio.gather(*(upload(3_000_000) for _ in range(6)))) <= {200, 429}
    await eventually(lambda: picker.metric("epp_buffered_bytes") == 0)
    assert await upload(3_000_000) == 200


async def test_no_request_ends_anothers_stream(stack):
    (backend,) = await stack.backends(1)
    picker, port = stack.picker(backends=[backend], config=FAULTY), free_port()
    config = envoy.bootstrap(port, [picker.port], envoy.TRACING)
    manager = config["static_resources"]["listeners"][0]["filter_chains"][0]["filters"][0]["typed_config"]
    manager |= {"http2_protocol_options": {"max_concurrent_streams": 2000}, "max_request_headers_kb": 500}
    client = await stack.client(stack.exits.enter_context(envoy.Envoy(stack.folder, config, port)))
    stream = await hold_stream(client)

    for sizes in (5_000, 14_000), (40_000, 1), (200_000, 200_000):
        # The refusal shows that the picker saw it, and spares the model server such headers.
        headers = {"tracestate": "a" * sizes[0], "baggage": "b" * sizes[1]}
        assert (await client.post("/v1/completions", content=b"{", headers=headers)).status_code == 400

    assert (await client.post("/v1/completions", json=BODY, headers={"x-fault": "cancelled"})).status_code == 500

    crowd = h2.connection.H2Connection()
    crowd.initiate_connection()
    for number in range(1500):
        fields = {":method": "POST", ":scheme": "http", ":authority": "x", ":path": "/v1/completions"}
        crowd.send_headers(2 * number + 1, list(fields.items()))
    _, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(crowd.data_to_send())
    await eventually(lambda: picker.metric("llm_d_epp_extproc_streams_inflight") == 1501)
    latest = await hold_stream(client)
    writer.transport.abort()
    await eventually(lambda: picker.metric("llm_d_epp_extproc_streams_inflight") <= 2)
    assert await is_unharmed(stream, backend) and await is_unharmed(latest, backend)
