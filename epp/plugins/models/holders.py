"""Which endpoints a request could go to, as far as its model decides."""

from collections.abc import Callable, Hashable, Sequence

import epp

_MAX_REMEMBERED = 1024
_MAX_REMEMBERED_NAME_LENGTH = 256


def allowed_for(request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> Sequence[epp.Endpoint]:
    """Those within the gateway's subset hint, for a hook that is not handed the candidates."""
    subset = request.subset
    return endpoints if subset is None else [e for e in endpoints if e.address in subset or e.host in subset]


def possible_holders(request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> Sequence[epp.Endpoint]:
    """Those that have it ready, or whose list is unknown."""
    if not request.model:
        return endpoints
    return _kept(endpoints, _may_hold, request.target_model, request.model_version)


def holds(endpoint: epp.Endpoint, model: str, version: str) -> bool:
    info = endpoint.models.get(model) if endpoint.models else None
    return info is not None and (not version or not info.versions or version in info.versions)


class Sieve:
    """Narrows the pool by what endpoints hold or what they run, without a pass over it for each request.

    Results for the whole pool are remembered until a member, an engine or a model list changes. If every endpoint
    passes, the very same sequence is returned, so that the next step can remember its result too.
    """

    def __init__(self, context: epp.Context) -> None:
        self._context = context
        self._revision = -1
        self._known: dict[Hashable, Sequence[epp.Endpoint]] = {}

    def holders(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> Sequence[epp.Endpoint]:
        """As `possible_holders`."""
        model, version = request.target_model, request.model_version
        if not request.model or len(model) + len(version) > _MAX_REMEMBERED_NAME_LENGTH:
            return possible_holders(request, endpoints)
        return self.keep(endpoints, _may_hold, model, version)

    def keep(self, endpoints: Sequence[epp.Endpoint], test: Callable[..., bool], *args: str) -> Sequence[epp.Endpoint]:
        """Those for which `test(endpoint, *args)` holds. It may look only at their engines and models."""
        context = self._context
        if endpoints is not context.endpoints:
            return _kept(endpoints, test, *args)
        if self._revision != context.pool_revision or len(self._known) > _MAX_REMEMBERED:
            self._revision, self._known = context.pool_revision, {}
        if (kept := self._known.get((test, args))) is None:
            kept = self._known[test, args] = _kept(endpoints, test, *args)
        return kept


def _may_hold(endpoint: epp.Endpoint, model: str, version: str) -> bool:
    return endpoint.models is None or holds(endpoint, model, version)


def _kept(endpoints: Sequence[epp.Endpoint], test: Callable[..., bool], *args: str) -> Sequence[epp.Endpoint]:
    kept = [endpoint for endpoint in endpoints if test(endpoint, *args)]
    return endpoints if len(kept) == len(endpoints) else kept
