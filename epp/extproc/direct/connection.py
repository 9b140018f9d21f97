"""One HTTP/2 connection: acts on frames, keeps the peer within the bounds, and gathers what its calls write.

- All that one read causes goes out in one write. Replies made at other times go out on the loop's next turn.
- The connection's receive window is always refilled: back-pressure is per stream. Reading stops only while the peer
  leaves the socket itself unread, which also bounds the answers owed to a flood of PING or SETTINGS.
"""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from epp.api.limits import MIB
from epp.extproc.budget import Claim
from epp.extproc.direct import frames
from epp.extproc.direct.call import Call, Unary
from epp.extproc.direct.frames import ACK, DATA, END_STREAM, MAX_31_BITS, PADDED, Error, Violation
from epp.extproc.direct.headers import Request, RequestDecoder, Status
from epp.extproc.direct.reader import Reader
from epp.extproc.messages import SERVICE
from epp.extproc.transport import CONNECTION_AGE_SECONDS, HEADER_BYTES, STREAMS_A_CONNECTION, Listener

log = logging.getLogger(__name__)

_PROCESS = f"/{SERVICE}/Process"
_CAUGHT_UP_PING = b"caughtup"
_FAREWELL_PING = b"farewell"
_DECODED_HEADER_BYTES = 80 * 1024
_FRAMES_A_FLUSH = 32
"""Of calls' backlogs, which stay where the budget counts them until the socket can take them."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Bounds:
    """On one connection."""

    streams: int = 10_000
    """More than the peer is asked to keep to, since it may open a burst before it hears that."""
    header_bytes: int = HEADER_BYTES
    stream_window: int = MIB
    connection_window: int = 16 * MIB
    held_bytes: int = 1024 * MIB
    """Incomplete messages and unsent replies, beyond one message of the largest size."""
    reset_burst: int = 10_000
    resets_per_second: float = 1000
    """Cancelling a stream that has had a reply is how Envoy ends it, and does not count."""
    age_seconds: float = CONNECTION_AGE_SECONDS
    greeting_seconds: float = 30
    farewell_seconds: float = 1


class Connection(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(self, listener: Listener, bounds: Bounds, on_open: Callable[["Connection"], None]) -> None:
        self._listener = listener
        self._on_open = on_open
        self._loop = asyncio.get_running_loop()
        self.lost: asyncio.Future[None] = self._loop.create_future()
        self.bounds = bounds
        self.max_receive_bytes = listener.max_receive_bytes
        self.max_send_bytes = listener.max_send_bytes or MAX_31_BITS
        self.send_window = self.initial_window = frames.DEFAULT_WINDOW
        self.budget = listener.budget

        self._claim = Claim(listener.budget)
        self._calls: dict[int, Call] = {}
        self._turns: OrderedDict[Call, None] = OrderedDict()
        self._output: list[bytes] = []
        self._flush_is_due = self._socket_is_full = False
        self._reader = Reader(bounds.header_bytes)
        self._unacknowledged = 0
        self._decoder = RequestDecoder(min(bounds.header_bytes, _DECODED_HEADER_BYTES))
        self._last_stream = 0
        self._resets_left, self._last_reset_at = float(bounds.reset_burst), self._loop.time()
        self._timer: asyncio.TimerHandle | None = None
        self._output_pause: asyncio.TimerHandle | None = None
        self._farewell: Error | None = None
        self._last_accepted = MAX_31_BITS
        self._is_greeted = self._closing = False

    # What the event loop calls.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(high=MIB)
        settings = {
            frames.MAX_CONCURRENT_STREAMS: min(self.bounds.streams, STREAMS_A_CONNECTION),
            frames.INITIAL_WINDOW_SIZE: self.bounds.stream_window,
            frames.MAX_HEADER_LIST_SIZE: self.bounds.header_bytes,
        }
        self.write(frames.frame(frames.SETTINGS, 0, 0, b"".join(frames.SETTING.pack(*s) for s in settings.items())))
        self.write(frames.window_update(0, self.bounds.connection_window - frames.DEFAULT_WINDOW))
        self._set_timer(self.bounds.greeting_seconds, self.abort)
        self._on_open(self)

    def data_received(self, data: bytes) -> None:
        if self._closing:
            return
        self._flush_is_due, initial_window = True, self.initial_window
        try:
            for kind, flags, stream_id, payload in self._reader.read(data):
                if kind != DATA:
                    self._on_frame(kind, flags, stream_id, payload)
                    continue
                self._unacknowledged += (size := len(payload))
                if flags & PADDED:
                    payload = frames.content(flags, payload)
                if call := self._calls.get(stream_id) or self._find(stream_id):
                    call.on_data(payload, size, flags & END_STREAM != 0)
            self._refill_window()
        except Violation as violation:
            # What never spoke HTTP/2 is a probe or a scanner, and not worth a warning.
            level = logging.WARNING if self._reader.saw_preface else logging.DEBUG
            log.log(level, "closing a connection that broke the protocol", extra={"reason": str(violation)})
            self.write(frames.go_away(min(self._last_stream, self._last_accepted), violation.code, str(violation)))
            self._close()
        if self.initial_window != initial_window:  # Once a read, however many SETTINGS it held.
            for call in list(self._calls.values()):
                call.widen(0)
        self._flush()

    def pause_writing(self) -> None:
        self._socket_is_full = True
        self._transport.pause_reading()

    def resume_writing(self) -> None:
        self._socket_is_full = False
        self._transport.resume_reading()
        self._flush_soon()

    def connection_lost(self, error: Exception | None) -> None:
        self._close()
        self._clear_timer()
        self.lost.set_result(None)

    # What the server calls.

    def go_away(self, code: Error = Error.NONE) -> None:
        """Open calls run to their end. So do those already on the wire, which arrive before the PING's answer."""
        self._say_farewell(code)
        if not self._closing:
            self._set_timer(self.bounds.farewell_seconds, self._stop_accepting)

    def abort(self) -> None:
        self._resume_output()
        self._flush()
        self._close()
        self._transport.abort()

    # What calls use.

    def write(self, data: bytes) -> None:
        self._output.append(data)
        if not self._flush_is_due:
            self._flush_soon()

    def write_data(self, frame: bytes, size: int) -> None:
        """Writes a DATA frame, whose `size` bytes of payload the send window must have room for."""
        self.send_window -= size
        self._output.append(frame)
        if not self._flush_is_due:
            self._flush_soon()

    def wait_for_turn(self, call: Call) -> None:
        self._turns[call] = None
        if not self._flush_is_due:
            self._flush_soon()

    def hold(self, size: int) -> bool:
        fits = self.held + size <= self.bounds.held_bytes + self.max_receive_bytes
        if fits:
            self._claim.add(size)
        return fits

    def release(self, size: int) -> None:
        self._claim.add(-size)

    @property
    def held(self) -> int:
        return self._claim.size

    def reset(self, call: Call, code: Error) -> None:
        self.write(frames.reset(call.id, code))
        call.cancel()
        self._count_reset()

    def forget(self, call: Call) -> None:
        self._calls.pop(call.id, None)
        self._turns.pop(call, None)
        if not self._calls and self._last_accepted != MAX_31_BITS:
            self._close()

    # Writing and closing.

    def _flush_soon(self) -> None:
        self._flush_is_due = True
        self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        if self._output_pause is not None:
            return
        frames_left = _FRAMES_A_FLUSH
        while self._turns and frames_left and self.send_window > 0 and not self._socket_is_full:
            self._turns.popitem(last=False)[0].take_turn()  # A frame each, so that a large body delays no other.
            frames_left -= 1
        self._flush_is_due = False
        if self._output:
            self._send_output()
        if not frames_left:
            self._flush_soon()

    def _send_output(self) -> None:
        data = b"".join(self._output)
        self._output.clear()
        if not self._transport.is_closing():
            self._transport.write(data)

    def _pause_output_until_read(self) -> None:
        """Makes what is written next the start of a read for the peer. It costs one round trip."""
        self.write(frames.frame(frames.PING, 0, 0, _CAUGHT_UP_PING))
        self._send_output()
        self._output_pause = self._loop.call_later(self.bounds.farewell_seconds, self._resume_output)

    def _resume_output(self) -> None:
        if self._output_pause is not None:
            self._output_pause.cancel()
            self._output_pause = None
            self._flush_soon()

    def _retire(self) -> None:
        """Goes away in no hurry: a stream that crossed the last GOAWAY would fail its request."""
        self._say_farewell(Error.NONE)
        self._set_timer(self.bounds.greeting_seconds, self._stop_accepting)

    def _say_farewell(self, code: Error) -> None:
        if self._farewell is None and not self._closing:
            self._farewell = code
            # A reply can make Envoy open a stream for a later filter, which it sends only at the end of that read.
            # A GOAWAY between the two would fail the stream's request.
            self._pause_output_until_read()
            self.write(frames.go_away(MAX_31_BITS, code) + frames.frame(frames.PING, 0, 0, _FAREWELL_PING))

    def _stop_accepting(self) -> None:
        if self._farewell is not None and self._last_accepted == MAX_31_BITS:
            self._last_accepted = min(self._last_stream, MAX_31_BITS - 1)
            self.write(frames.go_away(self._last_stream, self._farewell))
            if not self._calls:
                self._close()

    def _close(self) -> None:
        """The peer has a moment to hang up first: closing on bytes still in flight would lose our last frames."""
        if not self._closing:
            self._closing = True
            self._resume_output()
            for call in list(self._calls.values()):
                call.cancel()
            self._set_timer(self.bounds.farewell_seconds, self._hang_up)

    def _hang_up(self) -> None:
        self._transport.close()
        self._set_timer(self.bounds.greeting_seconds, self.abort)

    def _set_timer(self, seconds: float, action: Callable[[], None]) -> None:
        self._clear_timer()
        self._timer = self._loop.call_later(seconds, action)

    def _clear_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _count_reset(self) -> None:
        """A gateway's own clients can cause resets, so the connection is drained and no other request suffers."""
        bounds, now = self.bounds, self._loop.time()
        earned = (now - self._last_reset_at) * bounds.resets_per_second
        self._resets_left, self._last_reset_at = min(self._resets_left + earned, bounds.reset_burst) - 1, now
        if self._resets_left < 0 and self._farewell is None:
            log.warning("draining a connection that resets streams too fast")
            self.go_away(Error.ENHANCE_YOUR_CALM)

    # Reading.

    def _refill_window(self) -> None:
        if self._unacknowledged >= self.bounds.connection_window // 2:
            self.write(frames.window_update(0, self._unacknowledged))
            self._unacknowledged = 0

    def _on_frame(self, kind: int, flags: int, stream_id: int, payload: bytes) -> None:
        """PRIORITY and extensions are ignored. So is GOAWAY: it limits the streams that we open, and we open none."""
        if kind == frames.HEADERS:
            self._on_headers(stream_id, payload, flags & END_STREAM != 0)
        elif kind == frames.RST_STREAM and (call := self._find(stream_id)):
            call.cancel()
            if not call.answered:
                self._count_reset()
        elif kind == frames.WINDOW_UPDATE:
            self._on_window_update(stream_id, int.from_bytes(payload) & MAX_31_BITS)
        elif kind == frames.SETTINGS and not flags & ACK:
            self.initial_window = frames.read_initial_window(payload, self.initial_window)
            self.write(frames.frame(frames.SETTINGS, ACK, 0))
            if not self._is_greeted and self._farewell is None:
                self._is_greeted = True
                self._set_timer(self.bounds.age_seconds, self._retire)
        elif kind == frames.PING and not flags & ACK:
            self.write(frames.frame(frames.PING, ACK, 0, payload))
        elif kind == frames.PING and payload == _CAUGHT_UP_PING:
            self._resume_output()
        elif kind == frames.PING and payload == _FAREWELL_PING:
            self._stop_accepting()

    def _on_headers(self, stream_id: int, block: bytes, end: bool) -> None:
        request = self._decoder.decode(block)  # Even for a stream that is ignored, as it may change the table.
        if stream_id > self._last_stream:
            self._last_stream = stream_id
            if stream_id <= self._last_accepted:
                self._open(Call(self, stream_id, end), request)
        elif call := self._calls.get(stream_id):
            if end or call.half_closed:
                call.on_data(b"", 0, end)
            else:
                self.reset(call, Error.PROTOCOL)

    def _open(self, call: Call, request: Request) -> None:
        listener = self._listener
        self._calls[call.id] = call
        if len(self._calls) > self.bounds.streams:
            self.reset(call, Error.REFUSED_STREAM)
        elif not request.is_well_formed:
            self.reset(call, Error.PROTOCOL)
        elif not request.is_grpc:
            call.fail(Status.NOT_GRPC)
        elif request.path == _PROCESS and listener.processor is not None:
            call.handler = listener.processor.open(call)
        elif method := listener.unary.get(request.path):
            call.handler = Unary(call, method)
        else:
            call.fail(Status.UNKNOWN_METHOD)
        if call.half_closed:
            call.on_end()

    def _on_window_update(self, stream_id: int, increment: int) -> None:
        if not increment:
            raise Violation(Error.PROTOCOL, "a window update is zero")
        if not stream_id:
            self.send_window += increment
            if self.send_window > MAX_31_BITS:
                raise Violation(Error.FLOW_CONTROL, "the connection's window is too large")
        elif call := self._find(stream_id):
            call.widen(increment)

    def _find(self, stream_id: int) -> Call | None:
        """None for a stream that has ended, since the peer may not know that yet."""
        if stream_id > self._last_stream or not stream_id & 1:
            raise Violation(Error.PROTOCOL, "a frame names a stream that was never opened")
        return self._calls.get(stream_id)
