"""Clients and servers that can tell whether an answer belongs to its request."""

import asyncio
import gzip
import hashlib
import json
from collections import Counter
from random import Random

import aiohttp
from aiohttp import web

from tests.harness.processes import eventually

HEALTHY_PAGE = "vllm:num_requests_waiting 0\nvllm:num_requests_running 1\nvllm:kv_cache_usage_perc 0.1\n"
EVENTS = 4
ERROR_EVENT = b'data: {"error": {"message": "the engine is dead", "code": 500}}\n\n'
BUDGET_BYTES = 1 << 20
OVERLOADED = b"the endpoint picker is overloaded"

# Each request's fault, with its share and the status that it must get. Every other request must succeed.
FAULTS = {
    "pre_request": (0.005, 500),
    "validate": (0.005, 500),
    "score": (0.01, 200),
    "on_complete": (0.01, 200),
    "cancelled": (0.005, 500),
    "malformed": (0.01, 400),
    "long-trace": (0.005, 400),
    "over-budget": (0.002, 429),
    "error-event": (0.005, 200),
    "leave-early": (0.01, None),
    "leave-midway": (0.01, None),
}


def checksum(body):
    return hashlib.sha256(body).hexdigest().encode()


async def fail(request):
    """A sick pod's answer."""
    await request.read()
    return web.Response(status=500, headers={"x-sick": "1"})


async def answer(request):
    digest = checksum(await request.read())
    fault = request.headers.get("x-fault")
    if fault == "leave-early":
        await asyncio.Future()
    if request.path.startswith("/v2/"):
        return web.Response(body=b'{"id": "%b"}' % digest)
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    if fault == "error-event":
        await response.write(ERROR_EVENT)
        return response
    for number in range(EVENTS):
        await response.write(b'data: {"n": %d, "id": "%b"}\n\n' % (number, digest))
        if fault == "leave-midway":
            await asyncio.Future()
    return response


class Clients:
    def __init__(self, url, total, seed):
        self.url, self.total, self.random = url, total, Random(seed)
        self.sent = 0
        self.outcomes = Counter()
        self.casualties = Counter()
        """Requests that met a sick pod or an overloaded picker, while there was one."""
        self.is_overloading = False
        self.wrong = []

    async def run(self, concurrency=24):
        timeout = aiohttp.ClientTimeout(total=120)
        async with aiohttp.ClientSession(self.url, timeout=timeout) as session:
            await asyncio.gather(*(self._keep_sending(session) for _ in range(concurrency)))

    async def overload(self, is_over):
        """Sends requests that each hold the picker's loop, until it refuses one. `is_over` says when it has stopped."""
        was_refused = asyncio.Event()

        async def keep_sending(session):
            while not was_refused.is_set():
                async with session.post("/v1/completions", json={"prompt": "x"}, headers={"x-fault": "slow"}) as answer:
                    if OVERLOADED in await answer.read():
                        was_refused.set()

        self.is_overloading = True
        async with aiohttp.ClientSession(self.url) as session:
            await asyncio.gather(*(keep_sending(session) for _ in range(60)))
        await eventually(is_over, "the overload to end")
        self.is_overloading = False

    async def _keep_sending(self, session):
        shares = [share for share, _ in FAULTS.values()]
        while self.sent < self.total and len(self.wrong) < 20:
            self.sent += 1
            (fault,) = self.random.choices([*FAULTS, "none"], [*shares, 1 - sum(shares)])
            self.outcomes[fault] += 1
            try:
                await self._send(session, self.sent, fault)
            except (aiohttp.ClientError, TimeoutError, AssertionError) as error:
                self.wrong.append(f"request {self.sent} with fault {fault}: {error!r}")

    def _request(self, number, streaming):
        if streaming:
            prompt = f"conversation {self.random.randrange(200)} " * 60 + str(number)
            return "/v1/completions", {"model": f"model-{number % 5}", "prompt": prompt, "stream": True}
        tensor = {"name": "x", "datatype": "INT64", "shape": [1, 2], "data": [number, self.random.getrandbits(32)]}
        return "/v2/models/m/infer", {"inputs": [tensor]}

    async def _is_casualty(self, response):
        if "x-sick" in response.headers:
            self.casualties["of a sick pod"] += 1
        elif response.status == 429 and self.is_overloading and OVERLOADED in await response.read():
            self.casualties["of overload"] += 1
        else:
            return False
        response.release()
        return True

    async def _send(self, session, number, fault):
        streaming = fault in ("leave-midway", "error-event") or self.random.random() < 0.5
        path, fields = self._request(number, streaming)
        body = json.dumps(fields).encode()[: -1 if fault in ("malformed", "long-trace") else None]
        headers = {"x-fault": fault, "x-llm-d-inference-fairness-id": f"tenant-{number % 7}"}
        if fault == "long-trace":
            headers["tracestate"] = f"{number}=" + "a" * 40_000
        elif fault == "over-budget":  # It is small on the wire, so that the refusal cannot cross the upload.
            body, headers["content-encoding"] = gzip.compress(body + b" " * BUDGET_BYTES, 1), "gzip"
        if fault == "leave-early":
            sending = asyncio.create_task(session.post(path, data=body, headers=headers).__aenter__())
            done, _ = await asyncio.wait([sending], timeout=self.random.random() / 20)
            sending.cancel()
            assert not done or await self._is_casualty(sending.result()), "it was answered"
            return
        async with session.post(path, data=body, headers=headers) as response:
            if await self._is_casualty(response):
                return
            digest = checksum(body)
            events = [b'data: {"n": %d, "id": "%b"}\n\n' % (n, digest) for n in range(EVENTS)]
            if fault == "error-event":
                events = [ERROR_EVENT]
            if fault == "leave-midway":
                assert await response.content.readuntil(b"\n\n") == events[0]
                response.close()
                return
            received = await response.read()
            assert response.status == FAULTS.get(fault, (0, 200))[1], f"{response.status} {received!r}"
            if response.ok:
                assert received == (b"".join(events) if streaming else b'{"id": "%b"}' % digest), received
