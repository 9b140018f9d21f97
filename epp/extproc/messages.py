"""The wire messages, and how to read what Envoy sends."""

from enum import IntEnum
from importlib.resources import files
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from epp.requestcontrol.headers import DESTINATION

SERVICE = "envoy.service.ext_proc.v3.ExternalProcessor"
LB_NAMESPACE = "envoy.lb"

Message = Any
"""The classes are made at run time, so the type checker cannot see their fields."""


class BodyMode(IntEnum):
    NONE = 0
    STREAMED = 1
    BUFFERED = 2
    BUFFERED_PARTIAL = 3
    FULL_DUPLEX_STREAMED = 4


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


def read_subset_hint(message: Message) -> frozenset[str] | None:
    """Entries are `ip:port`, or a bare IP for all of a pod's ports."""
    hint = _metadata(message, "envoy.lb.subset_hint", f"{DESTINATION}-subset")
    if hint is None or not hint.HasField("list_value"):
        return None
    return frozenset(item.string_value.strip() for item in hint.list_value.values)


def read_served_address(message: Message) -> str:
    served = _metadata(message, LB_NAMESPACE, f"{DESTINATION}-served")
    return "" if served is None else str(served.string_value)


def _metadata(message: Message, namespace: str, key: str) -> Message | None:
    if not message.HasField("metadata_context"):
        return None
    values = message.metadata_context.filter_metadata.get(namespace)
    return None if values is None else values.fields.get(key)
