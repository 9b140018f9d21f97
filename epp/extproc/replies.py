"""Builds what the picker sends to Envoy. `kind` is the field being answered, such as `request_body`."""

from collections.abc import Callable, Mapping
from functools import lru_cache

from google.protobuf.struct_pb2 import Struct

from epp.api.headers import HeaderEditing
from epp.extproc.messages import DUPLEX, LB_NAMESPACE, Message, ProcessingResponse
from epp.requestcontrol.headers import DESTINATION

Send = Callable[[bytes], None]

CHUNK_BYTES = 62_000
"""Some gateways refuse a message above 64 KiB."""

_OVERWRITE = 2
_SEND, SKIP = 1, 2
_END_OF_STREAM, _OVERWRITING = b"\x10\x01", b"\x18\x02"


def _unchanged(kind: str) -> bytes:
    reply = ProcessingResponse()
    getattr(reply, kind).SetInParent()
    return encode(reply)


def encode(reply: Message) -> bytes:
    data: bytes = reply.SerializeToString()
    return data


UNCHANGED = {
    kind: _unchanged(kind)
    for side in ("request", "response")
    for kind in (f"{side}_headers", f"{side}_body", f"{side}_trailers")
}


def _header_changes(kind: str, edited: HeaderEditing) -> Message:
    """A reply with the changes made since the last one."""
    reply = ProcessingResponse()
    common = getattr(reply, kind).response
    common.SetInParent()
    change_headers(common.header_mutation, edited._header_changes)
    edited._header_changes.clear()
    return reply


def change_headers(mutation: Message, changes: Mapping[str, str | None]) -> None:
    for name, value in changes.items():
        if value is None:
            mutation.remove_headers.append(name)
        else:
            raw = value.encode(errors="replace")
            mutation.MergeFromString(raw.join(_around_header(name, len(raw))))


@lru_cache(maxsize=1024)
def _around_header(name: str, size: int) -> tuple[bytes, bytes]:
    """What comes before and after a value in the change that sets a header to it."""
    mutation = ProcessingResponse().request_headers.response.header_mutation
    mutation.set_headers.add(append_action=_OVERWRITE, header={"key": name, "raw_value": bytes(size)})
    encoded = encode(mutation)
    return encoded[: len(encoded) - size - len(_OVERWRITING)], _OVERWRITING


def headers_reply(kind: str, edited: HeaderEditing, modes: tuple[int, int] | None = None) -> bytes:
    """`modes` are the request and response body modes to ask for."""
    if modes is None and not edited._header_changes:
        return UNCHANGED[kind]
    reply = _header_changes(kind, edited)
    if modes is not None:
        override_modes(reply, *modes)
    return encode(reply)


def routing(
    kind: str,
    request: HeaderEditing,
    scores: Mapping[str, float] | None,
    *,
    body: bytes | None = None,
    modes: tuple[int, int] | None = None,
) -> bytes:
    """The destination goes out twice: some gateways read the header, and others the metadata."""
    changes, addresses = request._header_changes, request.headers[DESTINATION]
    # A route may match on the destination. But a rewritten path could match another pool's route, or none.
    with_header, metadata = _destination(kind, addresses, ":path" not in changes)
    reply = ProcessingResponse.FromString(with_header)
    common = getattr(reply, kind).response
    changes.pop(DESTINATION, None)  # The removal of a client's copy, which ours overwrites.
    change_headers(common.header_mutation, changes)
    changes.clear()
    if body is not None:
        common.body_mutation.body = body
    if modes is not None:
        override_modes(reply, *modes)
    return encode(reply) + (_routing_metadata(addresses, scores) if scores else metadata)


@lru_cache(maxsize=4096)
def _destination(kind: str, addresses: str, match_routes_again: bool) -> tuple[bytes, bytes]:
    """Two replies that are read as one when joined: the header, to which others are added, and the metadata."""
    reply = ProcessingResponse()
    common = getattr(reply, kind).response
    common.clear_route_cache = match_routes_again
    change_headers(common.header_mutation, {DESTINATION: addresses})
    return encode(reply), _routing_metadata(addresses, {})


def _routing_metadata(addresses: str, scores: Mapping[str, float]) -> bytes:
    reply = ProcessingResponse()
    metadata = reply.dynamic_metadata.fields[LB_NAMESPACE].struct_value.fields
    metadata[DESTINATION].string_value = addresses
    for address, score in scores.items():
        metadata[f"{DESTINATION}-scores"].struct_value.fields[address].number_value = score
    return encode(reply)


def override_modes(reply: Message, request_mode: int, response_mode: int) -> None:
    """Asking for trailers keeps the stream open until the response ends, even with bodies off."""
    reply.mode_override.request_body_mode = request_mode
    reply.mode_override.response_body_mode = response_mode
    reply.mode_override.response_trailer_mode = _SEND


def pass_on(kind: str, mode: int, chunk: bytes, end: bool, send: Send) -> None:
    """Answers a chunk with itself. An empty one is answered too: Envoy 1.39 holds a WebSocket until it is."""
    if mode != DUPLEX:
        send(UNCHANGED[kind])
    elif len(chunk) <= CHUNK_BYTES:
        send(duplex_chunk(kind, chunk, end))
    else:
        for start in range(0, len(chunk), CHUNK_BYTES):
            stop = start + CHUNK_BYTES
            send(duplex_chunk(kind, chunk[start:stop], end and stop >= len(chunk)))


def with_metadata(send: Send, metadata: Struct) -> Send:
    """Adds dynamic metadata to each reply. Protobuf reads two messages that are joined as one."""
    reply = ProcessingResponse()
    reply.dynamic_metadata.MergeFromString(metadata.SerializeToString())
    ending = encode(reply)
    return lambda data: send(data + ending)


def replaced_body(kind: str, body: bytes) -> bytes:
    reply = ProcessingResponse()
    getattr(reply, kind).response.body_mutation.body = body
    return encode(reply)


def duplex_chunk(kind: str, body: bytes, end: bool) -> bytes:
    return body.join(_around_chunk(kind, len(body), end))


@lru_cache(maxsize=4096)
def _around_chunk(kind: str, size: int, end: bool) -> tuple[bytes, bytes]:
    """What comes before and after a body in its reply. One goes out for each token, and only its size shapes these."""
    reply = ProcessingResponse()
    chunk = getattr(reply, kind).response.body_mutation.streamed_response
    chunk.body = bytes(size)
    chunk.end_of_stream = end
    encoded, after = encode(reply), _END_OF_STREAM if end else b""
    return encoded[: len(encoded) - size - len(after)], after
