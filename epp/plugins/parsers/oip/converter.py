"""Lets a client send binary tensors or raw contents to a server that takes neither."""

from collections.abc import Sequence

import epp
from epp.experimental import Health, Screener
from epp.plugins.models.holders import Sieve, allowed_for
from epp.plugins.parsers.oip import json_tensors, typed_contents
from epp.plugins.parsers.oip.payload import DATATYPES, PAYLOAD, WANTS_RAW_OUTPUTS, Payload


class TensorConverter(epp.Validator, Screener):
    """Sends binary tensors and raw contents to a holder that takes them, and converts them if there is none."""

    type_name = "tensor-converter"
    implicit = True
    protocols = ("oip",)

    def setup(self) -> None:
        self._sieve = Sieve(self.context)
        self._conversions = self.context.metrics.counter(
            "epp_tensor_conversions_total",
            "Requests whose tensors were converted for their server, to json or to typed contents.",
            ("model_name", "to"),
        )

    def validate(self, request: epp.Request) -> None:
        payload = _raw_payload(request)
        if payload is None or not payload.tensors or not _is_sound(payload) or not self._must_convert(request):
            return
        if request.is_grpc:
            typed_contents.convert(request, payload.tensors, self.context.limits)
            WANTS_RAW_OUTPUTS[request] = request.needs_response_body = True
            request.remove_header("grpc-accept-encoding")  # A compressed answer could not be converted.
        else:
            json_tensors.convert(request, payload.tensors, self.context.limits)
        if not request.dry_run:
            model = self.context.metrics.capped("model", request.model)
            self._conversions[model, "typed" if request.is_grpc else "json"].add()

    def screen(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> Sequence[epp.Endpoint]:
        if _raw_payload(request) is None:
            return endpoints
        return self._takers(request, self._sieve.holders(request, endpoints)) or endpoints

    def _must_convert(self, request: epp.Request) -> bool:
        if request.is_grpc and request.stream:  # A server without raw contents has no streams either.
            return False
        holders = self._sieve.holders(request, allowed_for(request, self.context.endpoints))
        takers = self._takers(request, holders)
        return takers is not holders and all(each.health is Health.EJECTED for each in takers)

    def _takers(self, request: epp.Request, holders: Sequence[epp.Endpoint]) -> Sequence[epp.Endpoint]:
        return self._sieve.keep(holders, _takes_raw_contents if request.is_grpc else _takes_binary_tensors)


def _takes_raw_contents(endpoint: epp.Endpoint) -> bool:
    return endpoint.traits.raw_contents


def _takes_binary_tensors(endpoint: epp.Endpoint) -> bool:
    return endpoint.traits.binary_tensors


def _raw_payload(request: epp.Request) -> Payload | None:
    """On other routes the model's own handler reads the body, and may know the binary form."""
    payload = PAYLOAD.get(request)
    return payload if payload and payload.has_raw_contents and request.operation == "infer" else None


def _is_sound(payload: Payload) -> bool:
    """Faults are for the validator to name, which may run before this or after it."""
    return not payload.fault and all(not each.fault and each.datatype in DATATYPES for each in payload.tensors or ())
