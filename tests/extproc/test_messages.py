import dataclasses
import subprocess
import sys

import pytest
from envoy_data_plane.envoy.config.core import v3 as core
from envoy_data_plane.envoy.extensions.filters.http.ext_proc import v3 as settings
from envoy_data_plane.envoy.service.ext_proc import v3 as service
from envoy_data_plane.envoy.type import v3 as types
from envoy_data_plane.google import protobuf
from google.protobuf.descriptor_pb2 import FieldDescriptorProto

from epp.extproc.messages import BodyMode, ProcessingRequest, ProcessingResponse, read_small_chunk
from epp.extproc.replies import change_headers
from tests.harness.tools import ROOT

SAME_ON_THE_WIRE = {("int32", "enum"), ("bytes", "string"), ("message", "map")}
MESSAGES = ProcessingRequest.DESCRIPTOR.file.message_types_by_name


@pytest.mark.parametrize("name", MESSAGES)
def test_every_field_is_envoys(name):
    theirs = next(getattr(m, name) for m in (service, core, settings, types, protobuf) if hasattr(m, name))
    their_fields = {field.name: field for field in dataclasses.fields(theirs)}
    for field in MESSAGES[name].fields:
        meta = their_fields[field.name].metadata["betterproto"]
        kind = FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
        assert field.number == meta.number
        assert kind == meta.proto_type or (kind, meta.proto_type) in SAME_ON_THE_WIRE
        if field.message_type and meta.proto_type != "map":
            assert field.message_type.name in their_fields[field.name].type


@pytest.mark.parametrize("more", [{}, {"metadata_context": {"filter_metadata": {"envoy.lb": {}}}}])
def test_a_chunk_that_is_read_by_position_is_the_one_that_was_sent(more):
    read = 0
    for size in (*range(300), *range(16_370, 16_400), 70_000):
        chunk = b"\x0a" * size
        for message in {"response_body": {"body": chunk, "end_of_stream": True}}, {"request_body": {"body": chunk}}:
            assert not read_small_chunk(ProcessingRequest(**message, **more).SerializeToString())
        found = read_small_chunk(ProcessingRequest(response_body={"body": chunk}, **more).SerializeToString())
        assert found in (chunk, b"")
        read += bool(found)
    assert read > 300


@pytest.mark.parametrize("value", ["", "é", *("v" * size for size in (1, 110, 127, 128, 16_384))], ids=len)
def test_a_header_is_set_to_a_value_of_any_size(value):
    mutation = ProcessingResponse().request_headers.response.header_mutation
    change_headers(mutation, {"a": value, "gone": None, "b": value})
    found = [(each.header.key, each.header.raw_value.decode(), each.append_action) for each in mutation.set_headers]
    assert found == [("a", value, 2), ("b", value, 2)]
    assert mutation.remove_headers == ["gone"]


def test_body_modes_are_envoys():
    for mode in BodyMode:
        assert settings.ProcessingModeBodySendMode[mode.name] == mode.value


@pytest.mark.parametrize("proto", list(ROOT.glob("epp/**/*.proto")), ids=lambda path: path.name)
def test_descriptors_are_current(proto, tmp_path):
    command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{proto.parent}", f"-o{tmp_path / 'out'}", proto]
    subprocess.run(command, check=True)
    assert (tmp_path / "out").read_bytes() == proto.with_suffix(".binpb").read_bytes(), "run `make proto`"
