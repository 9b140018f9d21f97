"""The wire messages, and how to read what Envoy sends."""

from enum import IntEnum
from functools import lru_cache
from importlib.resources import files
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from epp.requestcontrol.headers import DESTINATION

SERVICE = "envoy.service.ext_proc.v3.ExternalProcessor"
LB_NAMESPACE = "envoy.lb"
_RESPONSE_BODY_TAG, _CHUNK_TAG = 5 << 3 | 2, 1 << 3 | 2
_FILTER = "envoy.filters.http.ext_proc"
_SERVED, _SUBSET = f"{DESTINATION}-served", f"{DESTINATION}-subset"

Message = Any
"""The classes are made at run time, so the type checker cannot see their fields."""


class BodyMode(IntEnum):
    NONE = 0
    STREAMED = 1
    BUFFERED = 2
    BUFFERED_PARTIAL = 3
    FULL_DUPLEX_STREAMED = 4


# Plain integers, since these are compared for every chunk.
NONE, STREAMED, BUFFERED, BUFFERED_PARTIAL, DUPLEX = map(int, BodyMode)


class Modes(NamedTuple):
    """How the gateway sends a stream's two bodies."""

    request: int
    response: int
    body_comes_unasked: bool
    """A streamed body does not wait for the reply to its headers."""


# A private pool, so that a plugin may import any other build of Envoy's protos.
_pool = descriptor_pool.DescriptorPool()
_descriptors = descriptor_pb2.FileDescriptorSet.FromString((files(__package__) / "ext_proc.binpb").read_bytes())
_pool.AddSerializedFile(_descriptors.file[0].SerializeToString())
# protobuf holds a class weakly, and would make it again after every garbage collection.
_classes = message_factory.GetMessageClassesForFiles([_descriptors.file[0].name], _pool)
ProcessingRequest: Any = _classes["epp.extproc.ProcessingRequest"]
ProcessingResponse: Any = _classes["epp.extproc.ProcessingResponse"]


def read_headers(header_map: Message) -> dict[str, str]:
    # A slice is a list, made in one call; iterating over the field itself ends by raising an IndexError.
    return {h.key.lower(): (h.raw_value or h.value).decode("utf-8", "replace") for h in header_map.headers[:]}


def read_small_chunk(data: bytes | memoryview) -> bytes:
    """The response chunk in a message, if it is small and not the last; otherwise nothing.

    One of these comes for each token, so it is read by position and not decoded.
    """
    if not isinstance(data, bytes) or len(data) < 7:  # A view is of a message that took several frames.
        return b""
    start, stop = _place_of_chunk(data[:6])
    return data[start:stop] if stop <= len(data) else b""


@lru_cache(maxsize=1024)
def _place_of_chunk(head: bytes) -> tuple[int, int]:
    # The message's length, the chunk's tag, and the chunk's length. Each length is a varint of one byte or two.
    if head[1] < 0x80:
        start, size = 4, head[3]
        is_alone = head[2] == _CHUNK_TAG and head[1] == size + 2
    else:
        start, size = 6, head[4] - 0x80 + (head[5] << 7)
        is_alone = head[3] == _CHUNK_TAG and head[4] >= 0x80 > head[5] and head[1] - 0x80 + (head[2] << 7) == size + 3
    return (start, start + size) if is_alone and head[0] == _RESPONSE_BODY_TAG else (0, 0)


def read_modes(first: Message) -> Modes:
    """Gateways that do not state their modes follow the endpoint-picker protocol, which is full duplex."""
    if not first.HasField("protocol_config"):
        return Modes(DUPLEX, DUPLEX, False)
    config = first.protocol_config
    return Modes(
        config.request_body_mode, config.response_body_mode, config.send_body_without_waiting_for_header_response
    )


def read_subset_hint(message: Message) -> frozenset[str] | None:
    """A list, or one string with commas. Entries are `ip:port`, or a bare IP for all of a pod's ports."""
    hint = _metadata(message, "envoy.lb.subset_hint", _SUBSET)
    if hint is None or hint.WhichOneof("kind") not in ("list_value", "string_value"):
        return None
    items = hint.list_value.values or [hint]
    return frozenset(entry.strip() for item in items for entry in item.string_value.split(",")) - {""}


def read_served_address(message: Message) -> str:
    """The endpoint that answered, from the load balancer's metadata or else the `upstream.address` attribute."""
    served = _metadata(message, LB_NAMESPACE, _SERVED)
    if served is None and (attributes := message.attributes.get(_FILTER)) is not None:
        served = attributes.fields.get("upstream.address")
    return "" if served is None else str(served.string_value)


def names_no_upstream(message: Message) -> bool:
    """Whether the gateway was asked to report on the upstream, and has none to report on."""
    attributes = message.attributes.get(_FILTER)
    return attributes is not None and not attributes.fields


def _metadata(message: Message, namespace: str, key: str) -> Message | None:
    if not message.HasField("metadata_context"):
        return None
    values = message.metadata_context.filter_metadata.get(namespace)
    return None if values is None else values.fields.get(key)
