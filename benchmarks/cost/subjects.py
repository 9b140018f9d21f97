"""What is measured: starts each in front of the pods, and reads its CPU time and memory."""

import asyncio
import contextlib
import re
import sys
import time
from collections.abc import Awaitable, Iterator
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

import psutil

from benchmarks.cost.load import Client, Traffic
from benchmarks.cost.pods import host_of
from tests.harness import envoy
from tests.harness.picker import Picker
from tests.harness.processes import Process, free_port, listening
from tests.harness.tools import ROOT, python_environment

VLLM_ROUTER = "vllm-router==0.1.17"
ECHO, ROUND_ROBIN, CACHE_AWARE = "echo on grpcio", "vllm-router round_robin", "vllm-router cache_aware"
NO_PROXY, ENVOY_ALONE = "no proxy", "Envoy alone"


class Pods(Process):
    def __init__(self, folder: Path, count: int, page: Path | None = None) -> None:
        port = free_port(host_of(0))
        self.folder = folder
        self.addresses = [f"{host_of(number)}:{port}" for number in range(count)]
        command = [sys.executable, "-m", "benchmarks.cost.pods", count, port, *([page] if page else [])]
        super().__init__(command, folder / f"pods-{port}.log", cwd=ROOT)
        self.wait_until(lambda: "ready" in self.log, "the pods")

    def scrapes(self) -> int:
        with contextlib.closing(HTTPConnection(self.addresses[0], timeout=60)) as connection:
            connection.request("GET", "/scrapes")
            return int(connection.getresponse().read())


@dataclass(frozen=True)
class Usage:
    traffic: Traffic
    seconds: float
    cpu: float
    """The whole process's, user and system, so scraping and garbage collection are in it."""
    envoy_cpu: float | None

    def __add__(self, other: "Usage") -> "Usage":
        envoy_cpu = None if self.envoy_cpu is None else self.envoy_cpu + (other.envoy_cpu or 0)
        return Usage(self.traffic + other.traffic, self.seconds + other.seconds, self.cpu + other.cpu, envoy_cpu)

    @property
    def cores(self) -> float:
        return self.cpu / self.seconds

    @property
    def rate(self) -> float:
        return self.traffic.requests / self.seconds

    def micros_each(self, less_cores: float = 0) -> float:
        return (self.cpu - less_cores * self.seconds) / self.traffic.requests * 1e6

    @property
    def envoy_micros_each(self) -> float | None:
        return None if self.envoy_cpu is None else self.envoy_cpu / self.traffic.requests * 1e6


@dataclass(frozen=True)
class Subject:
    client: Client
    process: Process
    envoy: Process | None

    async def measure(self, load: Awaitable[Traffic]) -> Usage:
        start, cpu, envoy_cpu = time.perf_counter(), _cpu(self.process), _cpu(self.envoy)
        traffic = await load
        envoy_used = _cpu(self.envoy) - envoy_cpu if self.envoy else None
        return Usage(traffic, time.perf_counter() - start, _cpu(self.process) - cpu, envoy_used)

    async def idle_cores(self, seconds: float) -> float:
        return (await self.measure(asyncio.sleep(seconds, Traffic()))).cores

    @property
    def peak_mib(self) -> float:
        (kib,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())
        return int(kib) / 1024


@contextlib.contextmanager
def start(name: str, pods: Pods, *flags: str, wiring: envoy.Wiring | None = None) -> Iterator[Subject]:
    """`name` is a transport, for the picker with `flags`, or one of the names above."""
    with contextlib.ExitStack() as exits:
        gateway = None
        if name == NO_PROXY:
            process, address = pods, pods.addresses[0]
        elif name in (ROUND_ROBIN, CACHE_AWARE):
            port = free_port()
            process, address = exits.enter_context(_router(name.split()[1], pods, port)), f"127.0.0.1:{port}"
        elif name == ENVOY_ALONE:
            process = exits.enter_context(_envoy_alone(pods))
            address = process.address
        else:
            process = exits.enter_context(_Echo(pods) if name == ECHO else _picker(name, pods, *flags))
            gateway = envoy.Envoy.before(pods.folder, process, wiring=wiring, endpoints=pods.addresses)
            address = exits.enter_context(gateway).address
        yield Subject(exits.enter_context(Client(address)), process, gateway)


def _cpu(process: Process | None) -> float:
    return sum(psutil.Process(process.pid).cpu_times()[:2]) if process else 0


def _picker(transport: str, pods: Pods, *flags: str) -> Picker:
    """Ready once it has met the pods, which costs more than keeping up with them."""
    endpoints, met = ",".join(pods.addresses), pods.scrapes() + len(pods.addresses)
    picker = Picker(pods.folder, f"--endpoints={endpoints}", "--drain-timeout=1s", *flags, transport=transport)
    picker.wait_until(lambda: pods.scrapes() >= met, "the first scrapes")
    return picker


class _Echo(Process):
    def __init__(self, pods: Pods) -> None:
        self.port = free_port()
        command = [sys.executable, "-m", "benchmarks.cost.echo", self.port, *pods.addresses]
        super().__init__(command, pods.folder / f"echo-{self.port}.log", cwd=ROOT)
        self.wait_until(lambda: listening(self.port), "the echo server")


def _router(policy: str, pods: Pods, port: int) -> Process:
    command = [
        python_environment("vllm-router", [VLLM_ROUTER]) / "bin" / "vllm-router",
        *("--host=127.0.0.1", f"--port={port}", "--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"),
        *(f"--policy={policy}", "--log-level=error", "--worker-startup-check-interval=1"),
        *("--worker-urls", *(f"http://{address}" for address in pods.addresses)),
    ]
    router = Process(command, pods.folder / f"router-{port}.log")
    router.wait_until(lambda: listening(port), "vllm-router")
    return router


def _envoy_alone(pods: Pods) -> envoy.Envoy:
    """The same Envoy without the ext-proc filter, falling back on round robin."""
    port = free_port()
    config = envoy.bootstrap(port, [], envoy.Wiring(override_host=True), pods.addresses)
    (listener,) = config["static_resources"]["listeners"]
    filters = listener["filter_chains"][0]["filters"][0]["typed_config"]["http_filters"]
    filters[:] = [entry for entry in filters if entry["name"] != "envoy.filters.http.ext_proc"]
    return envoy.Envoy(pods.folder, config, port)
