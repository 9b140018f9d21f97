"""Sends the traffic through a real Envoy while breaking things, then checks the picker's accounts."""

import asyncio
import contextlib
import itertools
from collections import Counter
from dataclasses import dataclass

import httpx
import psutil
from aiohttp import web

from tests.harness.backend import Backend
from tests.harness.envoy import TRACING, Envoy
from tests.harness.picker import Picker
from tests.harness.processes import eventually, free_port
from tests.harness.valkey import Valkey
from tests.soak import traffic

HOSTS = [f"127.0.0.{number}" for number in range(2, 8)]
CONFIG = """
featureGates: [flowControl]
plugins:
- {type: "tests.harness.faulty:Faulty"}
- {type: marginal-cost-scorer}
- {type: token-load-scorer}
- {type: concurrency-detector, parameters: {maxConcurrency: 3}}
flowControl: {saturationDetector: {pluginRef: concurrency-detector}}
"""
GAUGES = (
    "llm_d_epp_inflight_requests",
    "llm_d_epp_inflight_tokens",
    "llm_d_epp_request_running",
    "llm_d_epp_extproc_streams_inflight",
    "llm_d_epp_flow_control_queue_size",
    "epp_buffered_bytes",
)


@dataclass
class Report:
    requests: Counter
    faults: Counter
    casualties: Counter
    memory_mib: list
    """The picker's resident memory, after each tenth of the requests."""


class Soak:
    """`total` is a floor: traffic goes on until every kind of fault has happened `rounds` times."""

    def __init__(self, folder, cluster, transport, total, rounds, seed=1):
        self.folder, self.cluster, self.transport = folder, cluster, transport
        self.total, self.rounds, self.seed = total, rounds, seed
        self.faults, self.memory = Counter(), []

    async def run(self):
        async with contextlib.AsyncExitStack() as self.exits:
            await self._start()
            self.clients = traffic.Clients(self.envoy.url, self.total * 100, self.seed)
            sending = asyncio.create_task(self.clients.run())
            churn = [asyncio.create_task(job) for job in (self._churn_pods(), self._spoil_scrapes())]
            outages = asyncio.gather(
                self._restart_api_server(), self._take_valkey_away(), self._sicken_and_overload(), self._watch_memory()
            )
            try:
                await asyncio.wait([sending, outages, *churn], return_when=asyncio.FIRST_COMPLETED)
                self.clients.total = 0
                await sending
                assert not self.clients.wrong, "\n".join(self.clients.wrong)
                for job in churn:
                    assert not job.done(), job.exception()
                await outages
            finally:
                for job in (*churn, outages):
                    job.cancel()
            await eventually(self._accounts_are_settled, "every gauge to return to 0")
            assert "inside the picker" not in self.picker.log and "background job failed" not in self.picker.log
            return Report(self.clients.outcomes, self.faults, self.clients.casualties, self.memory)

    async def _start(self):
        port, self.namespace = free_port(*HOSTS), self.cluster.namespace()
        self.backends = [await self.exits.enter_async_context(Backend(host, port)) for host in HOSTS]
        for backend in self.backends:
            backend.handler, backend.metrics = traffic.answer, traffic.HEALTHY_PAGE
        self.namespace.pool(port)
        self.pods = [self.namespace.pod(f"pod-{number}", host) for number, host in enumerate(HOSTS)]
        self.valkey = self.exits.enter_context(Valkey(self.folder))
        flags = ("--pool=my-pool", *self.namespace.flags(), f"--state-url={self.valkey.url}", "--drain-timeout=1s")
        flags += (f"--max-buffered-size={traffic.BUDGET_BYTES}",)
        self.picker = self.exits.enter_context(Picker(self.folder, *flags, config=CONFIG, transport=self.transport))
        self.envoy = self.exits.enter_context(Envoy.before(self.folder, self.picker, wiring=TRACING))

    async def _after(self, requests):
        """Faults are paced by traffic, so that a slow machine sees as many as a fast one."""
        target = self.clients.sent + requests
        await eventually(lambda: self.clients.sent >= target, "traffic", timeout=600)

    async def _churn_pods(self):
        for turn in itertools.count():
            number = 2 + turn % (len(HOSTS) - 2)
            with contextlib.suppress(httpx.TransportError, AssertionError):  # The API server may be away.
                pod = self.pods[number]
                if turn % 2:
                    await asyncio.to_thread(self.namespace.set_status, pod, HOSTS[number], False)
                else:
                    await asyncio.to_thread(self.cluster.delete, pod)
                self.faults["pods removed"] += 1
            await self._after(100)
            with contextlib.suppress(httpx.TransportError, AssertionError):
                await asyncio.to_thread(self.namespace.pod, f"pod-{number}", HOSTS[number])
            await self._after(100)

    async def _spoil_scrapes(self):
        async def hang(_):
            await asyncio.Future()

        async def rubbish(_):
            return web.Response(body=b"\xff\x00vllm:num_requests_waiting{ NaN\nvllm:kv_cache_usage_perc -1e999\n" * 99)

        for backend, page in zip(itertools.cycle(self.backends), itertools.cycle([hang, rubbish, hang, rubbish, None])):
            backend.metrics = page
            self.faults["scrapes spoiled"] += 1
            await self._after(max(200, self.total // 100))
            backend.metrics = traffic.HEALTHY_PAGE

    async def _restart_api_server(self):
        for _ in range(self.rounds):
            await self._after(self.total // (self.rounds + 2))
            self.cluster.stop()
            try:
                await self._after(200)
            finally:
                await asyncio.to_thread(self.cluster.start)
            self.faults["API server restarts"] += 1

    async def _take_valkey_away(self):
        for _ in range(self.rounds):
            await self._after(self.total // (2 * self.rounds + 1))
            self.valkey.kill()
            await self._after(self.total // (2 * self.rounds + 1))
            self.valkey = self.exits.enter_context(await asyncio.to_thread(Valkey, self.folder, port=self.valkey.port))
            self.faults["Valkey outages"] += 1

    async def _sicken_and_overload(self):
        async def metric(name):
            return await asyncio.to_thread(self.picker.metric, name)

        async def is_ejected():
            await self._after(50)
            return await metric("epp_endpoint_ejected")

        async def has_stopped_refusing():
            before = await metric("epp_overload_refusals_total")
            await self._after(200)
            return await metric("epp_overload_refusals_total") == before

        for _ in range(self.rounds):
            await self._after(self.total // (2 * self.rounds + 2))
            self.backends[0].handler = traffic.fail
            await eventually(is_ejected, "the sick pod's ejection")
            self.backends[0].handler = traffic.answer
            self.faults["sick pods"] += 1
            await self._after(self.total // (2 * self.rounds + 2))
            await self.clients.overload(has_stopped_refusing)
            self.faults["overloads"] += 1

    async def _watch_memory(self):
        for tenth in range(1, 11):
            await self._after(self.total * tenth // 10 - self.clients.sent)
            self.memory.append(round(psutil.Process(self.picker.pid).memory_info().rss / 2**20, 1))

    def _accounts_are_settled(self):
        samples = [sample for sample in self.picker.samples() if sample.name in GAUGES]
        return {sample.name for sample in samples} >= set(GAUGES[:4]) and not any(s.value for s in samples)
