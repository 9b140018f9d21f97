"""Stopping and replacing pickers under load, behind Envoy as the chart wires it."""

import asyncio
import contextlib
import itertools
import json
import signal
import time
from collections import Counter

import httpx
import pytest
from aiohttp import web

from tests.harness import gateways
from tests.harness.chart import render
from tests.harness.envoy import Envoy
from tests.harness.processes import eventually, free_port, listening

BODY = {"model": "m", "prompt": "hello", "stream": True}
DONE = b"data: [DONE]\n\n"
OPEN_STREAMS = "llm_d_epp_extproc_streams_inflight"


def hold_streams(client, count):
    requests = [
        client.build_request("POST", "/v1/completions", json=BODY, headers={"x-hold": "stream"}) for _ in range(count)
    ]
    return asyncio.gather(*(client.send(request, stream=True) for request in requests))


async def finish_streams(backend, streams):
    backend.release.set()
    assert all([(await stream.aread()).endswith(DONE) for stream in streams])
    backend.release.clear()


async def test_sigterm_turns_health_off_and_lets_open_streams_finish(stack):
    (backend,) = await stack.backends(1)
    picker, client = await stack.gateway([backend], "--drain-timeout=120s")
    streams = await hold_streams(client, 20)
    picker.popen.send_signal(signal.SIGTERM)
    await eventually(lambda: picker.health() == "NOT_SERVING")
    assert picker.health("liveness") == "SERVING"

    async def takes_no_more():
        return (await client.post("/v1/completions", json=BODY)).status_code != 200

    await asyncio.sleep(0.6)  # A picker that is still being called serves on for a while.
    await eventually(takes_no_more)
    assert picker.metric(OPEN_STREAMS) == 20
    await finish_streams(backend, streams)
    await eventually(lambda: picker.popen.poll() is not None)
    assert picker.popen.returncode == 0


async def test_in_a_pod_new_requests_are_served_for_the_timeout_and_open_ones_outlast_it(stack):
    (backend,) = await stack.backends(1)
    picker, client = await stack.gateway([backend], "--drain-timeout=3s", env={"KUBERNETES_SERVICE_HOST": "127.0.0.1"})
    streams = await hold_streams(client, 2)
    signalled_at = time.monotonic()
    picker.popen.send_signal(signal.SIGTERM)
    await eventually(lambda: picker.health() == "NOT_SERVING")
    assert (await client.post("/v1/completions", json=BODY)).status_code == 200
    await eventually(lambda: not listening(picker.port))
    assert time.monotonic() - signalled_at >= 3
    assert picker.metric(OPEN_STREAMS) == 2
    await finish_streams(backend, streams)
    await eventually(lambda: picker.popen.poll() == 0)


class EndpointDiscovery:
    """Envoy Gateway: Envoy knows each picker pod, and is told when the set changes."""

    mode, flags = "envoy-gateway", ()

    async def start(self, stack, release, backend):
        self._path, self._admin = stack.folder / "pickers.json", free_port()
        self._write([])
        config = gateways.envoy_gateway(release, port := free_port(), [], [backend.host])
        cluster = config["static_resources"]["clusters"][0]
        del cluster["load_assignment"]
        cluster |= {
            "type": "EDS",
            "eds_cluster_config": {"eds_config": {"path_config_source": {"path": str(self._path)}}},
        }
        config |= {"node": {"id": "test", "cluster": "test"}, "admin": {"address": loopback(self._admin)}}
        return stack.exits.enter_context(Envoy(stack.folder, config, port))

    def _write(self, ports):
        assignment = {
            "@type": "type.googleapis.com/envoy.config.endpoint.v3.ClusterLoadAssignment",
            "cluster_name": "picker",
            "endpoints": [{"lb_endpoints": [{"endpoint": {"address": loopback(port)}} for port in ports]}],
        }
        self._path.with_suffix(".new").write_text(json.dumps({"resources": [assignment]}))
        self._path.with_suffix(".new").rename(self._path)

    async def set_ready(self, pickers):
        self._write([picker.port for picker in pickers])
        async with httpx.AsyncClient(verify=False, timeout=60) as admin:

            async def applied():
                page = (await admin.get(f"http://127.0.0.1:{self._admin}/clusters")).text
                lines = [line.split("::") for line in page.splitlines()]
                return {line[1] for line in lines if line[0] == "picker" and line[2] == "health_flags"} == {
                    f"127.0.0.1:{picker.port}" for picker in pickers
                }

            await eventually(applied)


class ClusterIp:
    """Envoy AI Gateway: Envoy knows one address, and a connection stays with its pod even once that is terminating."""

    mode, flags = "ai-gateway", ("--secure-serving",)

    async def start(self, stack, release, backend):
        server = await asyncio.start_server(self._connect, "127.0.0.1", address := free_port())
        stack.exits.callback(server.close)
        config = gateways.ai_gateway(release, port := free_port(), [address])
        return stack.exits.enter_context(Envoy(stack.folder, config, port))

    async def set_ready(self, pickers):
        self._ports = itertools.cycle([picker.port for picker in pickers])

    async def _connect(self, reader, writer):
        async def pipe(source, sink):
            with contextlib.suppress(ConnectionError), contextlib.closing(sink):
                while chunk := await source.read(1 << 16):
                    sink.write(chunk)

        pod_reader, pod_writer = await asyncio.open_connection("127.0.0.1", next(self._ports))
        await asyncio.gather(pipe(reader, pod_writer), pipe(pod_reader, writer))


async def test_a_new_replica_behind_a_cluster_ip_gets_traffic(stack):
    (backend,) = await stack.backends(1)
    service = ClusterIp()
    release = render({"gateway": {"mode": service.mode}, "modelServers": {"targetPorts": [{"number": backend.port}]}})
    client = await stack.client(await service.start(stack, release, backend))
    old, new = (stack.picker(*service.flags, backends=[backend]) for _ in range(2))
    await service.set_ready([old])
    (await client.post("/v1/completions", json=BODY)).raise_for_status()
    await service.set_ready([new, old])

    async def reaches_the_new_one():
        (await client.post("/v1/completions", json=BODY)).raise_for_status()
        await asyncio.sleep(0.2)
        return new.metric("llm_d_epp_request_total")

    await eventually(reaches_the_new_one)
    old.kill(), new.kill()  # A graceful stop would block this loop, which carries their connections.


def loopback(port):
    return {"socket_address": {"address": "127.0.0.1", "port_value": port}}


@pytest.mark.parametrize("service", [EndpointDiscovery(), ClusterIp()], ids=lambda service: service.mode)
async def test_a_rolling_restart_fails_no_request(stack, service):
    (backend,) = await stack.backends(1)

    async def stream_events(request):
        if "x-hold" in request.headers:
            return await backend.echo(request)
        await request.read()
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for _ in range(5):
            await response.write(b'data: {"choices": [{"text": "word"}]}\n\n')
            await asyncio.sleep(0.01)
        await response.write(DONE)
        return response

    def start_picker():
        flags = "--drain-timeout=120s", "--response-bodies=false", *service.flags
        return asyncio.to_thread(stack.picker, *flags, backends=[backend])

    backend.handler = stream_events
    release = render({"gateway": {"mode": service.mode}, "modelServers": {"targetPorts": [{"number": backend.port}]}})
    client = await stack.client(await service.start(stack, release, backend))
    ready = list(await asyncio.gather(start_picker(), start_picker()))
    await service.set_ready(ready)
    outcomes, stopping = Counter(), asyncio.Event()

    async def keep_streaming():
        while not stopping.is_set():
            try:
                answer = await client.post("/v1/completions", json=BODY)
                outcomes["whole" if answer.content.endswith(DONE) else f"{answer.status_code} {answer.text}"] += 1
            except httpx.TransportError as error:
                outcomes[repr(error)] += 1

    async def served_more(count):
        target = outcomes.total() + count
        await eventually(lambda: outcomes.total() >= target)

    load = asyncio.gather(*(keep_streaming() for _ in range(8)))
    stack.exits.callback(load.cancel)
    for old in list(ready):
        streams = await hold_streams(client, 10)
        ready.append(await start_picker())
        await service.set_ready(ready)
        ready.remove(old)
        await service.set_ready(ready)
        # On Kubernetes the preStop pause lets this change spread. Envoy's workers hear of it after its admin page.
        await served_more(16)
        held = old.metric(OPEN_STREAMS)
        old.popen.send_signal(signal.SIGTERM)
        await eventually(lambda old=old: old.popen.poll() is not None or not listening(old.port))
        await served_more(40)
        await finish_streams(backend, streams)
        await eventually(lambda old=old: old.popen.poll() is not None, "the old picker to exit")
        assert held, "the old picker had streams open when it was told to stop"
        assert old.popen.returncode == 0
    await served_more(40)
    stopping.set()
    await load
    for picker in ready:
        picker.kill()  # A graceful stop would block this loop, which carries the picker's connections.
    assert list(outcomes) == ["whole"], outcomes
