"""One HTTP/2 stream, which is one gRPC call: messages in, replies out, and the stream's flow control.

- Replies that the peer's windows do not admit wait in a backlog. Until that is empty the peer gets no more window
  on this stream, so a slow reader costs one window of memory and holds up no other stream.
- The handler is always told of an end that it did not ask for.
"""

import asyncio
from collections.abc import Callable
from struct import Struct
from typing import TYPE_CHECKING, Protocol

from google.protobuf.message import DecodeError

from epp.api.errors import Reject
from epp.api.grpc_framing import GRPC_PREFIX
from epp.api.limits import MIB
from epp.extproc.direct import frames, headers
from epp.extproc.direct.frames import DATA, END_HEADERS, END_STREAM, FRAME_BYTES, HEADERS, Error
from epp.extproc.direct.headers import Status

if TYPE_CHECKING:
    from epp.extproc.direct.connection import Connection

_LARGE_MESSAGE_BYTES = 2 * MIB
"""Only a buffered body is this large. A smaller message may be part of a response, and is never refused."""
_PREFIX_BYTES = GRPC_PREFIX.size
_pack_head_and_prefix = Struct(frames.HEAD.format + GRPC_PREFIX.format.removeprefix(">")).pack
_unpack_prefix = GRPC_PREFIX.unpack_from


class Handler(Protocol):
    def receive(self, data: bytes | memoryview) -> None: ...
    def closed(self) -> None: ...

    def fail(self, error: BaseException) -> None:
        """Ends the call, in place of receiving a message that there is no room for."""


class Call:
    def __init__(self, connection: "Connection", stream_id: int, half_closed: bool) -> None:
        self._connection = connection
        self.id = stream_id
        self.handler: Handler | None = None
        """None once the call has ended, though its last frames may still be waiting."""
        self.answered = False
        self.half_closed = half_closed
        self._status: Status | None = None
        self._partial = bytearray()
        self._awaited = 0
        """The length at which `_partial` is worth reading again."""
        self._backlog = bytearray()
        self._receive_window = connection.bounds.stream_window
        self._low_window = self._receive_window // 2
        """At this the peer is given more."""
        self._credit = 0
        """The send window, less the peer's initial window, which the peer may change at any time."""

    def send(self, reply: bytes) -> None:
        if self.handler is None:
            return
        connection, length = self._connection, len(reply)
        if length > connection.max_send_bytes:
            self._fail_under_handler(Status.REPLY_TOO_LARGE)
            return
        if not self.answered:
            self.answered = True
            connection.write(frames.frame(HEADERS, END_HEADERS, self.id, headers.RESPONSE))
        size, window = _PREFIX_BYTES + length, connection.initial_window + self._credit
        if size <= window and size <= connection.send_window and size <= FRAME_BYTES and not self._backlog:
            self._credit -= size
            connection.write_data(_pack_head_and_prefix(size << 8 | DATA, 0, self.id, 0, length) + reply, size)
        elif connection.hold(size):
            self._backlog += GRPC_PREFIX.pack(0, length)
            self._backlog += reply
            connection.wait_for_turn(self)
        else:
            self._fail_under_handler(Status.HOLDING_TOO_MUCH)

    def finish(self) -> None:
        if self.handler is not None:
            self._end(Status.OK)

    def fail(self, status: Status) -> None:
        handler = self.handler
        self._end(status)
        if handler is not None:
            handler.closed()

    def cancel(self) -> None:
        """Ends the call with nothing more sent."""
        handler, self.handler = self.handler, None
        self._connection.release(len(self._partial) + len(self._backlog))
        self._partial.clear()
        self._backlog.clear()
        self._connection.forget(self)
        if handler is not None:
            handler.closed()

    def on_data(self, data: bytes, window_used: int, end: bool) -> None:
        self._receive_window -= window_used
        if self.half_closed or self._receive_window < 0:
            self._connection.reset(self, Error.STREAM_CLOSED if self.half_closed else Error.FLOW_CONTROL)
            return
        self.half_closed = end
        if self._partial:
            self._gather(data)
        else:
            self._deliver(data)
        if end:
            self.on_end()
        elif self._receive_window <= self._low_window:
            self._grant_window()

    def on_end(self) -> None:
        if self._partial:
            self.fail(Status.TRUNCATED)
        elif self.handler is not None:
            self.handler.closed()
            self.finish()

    def widen(self, increment: int) -> None:
        self._credit += increment
        if self._connection.initial_window + self._credit > frames.MAX_31_BITS:
            self._connection.reset(self, Error.FLOW_CONTROL)
        elif self._backlog:
            self._connection.wait_for_turn(self)

    def take_turn(self) -> None:
        """Sends one frame of the backlog. With no window of its own, the call waits for `widen`."""
        connection = self._connection
        size = min(len(self._backlog), connection.initial_window + self._credit, connection.send_window, FRAME_BYTES)
        if size <= 0:
            return
        connection.write_data(frames.frame(DATA, 0, self.id, self._backlog[:size]), size)
        connection.release(size)
        del self._backlog[:size]
        self._credit -= size
        if self._backlog:
            connection.wait_for_turn(self)
        elif self._status is not None:
            self._send_trailers(self._status)
        else:
            self._grant_window()

    def _deliver(self, data: bytes | memoryview) -> None:
        """Hands over each whole message, and keeps the rest."""
        position, end = 0, len(data)
        while position < end and self.handler is not None:
            start = stop = position + _PREFIX_BYTES
            if start <= end:
                compressed, length = _unpack_prefix(data, position)
                if compressed or length > self._connection.max_receive_bytes:
                    self.fail(Status.COMPRESSED if compressed else Status.REQUEST_TOO_LARGE)
                    return
                stop += length
            if stop > end:
                self._awaited = stop - position
                self._gather(data[position:])
                return
            self.handler.receive(data[start:stop])
            position = stop

    def _gather(self, data: bytes | memoryview) -> None:
        if self._awaited > _LARGE_MESSAGE_BYTES and self.handler is not None:
            try:
                self._connection.budget.check_room(len(data), is_small=False)
            except Reject as refusal:
                self.handler.fail(refusal)
                return
        if not self._connection.hold(len(data)):
            self.fail(Status.HOLDING_TOO_MUCH)
            return
        self._partial += data
        if len(self._partial) >= self._awaited:
            gathered, self._partial = self._partial, bytearray()
            self._connection.release(len(gathered))
            self._deliver(memoryview(gathered))

    def _grant_window(self) -> None:
        if self._receive_window <= self._low_window and not self._backlog and self.handler is not None:
            full = self._connection.bounds.stream_window
            self._connection.write(frames.window_update(self.id, full - self._receive_window))
            self._receive_window = full

    def _fail_under_handler(self, status: Status) -> None:
        """The handler is in the middle of a step, so it is told afterwards."""
        assert self.handler is not None
        asyncio.get_running_loop().call_soon(self.handler.closed)
        self._end(status)

    def _end(self, status: Status) -> None:
        self.handler, self._status = None, status
        if self._partial:
            self._connection.release(len(self._partial))
            self._partial.clear()
        if not self._backlog:
            self._send_trailers(status)

    def _send_trailers(self, status: Status) -> None:
        last = frames.frame(HEADERS, END_HEADERS | END_STREAM, self.id, headers.trailers(status, self.answered))
        self._connection.write(last if self.half_closed else last + frames.reset(self.id, Error.NONE))
        self._connection.forget(self)


class Unary:
    """Handles a method that takes one message and gives one."""

    def __init__(self, call: Call, method: Callable[[bytes], bytes]) -> None:
        self._call = call
        self._method = method
        self._answered = False

    def receive(self, data: bytes | memoryview) -> None:
        if self._answered:
            self._call.fail(Status.NOT_ONE_MESSAGE)
            return
        self._answered = True
        try:
            self._call.send(self._method(bytes(data)))
        except DecodeError:
            self._call.fail(Status.MALFORMED)

    def fail(self, error: BaseException) -> None:
        self._call.fail(Status.HOLDING_TOO_MUCH)

    def closed(self) -> None:
        if not self._answered and self._call.handler is self:
            self._call.fail(Status.NOT_ONE_MESSAGE)
