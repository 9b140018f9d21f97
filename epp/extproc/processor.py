"""The ext-proc service as a transport sees it: opens streams, and keeps them all within the limits."""

import asyncio

from epp.api.errors import Reject, busy
from epp.api.request import Request
from epp.extproc.budget import Budget
from epp.extproc.diagnostics import GatewayDiagnostics
from epp.extproc.marks import Marks
from epp.extproc.overload import Overload
from epp.extproc.stream import Options, Sink, Stream
from epp.extproc.turns import Turns
from epp.requestcontrol.director import Director


class Processor:
    def __init__(self, director: Director, options: Options | None = None) -> None:
        self.director = director
        self.options = options or Options()
        self._limits = director.context.limits
        self.budget = Budget(self._limits)
        self.diagnostics = GatewayDiagnostics()
        self.marks = Marks(self.options.replica_key)
        self.turns = Turns(self._limits.buffered_bytes // 16)
        self.overload = Overload(
            self.options.max_pick_delay, self.turns, director.context, slow_to_accept=self.options.on_grpcio
        )
        self.streams: set[Stream] = set()
        self._body_deadlines: dict[Stream, float] = {}
        self._timer: asyncio.TimerHandle | None = None

        gauge = director.context.metrics.gauge
        gauge("llm_d_epp_extproc_streams_inflight", "Open ext-proc streams.", lambda: [((), len(self.streams))])
        gauge("epp_buffered_bytes", "Bytes held for requests and unsent replies.", lambda: [((), self.budget.used)])
        gauge(
            "epp_response_end_hidden",
            "1 while the gateway's wiring hides the end of responses.",
            lambda: [((), self.diagnostics.hides_response_end)],
        )

    def open(self, sink: Sink) -> Stream:
        return Stream(self, sink)

    async def quiet_for(self, seconds: float) -> None:
        """Waits until no request has arrived for this long."""
        while (remaining := self.overload.last_arrival + seconds - self.overload.now()) > 0:  # noqa: ASYNC110
            await asyncio.sleep(remaining)

    def admit(self, stream: Stream, request: Request, body_size: int) -> None:
        """Takes a request on, or refuses it on its headers, which costs least."""
        now = self.overload.last_arrival = self.overload.now()
        backlog = self.overload.backlog_for(body_size)
        if backlog.is_shedding(now):
            backlog.check(self.director.resolver.priority(request), now)
        if len(self.streams) >= self._limits.streams:
            raise busy(f"the picker is at its limit of {self._limits.streams} concurrent requests")
        self.streams.add(stream)

    def expect_body(self, stream: Stream) -> None:
        self._body_deadlines.setdefault(stream, self.director.context.now() + self._limits.body_seconds)
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(self._limits.body_seconds, self._refuse_slow_bodies)

    def body_is_in(self, stream: Stream) -> None:
        self._body_deadlines.pop(stream, None)

    def forget(self, stream: Stream, mark: str) -> None:
        self.marks.revoke(mark)
        self.streams.discard(stream)

    def _refuse_slow_bodies(self) -> None:
        """Deadlines are in order of arrival, so one timer serves all streams."""
        self._timer = None
        while self._body_deadlines:
            stream, deadline = next(iter(self._body_deadlines.items()))
            remaining = deadline - self.director.context.now()
            if remaining > 0:
                self._timer = asyncio.get_running_loop().call_later(remaining, self._refuse_slow_bodies)
                return
            del self._body_deadlines[stream]
            stream.fail(Reject(f"the request body did not arrive within {self._limits.body_seconds:g} s", 408))
