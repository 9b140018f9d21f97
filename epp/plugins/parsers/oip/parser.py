"""The parser plugin for the Open Inference Protocol."""

import math
from typing import Any

import xxhash

import epp
from epp.experimental import BYTES_PER_TOKEN, Parser, ResponseFilter, SequenceStep
from epp.plugins.models.holders import Sieve
from epp.plugins.parsers.json_api import token_limit
from epp.plugins.parsers.oip import grpc, rest, routes
from epp.plugins.parsers.oip.names import GrpcNameRestorer, LeadingNameRestorer
from epp.plugins.parsers.oip.payload import MAX_NAME_LENGTH, PAYLOAD, WANTS_RAW_OUTPUTS, Reading, Tensor
from epp.plugins.parsers.oip.routes import Body, Route
from epp.plugins.parsers.oip.torchserve import is_torchserve
from epp.plugins.parsers.oip.typed_contents import RawOutputs
from epp.plugins.parsers.responses import NameRestorer

_MAX_PROMPT_BYTES = 4 << 20
"""For hashing. A queued request must not hold all that a small compressed body inflates to."""
_MAX_ROWS = 1 << 16
_INFERENCE = ("infer", "generate", "predict", "explain")


class OipParser(Parser):
    """Reads the Open Inference Protocol over REST and gRPC, Triton's generate routes, KServe v1 and TorchServe's."""

    type_name = "oip-parser"
    implicit = True

    class Params(epp.Params):
        prompt_tensors: tuple[str, ...] = ("PROMPT", "text_input")
        """Inputs that hold a text model's prompt."""
        max_tokens_tensors: tuple[str, ...] = ("RESPONSE_LIMIT", "max_tokens")
        """Inputs that hold its limit on output tokens."""
        token_id_tensors: tuple[str, ...] = ("input_ids",)
        """Inputs that hold a prompt as token ids. Their last dimension is its exact length."""

    params: Params

    def setup(self) -> None:
        self._wanted = frozenset(self.params.prompt_tensors + self.params.max_tokens_tensors)
        self._sieve = Sieve(self.context)

    def claim(self, request: epp.Request) -> int:
        route = routes.find(_target(request))
        if route is None or (route.torchserve_only and not self._may_be_for_torchserve(route)):
            return 0
        return len(request.path) + 1  # The whole path matched, which beats any suffix of it.

    def parse(self, request: epp.Request) -> None:
        route = _route(request)
        if route is routes.OVERLONG:
            raise epp.Reject(f"the path is longer than {routes.MAX_PATH_LENGTH} characters", 414)
        request.protocol, request.operation, request.stream = "oip", route.operation, route.stream
        request.model, request.model_version = route.model, route.version
        if request.method == "OPTIONS":  # A browser's preflight, or TorchServe's description of a model.
            request.operation = "options"
        elif route.body is not Body.UNREAD and (request.body or not route.grpc):
            self._read_body(request, route)
        request.does_inference = request.operation in _INFERENCE

    def rewrite_model(self, request: epp.Request, name: str) -> None:
        """`name` may end in `/versions/V`. A client that named a version of that same model keeps it."""
        if not request.model:
            return
        route, asked = _route(request), "" if request.target_version else request.model_version
        name, _, chosen = name.partition(routes.VERSIONS)
        if asked and name == request.model:
            chosen = ""
        version = chosen or asked
        if route.grpc:
            grpc.rename(request, name, version, self.context.limits)
            request.remove_header("grpc-accept-encoding")  # The name cannot be put back in a compressed answer.
            model = request.model
            self._read_body(request, route)  # The tensors have moved.
            request.model = model
        elif path := routes.renamed(_target(request), route, name, version):
            request.set_header(":path", path)
            request.path = path.partition("?")[0]
        else:
            raise epp.Reject(f"the model name {request.target_model!r} cannot be written in this route's path")
        request.target_model, request.target_version, request.model_version = name, chosen, version

    def error_body(self, refusal: epp.Reject) -> Any:
        return {"error": refusal.message}

    def response_filter(self, request: epp.Request, response: epp.Response) -> ResponseFilter | None:
        restorer = _name_restorer(request, response)
        return RawOutputs(self.context.limits, restorer) if WANTS_RAW_OUTPUTS.get(request) else restorer

    def _may_be_for_torchserve(self, route: Route) -> bool:
        """On any other server, a path such as `/api/predict` names no model, and `/invocations` is not tensors."""
        endpoints = self.context.endpoints
        if not endpoints or self._sieve.keep(endpoints, is_torchserve):
            return True
        unknown = self._sieve.keep(endpoints, _has_unknown_engine)
        return bool(unknown) if route.model else unknown is endpoints

    def _read_body(self, request: epp.Request, route: Route) -> None:
        reading = Reading(self._wanted)
        (grpc.read if route.grpc else rest.read)(request, route.body, self.context.limits, reading)
        if route.operation not in _INFERENCE:
            return
        PAYLOAD[request] = reading.payload
        request.generates_text = route.operation == "generate"
        tensors = reading.payload.tensors or []
        if tensors and tensors[0].shape and not tensors[0].length_as_shape:
            request.batch_rows = min(max(1, tensors[0].shape[0]), _MAX_ROWS)
        if reading.parameters:
            request.sequence = _sequence(reading.parameters)
        if reading.first_elements:
            self._read_text(request, reading.first_elements)
        for tensor in tensors:
            if tensor.name in self.params.token_id_tensors:
                _read_token_ids(request, tensor)
                request.generates_text |= request.max_tokens is not None  # An encoder, such as BERT, takes ids too.

    def _read_text(self, request: epp.Request, values: dict[str, Any]) -> None:
        for name in self.params.prompt_tensors:
            if isinstance(prompt := values.get(name), bytes):
                request.prompt, request.generates_text = prompt[:_MAX_PROMPT_BYTES], True
                request.prompt_tokens = -(-len(prompt) // BYTES_PER_TOKEN)
                break
        for name in self.params.max_tokens_tensors:
            value = values.get(name)
            limit = token_limit(value.decode(errors="replace") if isinstance(value, bytes) else value)
            if limit is not None:
                request.max_tokens = limit
                break


def _name_restorer(request: epp.Request, response: epp.Response) -> ResponseFilter | None:
    if request.model in ("", request.target_model):
        return None
    if request.is_grpc:
        return GrpcNameRestorer(request)
    if request.operation not in _INFERENCE:
        return LeadingNameRestorer(request, response, "name")
    if rest.HEAD_LENGTH in response.headers:
        return LeadingNameRestorer(request, response, "model_name")
    return NameRestorer(request, "model_name")


def _has_unknown_engine(endpoint: epp.Endpoint) -> bool:
    return not endpoint.engine


def _target(request: epp.Request) -> str:
    return request.headers.get(":path", request.path)


def _route(request: epp.Request) -> Route:
    route = routes.find(_target(request))
    assert route is not None
    return route


def _read_token_ids(request: epp.Request, tensor: Tensor) -> None:
    if tensor.shape and tensor.elements and tensor.elements == math.prod(tensor.shape):
        request.prompt_tokens = tensor.elements
        request.token_counts = (tensor.shape[-1],) * min(tensor.elements // tensor.shape[-1], _MAX_ROWS)


def _sequence(parameters: dict[str, Any]) -> SequenceStep | None:
    """An id of 0 or an empty one means that the request is in no sequence."""
    value = parameters.get("sequence_id")
    if not value or type(value) not in (int, str):
        return None
    key = str(value)
    if len(key) > MAX_NAME_LENGTH:
        key = xxhash.xxh3_128_hexdigest(key.encode())
    return SequenceStep(key, bool(parameters.get("sequence_start")), bool(parameters.get("sequence_end")))
