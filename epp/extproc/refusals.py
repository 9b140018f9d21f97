"""Turns a refusal, a failure or a plugin's own answer into a response in the caller's protocol."""

import contextlib
import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from http import HTTPStatus

from google.protobuf.message import DecodeError

from epp.api.diagnostics import describe_error
from epp.api.errors import Answer, Reject
from epp.extproc import replies
from epp.extproc.messages import ProcessingResponse
from epp.requestcontrol.exchange import Exchange
from epp.requestcontrol.headers import DROPPED_REASON

log = logging.getLogger(__name__)

MAX_MESSAGE_LENGTH = 1000

_GRPC_CODES = {400: 3, 401: 16, 403: 7, 404: 5, 408: 4, 412: 9, 413: 8, 429: 8, 501: 12, 503: 14, 504: 4}
_INVALID_ARGUMENT, _INTERNAL = 3, 13
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
_ENVOY_STATUSES = {status.value for status in HTTPStatus} - {418, 425, 451}


def as_refusal(error: BaseException) -> Reject:
    if isinstance(error, Reject):
        error.__traceback__ = error.__context__ = error.__cause__ = None  # Their frames hold the body, in a cycle.
        return error
    if isinstance(error, DecodeError):
        return Reject("the gateway sent a message that is not ext-proc", 500)
    log.error("a request failed inside the picker", extra=describe_error(error))
    return Reject("internal error in the endpoint picker", 500)


def local_response(refusal: Reject, exchange: Exchange | None) -> Iterable[bytes]:
    """The replies that make Envoy answer the client itself."""
    if not (isinstance(refusal, Answer) and exchange is not None and exchange.request.is_grpc):
        return [_immediate_response(refusal, exchange)]
    if refusal.status >= 400:
        return [_immediate_response(Reject(refusal.body.decode(errors="replace"), refusal.status), exchange)]
    if not exchange.request.can_be_answered:
        return [_immediate_response(Reject("the picker cannot answer this gRPC call at this point", 501), exchange)]
    return _grpc_answer(refusal)


def _grpc_answer(answer: Answer) -> Iterator[bytes]:
    """An immediate response to a gRPC call can carry only a status. A streamed one can carry a message too."""

    def reply(**part: object) -> bytes:
        return replies.encode(ProcessingResponse(streamed_immediate_response=part))

    def header_map(headers: Mapping[str, str]) -> dict[str, object]:
        return {"headers": [{"key": name, "raw_value": value.encode()} for name, value in headers.items()]}

    headers = {":status": "200", **answer.headers, "content-type": "application/grpc"}
    yield reply(headers_response={"headers": header_map(headers)})
    for start in range(0, len(answer.body), replies.CHUNK_BYTES):
        yield reply(body_response={"body": answer.body[start : start + replies.CHUNK_BYTES]})
    yield reply(trailers_response=header_map({"grpc-status": "0"}))


def _immediate_response(refusal: Reject, exchange: Exchange | None) -> bytes:
    status = refusal.status if refusal.status in _ENVOY_STATUSES else refusal.status // 100 * 100
    if len(refusal.message) > MAX_MESSAGE_LENGTH:  # It may quote the client.
        refusal.message = refusal.message[:MAX_MESSAGE_LENGTH] + "..."
    reply = ProcessingResponse()
    answer = reply.immediate_response
    answer.status.code = status
    headers = {DROPPED_REASON: refusal.reason, "retry-after": str(refusal.retry_after or "")}
    if isinstance(refusal, Answer):
        headers, answer.body = refusal.headers, refusal.body
    elif exchange is not None and exchange.request.is_grpc:
        answer.grpc_status.status = _GRPC_CODES.get(status, _INVALID_ARGUMENT if status < 500 else _INTERNAL)
        answer.body = refusal.message.encode(errors="replace")
    else:
        headers["content-type"] = "application/json"
        answer.body = _json_body(refusal, exchange).encode()
    replies.change_headers(answer.headers, {name: value for name, value in headers.items() if value})
    return replies.encode(reply)


def _json_body(refusal: Reject, exchange: Exchange | None) -> str:
    if exchange is not None and exchange.parser is not None:
        with contextlib.suppress(Exception):  # A parser's fault must not cost the client its answer.
            if (body := exchange.parser.error_body(refusal)) is not None:
                return json.dumps(body)
    kind = _OPENAI_TYPES.get(refusal.status, "invalid_request_error" if refusal.status < 500 else "server_error")
    code = refusal.reason or None
    return json.dumps({"error": {"message": refusal.message, "type": kind, "param": None, "code": code}})
