"""Hands a request's priority on to the engine's own scheduler."""

import epp


class PriorityPropagator(epp.PreRequest):
    """Writes the request's priority to the body's `priority`, in place of the client's own.

    `requestHandler.propagatePriority` adds it. The number is negated, as vLLM runs the lowest first, except for SGLang.
    """

    type_name = "priority-propagator"
    protocols = ("openai", "anthropic", "vllm", "sglang")

    def pre_request(self, request: epp.Request, result: epp.SchedulingResult) -> None:
        if request.does_inference and request.raw_fields:
            sign = 1 if result.endpoint.traits.highest_priority_first else -1
            request.set_field("priority", sign * request.priority)
