"""The message classes of oip.proto."""

from importlib.resources import files
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_files = descriptor_pb2.FileDescriptorSet.FromString((files(__package__) / "oip.binpb").read_bytes()).file
_classes: dict[str, Any] = message_factory.GetMessages(_files, descriptor_pool.DescriptorPool())

Contents = _classes["epp.oip.Contents"]
Verdict = _classes["epp.oip.Verdict"]
RepositoryIndexRequest = _classes["epp.oip.RepositoryIndexRequest"]
RepositoryIndexResponse = _classes["epp.oip.RepositoryIndexResponse"]
