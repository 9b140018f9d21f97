"""Narrows the candidates, or refuses a request, by whether its latency targets can be met."""

from collections.abc import Sequence

from pydantic import Field

import epp
from epp.experimental import Admitter
from epp.plugins.latency.producer import ReadsPredictions
from epp.plugins.scorers.load import running_requests

_COLD_CACHE_USAGE = 0.02


class SloHeadroomTierFilter(ReadsPredictions, epp.Filter):
    """Keeps the endpoints that are predicted to meet the request's targets, or all if none is."""

    type_name = "slo-headroom-tier-filter"

    class Params(ReadsPredictions.Params):
        epsilon_explore_neg: float = Field(0.01, ge=0, le=1)
        """The chance of keeping the others instead."""

    params: Params

    def filter(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> Sequence[epp.Endpoint]:
        meets = [bool(each and each.has_headroom) for each in self.latencies.predict(request, endpoints)]
        if all(meets) or not any(meets):
            return endpoints
        wanted = self.context.random.random() >= self.params.epsilon_explore_neg
        return [endpoint for endpoint, met in zip(endpoints, meets, strict=True) if met == wanted]


class LatencySloAdmitter(ReadsPredictions, Admitter):
    """Refuses a request with a priority below 0 if no endpoint is predicted to meet its targets.

    It admits the request all the same if an endpoint is idle, or uses less than 2% of its KV cache.
    """

    type_name = "latency-slo-admitter"

    def admit(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> bool:
        if request.priority >= 0 or not any(self.latencies.targets(request)) or any(map(_is_unused, endpoints)):
            return True
        predictions = [each for each in self.latencies.predict(request, endpoints) if each]
        return not predictions or any(prediction.meets_targets for prediction in predictions)


def _is_unused(endpoint: epp.Endpoint) -> bool:
    usage = endpoint.metrics.kv_cache_usage if endpoint.metrics else None
    return not running_requests(endpoint) or (usage is not None and usage < _COLD_CACHE_USAGE)
