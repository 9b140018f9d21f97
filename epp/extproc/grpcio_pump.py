"""Carries the messages of one grpcio call to its stream, and the replies back.

grpcio leaks about 100 bytes for each operation that is cancelled or fails, and Envoy ends every call with a reset. So:

- Reads and writes are made outside the handler's task, which grpcio cancels on a reset. They then end by themselves.
- The status is held back for a moment, in which the reset mostly comes and makes it needless.
"""

import asyncio
from collections import deque

import grpc

from epp.extproc.budget import Budget, Claim
from epp.extproc.processor import Processor

Call = grpc.aio.ServicerContext[bytes, bytes]

STATUS_DELAY_SECONDS = 0.1
_GATEWAY_GONE = (grpc.aio.BaseError, asyncio.InvalidStateError)


class Pump:
    """Replies to a message are written before the next is read. Those that come later have a task of their own."""

    __slots__ = ("_call", "_finished", "_late_writer", "_over", "_reader", "_reading", "_replies", "_stream", "_unsent")

    def __init__(self, call: Call, processor: Processor, budget: Budget) -> None:
        self._call = call
        self._replies: deque[bytes] = deque()
        self._unsent = Claim(budget)
        self._finished = False
        self._reading = False
        """The reader waits for a message, and so cannot write."""
        self._late_writer: asyncio.Task[None] | None = None
        self._stream = processor.open(self)
        loop = asyncio.get_running_loop()
        self._over: asyncio.Future[None] = loop.create_future()
        self._reader = loop.create_task(self._read())

    async def serve(self) -> None:
        """The handler's part: its return sends the status."""
        try:
            await self._over
        finally:
            self._finished = True
            self._replies.clear()
            self._unsent.resize(0)
            self._stream.closed()
            del self._stream
        await asyncio.sleep(STATUS_DELAY_SECONDS)

    def send(self, reply: bytes) -> None:
        if not self._finished:
            self._replies.append(reply)
            self._unsent.add(len(reply))
            self._write_if_reading()

    def finish(self) -> None:
        if not self._finished:
            self._finished = True
            self._write_if_reading()

    def _write_if_reading(self) -> None:
        if self._reading and self._late_writer is None:
            self._late_writer = asyncio.create_task(self._write_late())

    async def _read(self) -> None:
        try:
            while not self._finished:
                self._reading = True
                message = await self._call.read()
                self._reading = False
                if self._late_writer is not None:
                    await self._late_writer  # grpcio allows one write at a time.
                if not self._finished:
                    self._deliver(message)
                del message  # It may be a whole body, and the next read may be minutes away.
                await self._write()
        except _GATEWAY_GONE:
            self._over.cancel()  # A status on the dead call would be logged as an error.
        finally:
            self._end()

    def _deliver(self, message: object) -> None:
        if isinstance(message, bytes):
            self._stream.receive(message)
        else:
            self._stream.closed()

    async def _write(self) -> None:
        while self._replies:
            reply = self._replies.popleft()
            await self._call.write(reply)
            self._unsent.add(-min(len(reply), self._unsent.size))  # A call that ended meanwhile has given it back.

    async def _write_late(self) -> None:
        try:
            await self._write()
        except _GATEWAY_GONE:
            self._over.cancel()
        self._late_writer = None
        if self._finished:
            self._end()

    def _end(self) -> None:
        if not self._over.done():
            self._over.set_result(None)
