"""Lets standard clients reach TorchServe, which has paths of its own for some calls."""

from collections.abc import Sequence
from urllib.parse import quote

import epp
from epp.experimental import Screener
from epp.plugins.models.holders import Sieve
from epp.plugins.parsers.oip import routes
from epp.plugins.parsers.oip.payload import PAYLOAD
from epp.plugins.parsers.oip.routes import STANDARD_SERVICE, TORCHSERVE_SERVICE

_SERVICES = (STANDARD_SERVICE, TORCHSERVE_SERVICE)
_METHODS = ("ServerLive", "ServerReady", "ModelReady", "ModelMetadata", "ModelInfer")


class TorchServeGrpc(Screener, epp.PreRequest):
    """Gives TorchServe its own paths for gRPC calls and versioned REST inference, and nothing that it cannot take."""

    type_name = "torchserve-grpc"
    implicit = True
    protocols = ("oip", "")  # A call is unparsed where the gateway wants its destination before its body.

    def setup(self) -> None:
        self._sieve = Sieve(self.context)

    def screen(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> Sequence[epp.Endpoint]:
        if request.operation == "predict" and not request.model:
            # vLLM serves `/invocations` too, but the body was not read or validated as one of its requests.
            return self._sieve.keep(endpoints, is_torchserve) or endpoints
        if not request.path.startswith(_SERVICES) or (refusal := _refusal(request)) is None:
            return endpoints
        holders = self._sieve.holders(request, endpoints)  # This may run before model routing, or after it.
        if not holders:
            return endpoints  # Model routing has the better answer.
        if all(map(is_torchserve, holders)):
            raise refusal
        return self._sieve.keep(endpoints, is_another_server)

    def pre_request(self, request: epp.Request, result: epp.SchedulingResult) -> None:
        if not request.model_version and not request.path.startswith(_SERVICES):
            return
        chosen = path_for(request, result.endpoint)
        # The gateway sends a fallback the same path.
        unfit = {e.address for e in result.picks[result.primary] if path_for(request, e) != chosen}
        result.addresses = [address for address in result.addresses if address not in unfit]
        if chosen != request.headers.get(":path", request.path):
            request.set_header(":path", chosen)


def is_torchserve(endpoint: epp.Endpoint) -> bool:
    return endpoint.traits.torchserve_api


def is_another_server(endpoint: epp.Endpoint) -> bool:
    return not endpoint.traits.torchserve_api


def service_of(endpoint: epp.Endpoint) -> str:
    return TORCHSERVE_SERVICE if is_torchserve(endpoint) else STANDARD_SERVICE


def path_for(request: epp.Request, endpoint: epp.Endpoint) -> str:
    """The request's path and query, as this endpoint's server knows them."""
    target = request.headers.get(":path", request.path)
    if target.startswith(_SERVICES):
        return service_of(endpoint) + target.rpartition("/")[2] if endpoint.engine else target
    route = routes.find(target) if is_torchserve(endpoint) and request.operation == "infer" else None
    if route is None or route.stream or not route.version:
        return target
    # Its standard route answers 501 when it is given a version.
    prefix = target[: route.model_span[0]].rpartition("/v2/")[0]
    return f"{prefix}/predictions/{quote(route.model, safe='')}/{quote(route.version, safe='')}"


def _refusal(request: epp.Request) -> epp.Reject | None:
    method = request.path.rpartition("/")[2]
    if method not in _METHODS:
        return epp.Reject(f"only TorchServe could serve this call, and it does not implement {method}", 501)
    if (payload := PAYLOAD.get(request)) and payload.has_raw_contents:
        return epp.Reject(
            f"model {request.model!r} is served by TorchServe, which cannot take these raw_input_contents: "
            "put the data in each input's typed contents, or use REST"
        )
    return None
