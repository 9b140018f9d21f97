"""Live reload and the shadow config, under load through Envoy."""

import asyncio
import collections
import itertools
import os
import re
import signal

import httpx
import psutil
from aiohttp import web

from tests.harness.processes import eventually

CONFIGS = [
    "plugins: [{type: marginal-cost-scorer}, {type: prefix-cache-scorer}]",
    "{featureGates: [flowControl], plugins: [{type: prefix-cache-scorer}, {type: token-load-scorer}]}",
]
PINNED = "plugins: [{type: 'tests.harness.spies:Pins', parameters: {pod: '%s'}}]"


def gauge_series(picker):
    page = httpx.get(f"{picker.metrics_url}/metrics", timeout=30).text
    gauges = set(re.findall(r"^# TYPE (\S+) gauge", page, re.MULTILINE))
    gauges.discard("epp_endpoint_relative_speed")  # It appears whenever a speed has been learned.
    return sorted(line.rpartition(" ")[0] for line in page.splitlines() if re.split("[{ ]", line)[0] in gauges)


async def test_a_hundred_reloads_under_streaming_load_change_nothing(stack, tmp_path):
    backends, file, served = await stack.backends(3), tmp_path / "config.yaml", collections.defaultdict(set)
    file.write_text(CONFIGS[0])
    picker, client = await stack.gateway(backends, f"--config-file={file}")
    done, ticks = asyncio.Event(), asyncio.Condition()

    async def stream_across_a_reload(request):
        await request.read()
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b"data: %d\n\n" % request.transport.get_extra_info("sockname")[1])
        async with ticks:
            await (ticks.wait() if not done.is_set() else asyncio.sleep(0))
        await response.write(b"data: [DONE]\n\n")
        return response

    async def user(number):
        for turn in itertools.count():
            answer = await client.post(
                "/v1/completions", json={"prompt": f"{number}" * 8000 + str(turn), "stream": True}
            )
            assert answer.status_code == 200 and answer.text.endswith("data: [DONE]\n\n")
            served[number].add(answer.text.split()[1])
            if done.is_set():
                return

    async def reload(times):
        for _ in range(times):
            count = picker.log.count("reloaded the config") + 1
            await eventually(lambda: sum(backend.active for backend in backends) == 6 or users.done())
            file.write_text(CONFIGS[count % 2])
            os.kill(picker.pid, signal.SIGHUP)
            await eventually(lambda count=count: picker.log.count("reloaded the config") == count)
            async with ticks:
                ticks.notify_all()

    for backend in backends:
        backend.handler = stream_across_a_reload
    users = asyncio.gather(*map(user, range(6)))
    await reload(10)
    gauges, memory = gauge_series(picker), psutil.Process(picker.pid).memory_info().rss
    await reload(100)
    done.set()
    async with ticks:
        ticks.notify_all()
    await users
    assert [len(ports) for ports in served.values()] == [1] * 6, "a conversation lost its cached prefix"
    assert gauge_series(picker) == gauges
    assert psutil.Process(picker.pid).memory_info().rss < 1.15 * memory
    await eventually(lambda: picker.metric("llm_d_epp_inflight_requests") == 0)
    assert picker.metric("epp_config_reloads_total", result="success") == 110


async def test_a_config_map_is_followed_a_broken_edit_is_refused_and_a_shadow_shows_its_disagreement(stack, tmp_path):
    first, second = backends = await stack.backends(2)
    versions = itertools.count()

    def publish(config, shadow):
        """As the kubelet does: a new folder, and a link swapped to it."""
        (folder := tmp_path / f"..{next(versions)}").mkdir()
        (folder / "config.yaml").write_text(config)
        (folder / "shadow.yaml").write_text(shadow)
        (tmp_path / "..new").symlink_to(folder.name)
        (tmp_path / "..new").replace(tmp_path / "..data")

    async def served_by():
        return (await client.post("/v1/completions", json={"prompt": "a"})).json()["served_by"]

    def reloads(**labels):
        return picker.metric("epp_config_reloads_total", **labels)

    publish(PINNED % first.address, PINNED % second.address)
    for name in ("config.yaml", "shadow.yaml"):
        (tmp_path / name).symlink_to(f"..data/{name}")
    files = (f"--config-file={tmp_path}/config.yaml", f"--shadow-config-file={tmp_path}/shadow.yaml")
    picker, client = await stack.gateway(backends, *files, "--watch-config")
    assert await served_by() == first.address and second.received == 0
    assert picker.metric("epp_shadow_decisions_total", result="other-endpoint") == 1

    publish("plugins: [{type: queue-scorre}]", PINNED % first.address)
    await eventually(lambda: reloads(config="main", result="failure") and reloads(config="shadow", result="success"))
    assert picker.metric("epp_config_last_reload_successful", config="main") == 0
    assert "did you mean 'queue-scorer'" in picker.log
    assert await served_by() == first.address
    assert picker.metric("epp_shadow_decisions_total", result="same") == 1

    publish(PINNED % second.address, PINNED % first.address)
    await eventually(lambda: picker.metric("epp_config_last_reload_successful", config="main"))
    assert await served_by() == second.address
