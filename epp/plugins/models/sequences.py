"""Keeps a stateful model's calls on the pod that has their state."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import Field

import epp
from epp.experimental import Bookkeeper, Duration, Placement, Preparer, RequestHeaders, Screener, Shared, Stage
from epp.plugins.pins import Pins

_MAX_TARGET_LENGTH = 256


class SequenceAffinity(RequestHeaders, Preparer, Screener, Bookkeeper, epp.ResponseHeaders, Shared):
    """Sends every call with one `sequence_id` to the endpoint, and the model, that the first one went to.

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
        now, lifetime = self.context.now, self.params.idle_timeout
        self._pins = self.context.keep((self.name, "pins", lifetime), lambda: Pins(now, lifetime))

    def on_request(self, request: epp.Request) -> None:
        """A sequence keeps its model, even if the weights of a rewrite change while it runs."""
        if request.sequence is None or request.sequence.start:
            return
        if (target := self._pins.note(_key(request))) and target != _target(request):
            request.target_model = target

    def wants(self, request: epp.Request) -> bool:
        """A fast model's next call can reach this replica before word of where another one sent the first."""
        step = request.sequence
        return self.sharing and step is not None and not step.start and self._pins.get(_key(request)) is None

    async def prepare(self, request: epp.Request) -> None:
        await self._pins.wait_for(_key(request), 0.75 * self.deadline)
        self.on_request(request)

    def screen(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> Sequence[epp.Endpoint]:
        if request.sequence is None:
            return endpoints
        if request.sequence.start and self._pins.note(_key(request)) not in ("", _target(request)):
            return endpoints  # The id is used again, for another model.
        return self._pins.narrow(_key(request), endpoints)

    def on_placed(self, request: epp.Request, placement: Placement) -> None:
        if request.sequence is not None and placement.stage is Stage.SERVE:
            # Between replicas, word of an end could overtake the start of a sequence that reuses the id.
            self._pin(request, None if request.sequence.end and not self.sharing else placement.endpoint)

    def on_headers(self, request: epp.Request, response: epp.Response) -> None:
        """A last call that failed may be sent again, as soon as the client has these headers."""
        if request.sequence is not None and request.sequence.end and (response.status != 200 or response.grpc_status):
            self._pin(request, response.endpoint)

    def take_updates(self) -> list[Any]:
        return self._pins.take_updates()

    def apply_updates(self, updates: list[Any], endpoints: Mapping[str, epp.Endpoint]) -> None:
        self._pins.apply_updates(updates, endpoints)

    def _pin(self, request: epp.Request, endpoint: epp.Endpoint | None) -> None:
        target = _target(request)
        # Interned, since every sequence of a model has the same. A client's header can name a target of any length.
        note = sys.intern(target) if len(target) <= _MAX_TARGET_LENGTH else ""
        self._pins.set(_key(request), endpoint, share=self.sharing, note=note)


def _key(request: epp.Request) -> str:
    assert request.sequence is not None
    return f"{len(request.model)}:{request.model}{request.sequence.id}"


def _target(request: epp.Request) -> str:
    """With the version even if it is empty, so that setting it undoes a rewrite that chose one."""
    return f"{request.target_model}/versions/{request.target_version}"
