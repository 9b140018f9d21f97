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

from benchmarks.cost.load import Client, Traffic
from benchmarks.cost.peers import GoPicker, Router
from benchmarks.cost.pods import host_of
from tests.harness import envoy
from tests.harness.picker import Picker
from tests.harness.processes import Process, free_port, listening
from tests.harness.tools import ROOT

ECHO, ROUND_ROBIN, CACHE_AWARE = "echo on grpcio", "vllm-router round_robin", "vllm-router cache_aware"
SMG = "smg round_robin", "smg cache_aware"
GO, NO_PROXY, ENVOY_ALONE = "Go picker", "no proxy", "Envoy alone"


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
def start(
    name: str, pods: Pods, *flags: str, wiring: envoy.Wiring | None = None, go_picker: Path | None = None
) -> Iterator[Subject]:
    """`name` is a transport, for the picker with `flags`, or one of the names above."""
    with contextlib.ExitStack() as exits:
        gateway = None
        if name == NO_PROXY:
            process, address = pods, pods.addresses[0]
        elif name in (ROUND_ROBIN, CACHE_AWARE, *SMG):
            process = exits.enter_context(Router(*name.split(), pods.addresses, pods.folder))
            address = process.address
        elif name == ENVOY_ALONE:
            process = exits.enter_context(_envoy_alone(pods))
            address = process.address
        else:
            if name == GO:
                process = exits.enter_context(GoPicker(go_picker, pods.addresses, pods.folder))
            else:
                process = exits.enter_context(_Echo(pods) if name == ECHO else _picker(name, pods, *flags))
            gateway = envoy.Envoy.before(pods.folder, process, wiring=wiring, endpoints=pods.addresses)
            address = exits.enter_context(gateway).address
        yield Subject(exits.enter_context(Client(address)), process, gateway)


def _cpu(process: Process | None) -> float:
    return process.cpu_seconds if process else 0


def _picker(transport: str, pods: Pods, *flags: str) -> Picker:
    """Ready once it has met the pods, which costs more than keeping up with them."""
    endpoints, met = ",".join(pods.addresses), pods.scrapes() + len(pods.addresses)
    patient = "--max-pick-delay=60s"  # Most rows load it to the full, and count any refusal as a failure.
    picker = Picker(pods.folder, f"--endpoints={endpoints}", "--drain-timeout=1s", patient, *flags, transport=transport)
    picker.wait_until(lambda: pods.scrapes() >= met, "the first scrapes")
    return picker


class _Echo(Process):
    def __init__(self, pods: Pods) -> None:
        self.port = free_port()
        command = [sys.executable, "-m", "benchmarks.cost.echo", self.port, *pods.addresses]
        super().__init__(command, pods.folder / f"echo-{self.port}.log", cwd=ROOT)
        self.wait_until(lambda: listening(self.port), "the echo server")


def _envoy_alone(pods: Pods) -> envoy.Envoy:
    """The same Envoy without the ext-proc filter, falling back on round robin."""
    port = free_port()
    config = envoy.bootstrap(port, [], envoy.Wiring(override_host=True), pods.addresses)
    (listener,) = config["static_resources"]["listeners"]
    filters = listener["filter_chains"][0]["filters"][0]["typed_config"]["http_filters"]
    filters[:] = [entry for entry in filters if entry["name"] != "envoy.filters.http.ext_proc"]
    return envoy.Envoy(pods.folder, config, port)
