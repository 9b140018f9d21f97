"""Opens and replaces the gRPC message that is a request's body."""

from collections.abc import Iterable

import epp
from epp.experimental import GRPC_PREFIX, Limits
from epp.plugins.parsers import compression
from epp.plugins.parsers.splicing import splice

PREFIX_BYTES = GRPC_PREFIX.size


def framed(message: bytes, compressed: bool = False) -> bytes:
    return GRPC_PREFIX.pack(compressed, len(message)) + message


def open_message(request: epp.Request, limits: Limits) -> tuple[bytes, int]:
    """Bytes that end with the message, and where in them it starts."""
    body = request.body
    if len(body) < PREFIX_BYTES or body[0] > 1 or GRPC_PREFIX.unpack_from(body)[1] != len(body) - PREFIX_BYTES:
        raise epp.Reject("the request is not one whole gRPC message")
    if not body[0]:
        return body, PREFIX_BYTES
    if request.headers.get("grpc-encoding") not in compression.CODINGS:
        raise epp.Reject("a compressed gRPC message needs a grpc-encoding of gzip or deflate", 501)
    return compression.inflate(body[PREFIX_BYTES:], limits.inflated_bytes), 0


def splice_message(request: epp.Request, data: bytes, start: int, edits: Iterable[tuple[slice, bytes]]) -> None:
    """`data` and `start` come from `open_message`. A compressed message is compressed again."""
    body, message = request.body, splice(data, [(slice(0, start), b""), *edits])
    if body[0]:
        message = compression.compress_like(body[PREFIX_BYTES:], message)
    request.body = framed(message, bool(body[0]))
