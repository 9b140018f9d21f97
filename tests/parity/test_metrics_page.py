"""After the traffic that the Go picker had, every metric of its page has the same labels, buckets and counts here."""

import asyncio
import json
import re
from collections import Counter

from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from tests.harness.data import reference
from tests.harness.processes import eventually
from tests.harness.tools import ROOT
from tests.parity.rig import chart_config, subset_header

PAGES = [(0, 2, 0.1), (1, 4, 0.2), (2, 9, 0.6)]
CHAT = [{"role": "user", "content": "hello"}]
USAGE = {"prompt_tokens": 11, "completion_tokens": 4, "prompt_tokens_details": {"cached_tokens": 8}}
ANTHROPIC = {"input_tokens": 3, "output_tokens": 4, "cache_read_input_tokens": 8}
RESPONSES = {"input_tokens": 11, "output_tokens": 4, "input_tokens_details": {"cached_tokens": 8}}
STREAMS = {
    "stream": [{}, {}, {}, {}, {"usage": USAGE}, "[DONE]"],
    "abandoned": [{}, {}],
    "anthropic-stream": [
        {"type": "message_start", "message": {"usage": ANTHROPIC | {"output_tokens": 1}}},
        {"type": "content_block_delta"},
        {"type": "message_delta", "usage": {"output_tokens": 4}},
        {"type": "message_stop"},
    ],
    "responses-stream": [{}, {"type": "response.completed", "response": {"usage": RESPONSES}}],
}
USAGES = {"anthropic": ANTHROPIC, "responses": RESPONSES, "embed": {"prompt_tokens": 11}, "rerank": {}}

AS_IN_GO = {"rerank": "", "other": "fails-400"}
"""The two differences in model labels that the migration page tells of."""

_SECTION = (ROOT / "docs/migrating.md").read_text().partition("### Metrics")[2].partition("###")[0]
LISTED = set(re.findall(r"^\| `(\w+)` \|", _SECTION, re.MULTILINE))
"""The metrics whose values differ, according to the migration page."""


class Server:
    """Sends each event of a stream only when the client has the one before, so that each is a chunk of its own."""

    def __init__(self):
        self.received = asyncio.Queue()

    async def serve(self, request):
        model = json.loads(await request.read() or "{}").get("model", "")
        if model.startswith("fails-"):
            return web.json_response({"error": {}}, status=int(model[-3:]))
        if model not in STREAMS:
            return web.json_response({"data": [], "usage": USAGES.get(model, USAGE)})
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for event in STREAMS[model]:
            await response.write(f"data: {event if event == '[DONE]' else json.dumps(event)}\n\n".encode())
            await self.received.get()
        return response


async def send_the_traffic(rig, pods, server):
    async def post(model, path="/v1/completions", headers=(), status=200, **fields):
        body = {"model": model, **(fields or {"prompt": "hello"})}
        async with rig.client.stream("POST", path, json=body, headers=headers) as reply:
            assert reply.status_code == status
            events = 0
            async for _ in reply.aiter_raw():
                if (events := events + 1) == 2 and model == "abandoned":
                    break
                if model in STREAMS:
                    server.received.put_nowait(None)

    for _ in range(5):
        await post("plain", prompt="x" * 2048)
    gold = {"x-llm-d-inference-objective": "gold", "x-llm-d-inference-fairness-id": "t1"}
    for _ in range(3):
        await post("stream", "/v1/chat/completions", gold, messages=CHAT, stream=True)
    await post("alias")
    for suffix, stream in (("", False), ("-stream", True)):
        await post(f"anthropic{suffix}", "/v1/messages", messages=CHAT, max_tokens=8, stream=stream)
        await post(f"responses{suffix}", "/v1/responses", input="hi", stream=stream)
    await post("embed", "/v1/embeddings", input="a")
    await post("rerank", "/v1/rerank", query="q", documents=["a"])
    await post("fails-500", status=500)
    await post("fails-400", status=400)
    await post("no-subset", headers=[subset_header([])], status=503)
    await post("abandoned", prompt="hello", stream=True)
    assert (await rig.client.post("/v1/completions", content="{nope")).status_code == 400
    for _ in range(4):
        await rig.client.get("/v1/models")
    await rig.have(pods, [(10, 0, 0)] * 3)
    await post("expired", headers={"x-llm-d-inference-objective": "batch"}, status=429)
    await eventually(lambda: not rig.picker.metric("llm_d_epp_extproc_streams_inflight"))
    await rig.have(pods, PAGES)


def short_name(name):
    return re.sub("^(llm_d_epp|inference_extension)_|_(count|sum)$", "", name.replace("inference_objective", "request"))


def summary(samples):
    """By sample name: the label names, the bucket bounds, and the values with the pick and the pool's name left out."""
    found = {}
    for sample in samples:
        names, bounds, values = found.setdefault(sample.name, (set(), set(), Counter()))
        names.update(sample.labels)
        if "le" in sample.labels:
            bounds.add(float(sample.labels["le"]))
        elif re.search("token|ntpot", sample.name) and sample.labels.get("model_name") == "":
            continue  # The recorded servers put a usage in everything, even in a model list.
        elif sample.value and not re.search("(seconds|sizes|bytes)_sum$", sample.name):
            ignored = ("name", "inference_pool", "endpoint_name", "pod_name", "port", "commit", "build_ref")
            labels = sorted(
                (name, AS_IN_GO.get(value, value)) for name, value in sample.labels.items() if name not in ignored
            )
            values[tuple(labels)] += round(sample.value, 6)
    return found


async def test_the_page_has_the_go_pickers_meanings(rig):
    recorded = text_string_to_metric_families(reference("captures/go-picker/go-metrics.txt").read_text())
    go = summary(s for family in recorded if family.name.startswith(("llm_d_", "inference_")) for s in family.samples)
    await rig.start({"alias": "real"})
    to_one_pod = {"type": "pool-responder", "parameters": {"enabled": False}}
    await rig.configure(chart_config(to_one_pod, featureGates=["flowControl"], flowControl={"defaultRequestTTL": "1s"}))
    backends = await rig.backends([f"127.0.1.{number}" for number in (1, 2, 3)])
    pods = {f"pod-{number}-rank-0": backend for number, backend in enumerate(backends, 1)}
    server = Server()
    for backend in backends:
        backend.handler = server.serve
    await rig.have(pods, PAGES)
    await send_the_traffic(rig, pods, server)
    ours, differing = summary(await asyncio.to_thread(rig.picker.samples)), {}
    assert len(go) > 100 and go.keys() - ours.keys() == set()
    for name, (labels, bounds, values) in go.items():
        assert (name, ours[name][0]) == (name, labels) and bounds <= ours[name][1]
        if values != ours[name][2]:
            differing[short_name(name)] = (
                values - ours[name][2],
                ours[name][2] - values,
            )
    assert differing.keys() == LISTED, "\n".join(f"{name}: {differing.get(name)}" for name in differing.keys() ^ LISTED)
