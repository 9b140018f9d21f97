"""Seeded prompts, and an HTTP/1.1 client that costs little."""

import asyncio
import bisect
import itertools
import json
import re
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from functools import cache
from random import Random
from typing import Any, Self, cast

from benchmarks.cost.pods import MODEL

PREFIXES = 50
CHAT_FROM_BYTES = 100_000
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
_serial = itertools.count()


@cache
def _text() -> bytes:
    letters = (b"etaoinshrdlucmfw   " * 14)[:256]
    return Random(0).randbytes(6_000_000).translate(letters)


@cache
def _conversation() -> tuple[memoryview, list[int]]:
    """JSON messages as agents send them, each followed by a comma, and the offset of each.

    They have line breaks, quotes and escaped characters, content as strings and as parts, and tool calls.
    """
    random, words, messages = Random(0), _text().decode(), []

    def text() -> str:
        start = random.randrange(len(words) - 4000)
        lines = [words[start + 70 * n : start + 70 * n + 70] for n in range(random.randint(1, 36))]
        return "\n".join(
            random.choice(("{}", "{}", '    log("{}")', "{} \u2014 caf\u00e9")).format(line) for line in lines
        )

    for turn in range(1400):
        call = {"id": f"call_{turn}", "type": "function", "function": {"name": "read", "arguments": '{"path": "a.py"}'}}
        messages += [
            {"role": "user", "content": [{"type": "text", "text": text()}]},
            {"role": "assistant", "content": text(), "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": text()},
        ]
    encoded = [json.dumps(message).encode() + b"," for message in messages]
    return memoryview(b"".join(encoded)), [0, *itertools.accumulate(map(len, encoded))]


def _messages(first: int, size: int) -> list[bytes | memoryview]:
    """About `size` bytes of whole messages, starting over at the conversation's end."""
    (encoded, offsets), pieces = _conversation(), []
    while size > 0:
        start, stop = offsets[first], offsets[min(bisect.bisect(offsets, offsets[first] + size), len(offsets) - 1)]
        pieces.append(encoded[start:stop])
        first, size = 0, size - (stop - start)
    return pieces


@dataclass(frozen=True)
class Prompts:
    """Requests that each have one of 50 prefixes and an ending of its own. Large ones are chats of many turns."""

    size: int
    shared: float = 0.75
    tokens: int = 1
    stream: bool = False

    def request(self, random: Random) -> list[bytes | memoryview]:
        path, fields = self._chat(random) if self.size >= CHAT_FROM_BYTES else self._completion(random)
        stream = b"true" if self.stream else b"false"
        body = [b'{"model":"%b","max_tokens":%d,"stream":%b,' % (MODEL.encode(), self.tokens, stream), *fields, b"}"]
        head = b"POST %b HTTP/1.1\r\nhost: bench\r\ncontent-type: application/json\r\n" % path
        return [head + b"content-length: %d\r\n\r\n" % sum(map(len, body)), *body]

    def _completion(self, random: Random) -> tuple[bytes, list[bytes | memoryview]]:
        text, shared = memoryview(_text()), int(self.size * self.shared)
        prefix, ending = random.randrange(PREFIXES) * 10_007, random.randrange(1_000_000)
        own = b"%d " % next(_serial), text[ending : ending + self.size - shared]
        return b"/v1/completions", [b'"prompt":"', text[prefix : prefix + shared], *own, b'"']

    def _chat(self, random: Random) -> tuple[bytes, list[bytes | memoryview]]:
        shared, own = int(self.size * self.shared), b'{"role": "user", "content": "%d"}' % next(_serial)
        prefix = _messages(3 * random.randrange(PREFIXES), shared)
        ending = _messages(3 * random.randrange(1000), self.size - shared)
        return b"/v1/chat/completions", [b'"messages":[', *prefix, own + b",", *ending, own, b"]"]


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


async def _at_random_times(send: Callable[[], Coroutine], per_second: float, seconds: float) -> list[tuple[float, Any]]:
    start, random, sent = time.perf_counter(), Random(2), []
    async with asyncio.timeout(seconds + 120), asyncio.TaskGroup() as group:
        for arrival in sorted(random.uniform(0, seconds) for _ in range(round(per_second * seconds))):
            if (early := start + arrival - time.perf_counter()) > 0:
                await asyncio.sleep(early)
            sent.append((arrival, group.create_task(send())))
    return [(arrival, task.result()) for arrival, task in sent]


class Client:
    """Under `keep_busy` and `at_rate`, any answer but a whole 200 stops the run."""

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
        traffic, numbers = Traffic(), itertools.count()
        await _at_random_times(lambda: self._send(choose(next(numbers)), traffic), per_second, seconds)
        return traffic

    async def offer(
        self, prompts: Prompts, per_second: float, seconds: float, patience: float
    ) -> list[tuple[float, int]]:
        """Like `at_rate`, for a server that may refuse. Returns when each request was sent, and its `status_of`."""
        return await _at_random_times(lambda: self.status_of(prompts, patience), per_second, seconds)

    async def status_of(self, prompts: Prompts, patience: float) -> int:
        """The HTTP status, or 0 if none came within `patience` seconds."""
        connection = await self._connection()
        try:
            answer = await asyncio.wait_for(connection.ask(prompts.request(self._random)), patience)
        except (TimeoutError, ConnectionError):
            connection.transport.abort()
            return 0
        if b"\r\nconnection: close" in answer:
            connection.transport.abort()
        else:
            self._idle.append(connection)
        return int(answer.split(b" ", 2)[1])

    async def _connection(self) -> _Connection:
        if self._idle:
            return self._idle.pop()
        return (await asyncio.get_running_loop().create_connection(_Connection, self._host, self._port))[1]

    async def _send(self, prompts: Prompts, traffic: Traffic) -> None:
        connection = await self._connection()
        request, start = prompts.request(self._random), time.perf_counter()
        answer = await connection.ask(request)
        traffic.seconds[prompts].append(time.perf_counter() - start)
        self._idle.append(connection)
        expected = prompts.tokens if prompts.stream else 1
        if not answer.startswith(b"HTTP/1.1 200") or answer.count(b'"choices"') != expected:
            raise RuntimeError(f"a request failed: {answer[:500]!r}")
