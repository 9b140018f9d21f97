"""Keeps a stateful model's calls on the pod that has their state."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import Field

import epp
from epp.experimental import Booked, Duration, Preparer, Screener, Shared
from epp.plugins.pins import Pins


class SequenceAffinity(Preparer, Screener, Booked, epp.ResponseHeaders, Shared):
    """Sends every call with one `sequence_id` to the endpoint that the scheduler chose for the first.

    If that endpoint leaves, the next call is scheduled anew, and the server reports the broken sequence.
    """

    type_name = "sequence-affinity"
    implicit = True
    protocols = ("oip",)

    class Params(epp.Params):
        idle_timeout: Duration = Field(default=600.0, gt=0)
        """How long a silent sequence is remembered. Keep it above the server's own limit."""

    params: Params

    def setup(self) -> None:
        self._pins = Pins(self.context.now, self.params.idle_timeout)

    def wants(self, request: epp.Request) -> bool:
        """A fast model's next call can reach this replica before word of where another one sent the first."""
        step = request.sequence
        return self.sharing and step is not None and not step.start and self._pins.get(_key(request)) is None

    async def prepare(self, request: epp.Request) -> None:
        await self._pins.wait_for(_key(request), 0.75 * self.deadline)

    def screen(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> Sequence[epp.Endpoint]:
        return endpoints if request.sequence is None else self._pins.narrow(_key(request), endpoints)

    def on_booked(self, request: epp.Request, result: epp.SchedulingResult) -> None:
        if request.sequence is not None:
            # Between replicas, word of an end could overtake the start of a sequence that reuses the id.
            ends = request.sequence.end and not self.sharing
            self._pins.set(_key(request), None if ends else result.endpoint, share=self.sharing)

    def on_headers(self, request: epp.Request, response: epp.Response) -> None:
        if request.sequence is None:
            return
        failed = response.status != 200 or bool(response.grpc_status)
        # A failed last call may be sent again, and the gateway may have taken a fallback for a first one.
        if failed if request.sequence.end else response.endpoint is not response.result.endpoint:
            self._pins.set(_key(request), response.endpoint, share=self.sharing)

    def take_updates(self) -> list[Any]:
        return self._pins.take_updates()

    def apply_updates(self, updates: list[Any], endpoints: Mapping[str, epp.Endpoint]) -> None:
        self._pins.apply_updates(updates, endpoints)


def _key(request: epp.Request) -> str:
    assert request.sequence is not None
    return f"{len(request.model)}:{request.model}{request.sequence.id}"
