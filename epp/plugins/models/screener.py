"""Sends a request only where its model is."""

from collections.abc import Sequence

import epp
from epp.experimental import Screener
from epp.plugins.models.holders import Sieve, holds

_MAX_QUOTED_LENGTH = 200
_TEXT_PROTOCOLS = ("openai", "anthropic", "vllm")


class ModelScreener(Screener):
    """Keeps the endpoints where the request's model and version are ready, and those whose model list is unknown.

    With none left, an Open Inference Protocol call gets 404, or 503 while the model is loading. Other protocols'
    requests go to any language-model server, since that may ignore the name, alias it or load it on demand.
    """

    type_name = "model-screener"
    implicit = True

    def setup(self) -> None:
        self._sieve = Sieve(self.context)

    def screen(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> Sequence[epp.Endpoint]:
        model, version = request.target_model, request.model_version
        kept = self._sieve.holders(request, endpoints)
        if request.protocol in _TEXT_PROTOCOLS and not (model and kept):
            return self._sieve.keep(endpoints, _serves_text) or endpoints
        if kept:
            return kept
        # Asking whether a model is ready is no mistake, and each server has its own way to say no.
        if request.protocol != "oip" or request.operation in ("model-ready", "options"):
            return endpoints

        asked = f"model {request.model[:_MAX_QUOTED_LENGTH]!r}"
        if version:
            asked = f"version {version[:_MAX_QUOTED_LENGTH]!r} of {asked}"
        for endpoint in self.context.endpoints:  # A holder may be outside the gateway's subset hint.
            if model in endpoint.loading_models or holds(endpoint, model, version):
                state = "is still loading" if model in endpoint.loading_models else "is on no allowed endpoint"
                raise epp.Reject(f"{asked} {state}", 503, reason="rejected-no-endpoints", retry_after=1)
        raise epp.Reject(f"{asked} is not loaded on any endpoint", 404)


def _serves_text(endpoint: epp.Endpoint) -> bool:
    return not endpoint.traits.serves_tensors
