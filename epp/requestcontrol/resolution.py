"""Works out a request's target model, priority and tenant."""

from collections.abc import Mapping
from random import Random

from epp.api.context import Context
from epp.api.metrics import Legacy
from epp.api.request import Request
from epp.requestcontrol import headers
from epp.state.objectives import Objectives

_LABELS = ("model_rewrite_name", "model_name", "target_model")


def may_do_inference(method: str, request_headers: Mapping[str, str]) -> bool:
    """As far as the headers tell. A parser that knows the route has the last word."""
    return method not in ("GET", "HEAD", "OPTIONS", "DELETE") or "upgrade" in request_headers


class Resolver:
    def __init__(self, objectives: Objectives, context: Context) -> None:
        self._objectives = objectives
        self._context = context
        self._decisions = context.metrics.counter(
            "llm_d_epp_model_rewrite_decisions_total",
            "Requests that an InferenceModelRewrite rule matched.",
            _LABELS,
            Legacy("inference_extension_model_rewrite_decisions_total", {label: label for label in _LABELS}),
        )

    def priority(self, request: Request) -> int:
        """From the headers alone, so that it is known before the body is parsed."""
        priorities = self._objectives.priorities
        return priorities.get(headers.either(request.headers, headers.OBJECTIVE), 0) if priorities else 0

    def resolve(self, request: Request) -> None:
        request.priority = self.priority(request)
        request.fairness_id = headers.either(request.headers, headers.FAIRNESS_ID) or request.fairness_id
        request.target_model = self._target_model(request)

    def _target_model(self, request: Request) -> str:
        rule = self._objectives.rule_for(request.model) if request.protocol else None
        if rule is None:
            return headers.either(request.headers, headers.MODEL_REWRITE) or request.model
        # Every call of a sequence draws alike, on any replica.
        step = request.sequence
        target = rule.draw(Random(f"{request.model}/{step.id}") if step else self._context.random)
        if not request.dry_run:
            self._decisions[rule.source, self._context.metrics.capped("model", request.model), target].add()
        return target
