"""Sends calls about a stored response or conversation to the pod that holds it."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from pydantic import Field

import epp
from epp.experimental import Duration, Outcome, Preparer, RequestHeaders, Screener, Shared
from epp.plugins.parsers.responses import ON_ID
from epp.plugins.pins import Pins

_BY_ID = re.compile(r"/(?:responses|conversations)/(?!input_tokens$|compact$)([^/]+)(?:/cancel|/(?:input_)?items.*)?$")
_STORING = ("response", "conversation", "compaction")
_MAX_ID_BYTES = 2048


class ResponseAffinity(RequestHeaders, Preparer, Screener, Shared):
    """Sends a call that names a stored response or conversation to the endpoint that made it.

    That is `previous_response_id`, `conversation`, and GET, cancel and DELETE by id. If the endpoint has left or the id
    is unknown, the request is scheduled like any other, and the server answers for itself.
    """

    type_name = "response-affinity"
    implicit = True

    class Params(epp.Params):
        idle_timeout: Duration = Field(default=86_400.0, gt=0)
        """How long an id that nothing names is remembered. The latest 200,000 are kept at most."""

    params: Params

    def setup(self) -> None:
        lifetime = self.params.idle_timeout
        self._pins = self.context.keep((self.name, "pins", lifetime), partial(Pins, self.context.now, lifetime))
        self._named: epp.Slot[str] = epp.Slot()

    def on_request(self, request: epp.Request) -> None:
        if request.operation in _STORING and request.protocol == "openai":
            self._named[request] = _id_in(request, "previous_response_id") or _id_in(request, "conversation")
            if bytes(request.raw_fields.get("store", b"")) != b"false":
                ON_ID[request] = partial(self._remember, self._named[request])
                request.needs_response_body = True
                request.remove_header("accept-encoding")  # The id cannot be read in a compressed answer.
        elif not request.protocol and (by_id := _BY_ID.search(request.path.rstrip("/"))):
            self._named[request], request.does_inference = by_id[1], False

    def wants(self, request: epp.Request) -> bool:
        """A client's next call can reach this replica before word of where another one sent the first."""
        return self.sharing and bool(named := self._named.get(request)) and self._pins.get(named or "") is None

    async def prepare(self, request: epp.Request) -> None:
        await self._pins.wait_for(self._named[request], 0.75 * self.deadline)

    def screen(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> Sequence[epp.Endpoint]:
        named = self._named.get(request)
        return self._pins.narrow(named, endpoints) if named else endpoints

    def take_updates(self) -> list[Any]:
        return self._pins.take_updates()

    def apply_updates(self, updates: list[Any], endpoints: Mapping[str, epp.Endpoint]) -> None:
        self._pins.apply_updates(updates, endpoints)

    def _remember(self, named: str, response: epp.Response, new: str) -> None:
        if response.outcome is Outcome.SUCCEEDED:
            for each in filter(None, (named, new)):
                self._pins.set(each, response.endpoint, share=self.sharing)


def _id_in(request: epp.Request, name: str) -> str:
    """A conversation may be its id, or an object that has it."""
    value = request.field(name) if len(request.raw_fields.get(name, b"")) <= _MAX_ID_BYTES else None
    if isinstance(value, dict):
        value = value.get("id")
    return value if isinstance(value, str) else ""
