"""Hands a request's priority on to the engine's own scheduler."""

import epp
from epp.experimental import RequestHeaders
from epp.plugins.parsers.json_api import body_with_field


class PriorityPropagator(RequestHeaders, epp.PreRequest):
    """Writes the request's priority to the body's `priority`, in place of the client's own.

    `requestHandler.propagatePriority` adds it. The number is negated, as vLLM runs the lowest first, except for SGLang.
    """

    type_name = "priority-propagator"
    protocols = ("openai", "anthropic", "vllm", "sglang")

    _highest_first = False
    """Of the engine that was picked last."""

    def on_request(self, request: epp.Request) -> None:
        """A pick cannot pause for a slow body, so the number is written here, and only corrected afterwards."""
        if (number := self._number_to_write(request)) is not None:
            request.body = body_with_field(request, "priority", number, self.context.limits)

    def pre_request(self, request: epp.Request, result: epp.SchedulingResult) -> None:
        self._highest_first = result.endpoint.traits.highest_priority_first
        number = self._number_to_write(request)
        if number is not None and bytes(request.raw_fields.get("priority", b"")) != b"%d" % number:
            request.set_field("priority", number)

    def _number_to_write(self, request: epp.Request) -> int | None:
        if not (request.does_inference and request.raw_fields):
            return None
        return request.priority if self._highest_first else -request.priority
