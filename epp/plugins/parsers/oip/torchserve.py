"""Lets standard gRPC clients reach TorchServe."""

from collections.abc import Sequence

import epp
from epp.experimental import Screener
from epp.plugins.models.holders import possible_holders
from epp.plugins.parsers.oip.payload import PAYLOAD
from epp.plugins.parsers.oip.routes import STANDARD_SERVICE, TORCHSERVE_SERVICE

_SERVICES = (STANDARD_SERVICE, TORCHSERVE_SERVICE)
_METHODS = ("ServerLive", "ServerReady", "ModelReady", "ModelMetadata", "ModelInfer")


class TorchServeGrpc(Screener, epp.PreRequest):
    """Rewrites the standard gRPC path to TorchServe's own for its pods, and keeps from them what they cannot take."""

    type_name = "torchserve-grpc"
    implicit = True
    protocols = ("oip", "")  # A call is unparsed where the gateway wants its destination before its body.

    def screen(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> Sequence[epp.Endpoint]:
        if not request.path.startswith(_SERVICES) or (refusal := _refusal(request)) is None:
            return endpoints
        holders = possible_holders(request, endpoints)  # This may run before model routing, or after it.
        if not holders:
            return endpoints  # Model routing has the better answer.
        if all(map(_is_torchserve, holders)):
            raise refusal
        return [endpoint for endpoint in endpoints if not _is_torchserve(endpoint)]

    def pre_request(self, request: epp.Request, result: epp.SchedulingResult) -> None:
        if not request.path.startswith(_SERVICES):
            return
        service, _, method = request.path.rpartition("/")

        def service_of(endpoint: epp.Endpoint) -> str:
            if not endpoint.engine:
                return f"{service}/"
            return TORCHSERVE_SERVICE if _is_torchserve(endpoint) else STANDARD_SERVICE

        chosen = service_of(result.endpoint)
        if chosen != f"{service}/":
            request.set_header(":path", chosen + method)
        # The gateway sends a fallback the same path.
        unfit = {e.address for e in result.picks[result.primary] if service_of(e) != chosen}
        result.addresses = [address for address in result.addresses if address not in unfit]


def _is_torchserve(endpoint: epp.Endpoint) -> bool:
    return endpoint.traits.torchserve_api


def _refusal(request: epp.Request) -> epp.Reject | None:
    method = request.path.rpartition("/")[2]
    if method not in _METHODS:
        return epp.Reject(f"only TorchServe could serve this call, and it does not implement {method}", 501)
    if (payload := PAYLOAD.get(request)) and payload.has_raw_contents:
        return epp.Reject(
            f"model {request.model!r} is served by TorchServe, which cannot take raw_input_contents: "
            "put the data in each input's typed contents, or use REST"
        )
    return None
