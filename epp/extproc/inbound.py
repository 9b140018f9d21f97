"""The request half of a stream: has the body parsed and validated, gets the pick, and forwards the body.

    GATHERING    until the first unit is whole: the body, or a gRPC stream's first message
    FORWARDING   the destination has gone out, and each later unit is validated and passed on
    PAUSED       the request waits for the picker's time, for a slow body's next turn, or for its pick
    CLOSED       the exchange has ended

Whatever Envoy sends during a pause is set aside and replayed afterwards, so no other state has to think of pauses.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from enum import Enum, auto
from typing import TYPE_CHECKING

from epp.api.errors import Reject
from epp.api.pausing import Pausable, give_way
from epp.extproc.body_modes import RequestBody, Tunnel
from epp.extproc.budget import Claim
from epp.extproc.overload import Backlog
from epp.requestcontrol.director import Director
from epp.requestcontrol.exchange import Exchange
from epp.requestcontrol.headers import DESTINATION
from epp.scheduling.hooks import CRASHES

if TYPE_CHECKING:
    from epp.extproc.processor import Processor
    from epp.extproc.stream import Stream

_QUICK_BYTES = 8192
_STEPS_PER_UNIT = 128
_REPLAYED_BYTES_A_TURN = 16_384
_BYTES_PER_REPLAY = 512
"""What a message costs to replay however small it is."""
_REPLACED = b"replaced"
"""Stands for a body as it came, once it has been edited: the budget covers one of the two."""

Step = Callable[[], None]


class State(Enum):
    GATHERING = auto()
    FORWARDING = auto()
    PAUSED = auto()
    CLOSED = auto()


GATHERING, FORWARDING, PAUSED, CLOSED = State


class Inbound:
    def __init__(
        self, stream: "Stream", processor: "Processor", director: Director, exchange: Exchange, body: RequestBody
    ) -> None:
        self._stream = stream
        self._processor = processor
        self._director = director
        self._exchange = exchange
        self.body = body
        self._validated: list[bytes] = []
        self._state = self._state_after_pause = GATHERING
        self._reading: tuple[Pausable, Step] | None = None
        """A reading that has given way, and what follows it."""
        self._place_in_backlog: tuple[Backlog, int] | None = None
        self._set_aside: _SetAside | None = None
        self._first_unit: bytes | None = None

    def begin(self) -> None:
        self.body.begin()
        if self.body.destination_first:
            if self._exchange.parser is not None:
                if isinstance(self.body, Tunnel):
                    self._first_unit = b""  # Its headers are the whole request.
                else:
                    self._processor.diagnostics.saw_headers_only()
            self._route()
        else:
            self._advance()

    def request_body(self, chunk: bytes, end: bool) -> None:
        self._receive(chunk, end)

    def request_trailers(self) -> None:
        self._receive(None, True)

    def close(self) -> None:
        if self._state is PAUSED or self._reading is not None:
            self._leave_backlog()
            self._processor.turns.leave(self._take_turn)
        self._state = CLOSED
        self._processor.body_is_in(self._stream)
        if self._reading is not None:
            self._reading[0].abandon()
            self._reading = None
        if self._set_aside is not None:
            self._set_aside.discard()
        self.body.upload.discard()

    # Gathering and forwarding.

    def _receive(self, chunk: bytes | None, end: bool) -> None:
        if self._state is PAUSED:
            self._set_aside = self._set_aside or _SetAside(Claim(self._processor.budget))
            self._set_aside.push(b"" if chunk and self.body.upload.ended else chunk, end)
            return
        if chunk is None:
            self.body.add_trailers()
        else:
            self.body.add(chunk, end)
        self._advance()

    def _advance(self) -> None:
        upload = self.body.upload
        if self._state is GATHERING:
            if upload.ended or upload.next_unit_size():
                self._route()
            else:
                self._processor.expect_body(self._stream)
        elif upload.next_unit_size():
            self._processor.body_is_in(self._stream)  # Each message of a gRPC stream has as long as a whole body.
            self._read(self._validate_later_units, self._forward)
        else:
            self._forward()

    def _route(self) -> None:
        self._processor.body_is_in(self._stream)
        backlog = self._processor.overload.backlog_for(self.body.upload.received)
        if not backlog.run_at_once(self._read_and_pick):
            priority = self._director.resolver.priority(self._exchange.request)
            backlog.join(self, priority)
            self._place_in_backlog = backlog, priority
            self._pause()

    def _read_and_pick(self) -> None:
        self._read(self._read_first_unit, self._pick)

    def _read_first_unit(self) -> None:
        upload = self.body.upload
        if not self.body.destination_first:
            self._first_unit = upload.take(upload.next_unit_size())
        self._director.read(self._exchange, self._first_unit)
        if upload.held:
            self._validate_later_units()

    def _validate_later_units(self) -> None:
        upload = self.body.upload
        while size := upload.next_unit_size():
            unit = upload.take(size)
            self._validated.append(self.body.still_to_send(unit, self._director.check_late_body(self._exchange, unit)))
            give_way(_STEPS_PER_UNIT)

    def _pick(self) -> None:
        waiting = self._director.dispatch(self._exchange)
        if waiting is None:
            self._send_destination()
        else:
            request = self._exchange.request
            self.body.upload.claim.add(len(request.prompt))  # It is a copy, and waits with the body.
            if self._first_unit is not None and self._first_unit is not request.body:
                self._first_unit = _REPLACED
            self._pause()
            waiting.add_done_callback(self._after_waiting)

    def _after_waiting(self, waiting: asyncio.Task[None]) -> None:
        error = Reject("the pick was cancelled", 500) if waiting.cancelled() else waiting.exception()
        if error is None:
            self._resume(self._send_destination)
        elif self._state is not CLOSED:
            self._stream.fail(error)

    def _send_destination(self) -> None:
        exchange, request = self._exchange, self._exchange.request
        assert exchange.response is not None
        result, scores = exchange.response.result, None
        if self._processor.options.emit_scores:
            primary = exchange.record.profiles[result.primary]
            scores = {e.address: total for e, total in zip(primary.scored, primary.totals, strict=True)}
        body = request.body + self._take_validated() if self._validated else request.body
        if self._first_unit is not None and body and not self.body.upload.is_grpc:
            request._header_changes["content-length"] = str(len(body))
        request.headers[DESTINATION] = ",".join(result.addresses)
        self._state = FORWARDING
        self._stream.routed()
        self.body.send_destination(scores, body, is_changed=body is not self._first_unit)
        request._release_body()
        self._first_unit = None
        self._watch_for_the_rest()

    def _forward(self) -> None:
        self.body.emit(self._take_validated())
        self._watch_for_the_rest()

    def _watch_for_the_rest(self) -> None:
        if self.body.is_incomplete:
            self._processor.expect_body(self._stream)
        else:
            self._processor.body_is_in(self._stream)

    def _take_validated(self) -> bytes:
        validated, self._validated = self._validated, []
        return b"".join(validated)

    # Pausing.

    def take_slice(self) -> None:
        self._leave_backlog()
        self._resume(self._read_and_pick)

    def refuse(self, refusal: Reject) -> None:
        self._stream.fail(refusal)

    def _leave_backlog(self) -> None:
        if self._place_in_backlog is not None:
            (backlog, priority), self._place_in_backlog = self._place_in_backlog, None
            backlog.leave(self, priority)

    def _read(self, job: Step, then: Step) -> None:
        if self._is_quick_to_read():
            job()
            then()
        else:
            self._reading = Pausable(job), then
            if self._processor.turns.may_start(self._take_turn, self.body.upload.held):
                self._read_on()
            else:
                self._pause()

    def _is_quick_to_read(self) -> bool:
        """Whether no content could make it slow. A gRPC body may be compressed, or be thousands of tiny messages."""
        upload, exchange = self.body.upload, self._exchange
        if upload.is_grpc or "content-encoding" in exchange.request.headers:
            return not upload.received
        return upload.received <= _QUICK_BYTES or exchange.parser is None

    def _read_on(self) -> None:
        if self._reading is None:  # The turn was asked for only to replay more messages.
            return
        reading, then = self._reading
        is_done = reading.take_turn()
        if reading.inflated_bytes:  # A small compressed body is held inflated while it is read, or waits.
            self.body.upload.claim.take(reading.inflated_bytes)
        if is_done:
            self._reading = None
            self._processor.turns.leave(self._take_turn)
            then()
        else:
            self._wait_for_turn()

    def _wait_for_turn(self) -> None:
        self._pause()
        self._processor.turns.wait(self._take_turn)

    def _take_turn(self) -> None:
        self._resume(self._read_on)

    def _pause(self) -> None:
        self._state_after_pause, self._state = self._state, PAUSED

    def _resume(self, step: Step) -> None:
        if self._state is CLOSED:
            return
        self._state = self._state_after_pause
        try:
            step()
            if self._set_aside is not None:
                self._replay(self._set_aside)
        except CRASHES as error:
            self._stream.fail(error)

    def _replay(self, set_aside: "_SetAside") -> None:
        allowance = _REPLAYED_BYTES_A_TURN
        while set_aside.messages and self._state in (GATHERING, FORWARDING):
            if allowance <= 0:
                self._wait_for_turn()
                return
            chunk, end = set_aside.pop()
            allowance -= _BYTES_PER_REPLAY + len(chunk or b"")
            self._receive(chunk, end)


class _SetAside:
    """The messages that came during a pause. Each is a chunk, or None for the trailers, and whether it is the last."""

    def __init__(self, claim: Claim) -> None:
        self._claim = claim
        self.messages: deque[tuple[bytes | None, bool]] = deque()

    def push(self, chunk: bytes | None, end: bool) -> None:
        self._claim.take(len(chunk or b""))
        self._claim.budget.check_backlog(self._claim.size)
        self.messages.append((chunk, end))

    def pop(self) -> tuple[bytes | None, bool]:
        chunk, end = self.messages.popleft()
        self._claim.add(-len(chunk or b""))
        return chunk, end

    def discard(self) -> None:
        self.messages.clear()
        self._claim.resize(0)
