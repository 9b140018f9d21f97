"""Which endpoints a request could go to, as far as its model decides."""

from collections.abc import Sequence

import epp


def possible_holders(request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> Sequence[epp.Endpoint]:
    """Those that have it ready, or whose list is unknown."""
    if not request.model:
        return endpoints
    model, version = request.target_model, request.model_version
    return [endpoint for endpoint in endpoints if endpoint.models is None or holds(endpoint, model, version)]


def holds(endpoint: epp.Endpoint, model: str, version: str) -> bool:
    info = endpoint.models.get(model) if endpoint.models else None
    return info is not None and (not version or not info.versions or version in info.versions)
