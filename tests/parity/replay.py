"""Sends the recorded requests again, each under the set-up that its record describes."""

import asyncio
import base64
import json
import re
from types import SimpleNamespace
from typing import NamedTuple

import httpx
from aiohttp import web

from tests.harness.envoy import BUFFERED, DESTINATION
from tests.harness.processes import eventually, free_port
from tests.parity.rig import chart_config, subset_header

ROUTING = ("x-prefiller-host-port", "x-encoder-hosts-ports", "x-data-parallel-host-port", "x-kv-cache-source-host-port")
IDLE, FULL = (0, 0, 0), (10, 0, 0)


class Result(NamedTuple):
    status: int | None
    dropped_reason: str | None
    path: str | None = None
    """This and the rest are as the server got them."""
    body: object = None
    """`unchanged`, or else its JSON."""
    routing_headers: dict | None = None
    server: str | None = None
    """Only where the set-up leaves one right answer."""


def config_for(setup):
    if "flow control" in setup:
        return chart_config(featureGates=["flowControl"], flowControl={"defaultRequestTTL": "1s", "maxRequests": 2})
    if "label-selector-filter" in setup:
        nothing = {"type": "label-selector-filter", "parameters": {"matchLabels": {"no": "pod"}}}
        return chart_config(nothing, members=[nothing["type"]])
    if "probabilistic-admitter" in setup:
        detector = {"type": "utilization-detector", "parameters": {"queueDepthThreshold": 1000}}
        flow = {"saturationDetector": {"pluginRef": detector["type"]}}
        return chart_config({"type": "probabilistic-admitter"}, detector, flowControl=flow)
    if "maxNumOfEndpoints 2" in setup:
        picker = {"type": "max-score-picker", "parameters": {"maxNumOfEndpoints": 2}}
        return chart_config(picker, members=[picker["type"]])
    if "payload-agnostic" in setup:
        plugins = [
            {"type": name} for name in ("passthrough-parser", "active-request-scorer", "session-affinity-scorer")
        ]
        return {"plugins": plugins, "requestHandler": {"parsers": [{"pluginRef": "passthrough-parser"}]}}
    if "only parser" in setup:
        return chart_config({"type": "openai-parser"}, requestHandler={"parsers": [{"pluginRef": "openai-parser"}]})
    if "data-parallel-profile-handler" in setup:
        return None
    return chart_config()


def pages_for(setup):
    if "metrics pages answer 500" in setup:
        return [None] * 3
    if found := re.search(r"each with (\d+) waiting and KV use ([\d.]+)", setup):
        return [(int(found[1]), 0, float(found[2]))] * 3
    if found := re.search(r"queues (\d), (\d), (\d)", setup):
        return [(int(queue), 0, 0) for queue in found.groups()]
    return [FULL if "10 waiting" in setup else IDLE] * 3


def body_of(request):
    if "body_base64" in request:
        return base64.b64decode(request["body_base64"])
    if "body_bytes" in request:
        opening = b'{"prompt": "a", "model": "' if "model name" in request["note"] else b'{"model": "m", "prompt": "'
        return opening.ljust(request["body_bytes"] - 2, b"x") + b'"}'
    return request.get("body", "").encode()


class Replay:
    def __init__(self, rig):
        self.rig, self.setup, self.forwarded = rig, None, None

    async def start(self):
        rig = self.rig
        await rig.start({"alias": "the-real-model", "a-very-long-alias": "m"})
        *pods, outsider = await rig.backends([f"127.0.1.{number}" for number in (1, 2, 3, 9)])
        ranks = [(await rig.backends(["127.0.2.1"]))[0] for _ in range(3)]
        self.pods = {f"pod-{n}": pod for n, pod in enumerate(pods, 1)}
        self.ranks = {f"dp-rank-{n}": rank for n, rank in enumerate(ranks)}
        self.addresses = {f"{pod.host}:8000": pod.address for pod in (*pods, outsider)}
        self.addresses |= {f"{rank.host}:{8000 + n}": rank.address for n, rank in enumerate(ranks)}
        """Ours, for each address in the records."""
        for name, backend in (self.pods | self.ranks | {"outsider": outsider}).items():
            backend.handler = lambda request, name=name: self._serve(name, request)

    async def run(self, record):
        """Returns what the Go picker did, and what ours does."""
        setup, request = record["setup"], record["request"]
        if setup != self.setup:
            await self._set_up(setup)
        hint = [] if "subset_hint" not in request else [subset_header(self._hint(request["subset_hint"]))]
        headers, body = [*((name, self._ours(value)) for name, value in request["headers"]), *hint], body_of(request)
        client = await self.rig.gateway(BUFFERED) if "BUFFERED" in setup else self.rig.client

        async def in_chunks():
            yield body

        def send(headers=headers):
            content = in_chunks() if "chunked" in request.get("note", "") else body
            return client.request(request["method"], request["path"], headers=headers, content=content)

        if "sent once before" in request.get("note", ""):
            await send(headers=())
        async with asyncio.TaskGroup() as others:
            if "2 queued" in setup:
                for _ in range(2):
                    others.create_task(send(headers=()))
                await eventually(lambda: sum(band["requests"] for band in self.rig.read("/status")["queues"]) == 2)
            self.forwarded = None
            try:
                reply = await send()
            except httpx.ReadError:  # Envoy hangs up on a refused upload, which can cost the client the answer.
                assert "body_bytes" in request
                reply = httpx.Response(self.rig.read("/explain")[0]["refusal"]["status"])
        is_forced = "queues" in setup or "subset_hint" in request
        return self._recorded(record["go"], is_forced), self._seen(reply, body, is_forced)

    async def _set_up(self, setup):
        self.setup, pods = setup, self.ranks if "one pod" in setup else self.pods
        if "no pods" in setup or "does not exist" in setup:
            pods = {}
        if "active-ports" in setup:
            pods = dict(list(pods.items())[:2])
        pages = pages_for(setup)
        if "refuses connections" in setup:
            host = pods["pod-3"].host
            closed = SimpleNamespace(host=host, port=(port := free_port(host)), address=f"{host}:{port}")
            pods, pages = pods | {"pod-3": closed}, [IDLE, IDLE, None]
        self.addresses["127.0.1.3:8000"] = pods.get("pod-3", self.pods["pod-3"]).address
        handler = {"type": "data-parallel-profile-handler", "parameters": {"primaryPort": self.ranks["dp-rank-0"].port}}
        await self.rig.configure(config_for(setup) or {"plugins": [handler, {"type": "queue-scorer"}]})
        await self.rig.have(pods, pages)

    async def _serve(self, name, request):
        if DESTINATION in request.headers:  # Otherwise the picker itself is asking, to answer for the whole pool.
            self.forwarded = (name, request.raw_path, request.headers, await request.read())
        stated = re.search(r"(?:the server|pod-1) answers (\d+)", self.setup)
        return web.Response(status=int(stated[1])) if stated else web.json_response({"object": "list", "data": []})

    def _ours(self, text):
        return self.addresses.get(text, text)

    def _hint(self, hint):
        return self._ours(hint) if isinstance(hint, str) else [self._ours(address) for address in hint]

    def _recorded(self, go, is_forced):
        reason = dict(go.get("response_headers") or ()).get("x-llm-d-request-dropped-reason")
        if not (sent := go.get("forwarded")):
            return Result(go["status"], reason)
        body = "unchanged" if sent["body_unchanged"] else json.loads(sent["body"])
        routing = {name: self._ours(value) for name, value in sent["headers"] if name in ROUTING}
        return Result(go["status"], reason, sent["path"], body, routing, sent["to"] if is_forced else None)

    def _seen(self, reply, original, is_forced):
        reason = reply.headers.get("x-llm-d-request-dropped-reason")
        if self.forwarded is None:
            return Result(reply.status_code, reason)
        name, path, headers, body = self.forwarded
        assert headers[DESTINATION] == (self.pods | self.ranks)[name].address
        routing = {name: headers[name] for name in ROUTING if name in headers}
        body = "unchanged" if body == original else json.loads(body)
        return Result(reply.status_code, reason, path, body, routing, name if is_forced else None)
