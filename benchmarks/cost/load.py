"""Seeded prompts, and an HTTP/1.1 client that costs little. Any answer but a whole 200 stops the run."""

import asyncio
import itertools
import re
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from random import Random
from typing import Self, cast

from benchmarks.cost.pods import MODEL

PREFIXES = 50
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
_serial = itertools.count()


@cache
def _text() -> bytes:
    letters = (b"etaoinshrdlucmfw   " * 14)[:256]
    return Random(0).randbytes(6_000_000).translate(letters)


@dataclass(frozen=True)
class Prompts:
    """Completion requests, each with one of 50 prefixes and an ending of its own."""

    size: int
    shared: float = 0.75
    tokens: int = 1
    stream: bool = False

    def request(self, random: Random) -> list[bytes | memoryview]:
        text, shared = memoryview(_text()), int(self.size * self.shared)
        prefix, ending = random.randrange(PREFIXES) * 10_007, random.randrange(1_000_000)
        stream = b"true" if self.stream else b"false"
        body: list[bytes | memoryview] = [
            b'{"model":"%b","max_tokens":%d,"stream":%b,"prompt":"' % (MODEL.encode(), self.tokens, stream),
            text[prefix : prefix + shared],
            b"%d " % next(_serial),
            text[ending : ending + self.size - shared],
            b'"}',
        ]
        head = b"POST /v1/completions HTTP/1.1\r\nhost: bench\r\ncontent-type: application/json\r\n"
        return [head + b"content-length: %d\r\n\r\n" % sum(map(len, body)), *body]


@dataclass
class Traffic:
    seconds: dict[Prompts, list[float]] = field(default_factory=lambda: defaultdict(list))
    """From the first byte sent to the last received."""

    def __add__(self, other: "Traffic") -> "Traffic":
        both = Traffic()
        for prompts, seconds in (*self.seconds.items(), *other.seconds.items()):
            both.seconds[prompts] += seconds
        return both

    @property
    def requests(self) -> int:
        return sum(map(len, self.seconds.values()))

    def percentile(self, prompts: Prompts, share: float) -> float:
        ordered = sorted(self.seconds[prompts])
        return ordered[int(share * (len(ordered) - 1))]


class _Connection(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._answer: asyncio.Future[bytes] | None = None

    def ask(self, request: list[bytes | memoryview]) -> asyncio.Future[bytes]:
        self._answer, self._received, self._size = asyncio.get_running_loop().create_future(), bytearray(), -1
        self.transport.writelines(request)
        return self._answer

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        if self._size < 0 and (end := received.find(b"\r\n\r\n")) >= 0:
            length = _LENGTH.search(received, 0, end)
            self._size = end + 4 + int(length[1]) if length else 0
        whole = len(received) == self._size or (self._size == 0 and received.endswith(b"\r\n0\r\n\r\n"))
        if whole and self._answer is not None and not self._answer.done():
            self._answer.set_result(bytes(received))

    def connection_lost(self, error: Exception | None) -> None:
        if self._answer is not None and not self._answer.done():
            self._answer.set_exception(ConnectionError(f"closed after {bytes(self._received[:300])!r}"))


class Client:
    def __init__(self, address: str) -> None:
        host, _, port = address.rpartition(":")
        self._host, self._port = host, int(port)
        self._idle: list[_Connection] = []
        self._random = Random(1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for connection in self._idle:
            connection.transport.abort()

    async def keep_busy(self, prompts: Prompts, at_once: int, seconds: float) -> Traffic:
        traffic, end = Traffic(), time.perf_counter() + seconds

        async def one_after_another(number: int) -> None:
            if prompts.stream:  # So that the streams' chunks do not all come in step.
                await asyncio.sleep(number * 0.0011)
            while time.perf_counter() < end:
                await self._send(prompts, traffic)

        async with asyncio.timeout(seconds + 120):
            await asyncio.gather(*map(one_after_another, range(at_once)))
        return traffic

    async def at_rate(self, choose: Callable[[int], Prompts], per_second: float, seconds: float) -> Traffic:
        """Arrivals are at seeded random times, and never wait for answers. `choose` is given each one's number."""
        traffic, start, random = Traffic(), time.perf_counter(), Random(2)
        arrivals = sorted(random.uniform(0, seconds) for _ in range(round(per_second * seconds)))
        async with asyncio.timeout(seconds + 120), asyncio.TaskGroup() as group:
            for number, arrival in enumerate(arrivals):
                await asyncio.sleep(start + arrival - time.perf_counter())
                group.create_task(self._send(choose(number), traffic))
        return traffic

    async def _send(self, prompts: Prompts, traffic: Traffic) -> None:
        if self._idle:
            connection = self._idle.pop()
        else:
            _, connection = await asyncio.get_running_loop().create_connection(_Connection, self._host, self._port)
        request, start = prompts.request(self._random), time.perf_counter()
        answer = await connection.ask(request)
        traffic.seconds[prompts].append(time.perf_counter() - start)
        self._idle.append(connection)
        expected = prompts.tokens if prompts.stream else 1
        if not answer.startswith(b"HTTP/1.1 200") or answer.count(b'"choices"') != expected:
            raise RuntimeError(f"a request failed: {answer[:500]!r}")
