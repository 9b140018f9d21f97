"""Reading and splicing gRPC messages, held against protobuf's own codec."""

import gzip
import struct
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from epp.api.limits import Limits
from epp.api.request import SequenceStep
from epp.plugins.parsers.oip.payload import PAYLOAD
from epp.plugins.parsers.protobuf import delimited
from tests.harness.inprocess import make_director
from tests.harness.oip import GRPC, SERVICE, InferRequest, Named, call, message, raw_strings, refusal, send, tensor

REWRITE = "x-llm-d-model-name-rewrite"
ELEMENTS = {
    "BOOL": st.booleans(),
    "INT32": st.integers(-(2**31), 2**31 - 1),
    "INT64": st.integers(-(2**63), 2**63 - 1),
    "FP32": st.floats(width=32, allow_nan=False),
    "FP64": st.floats(allow_nan=False),
    "BYTES": st.binary(max_size=200),
}
typed_data = st.sampled_from(list(ELEMENTS)).flatmap(lambda kind: st.tuples(st.just(kind), st.lists(ELEMENTS[kind])))


@pytest.fixture(scope="module")
def director():
    return make_director()


@given(st.lists(typed_data, max_size=4), st.text("aé", min_size=1, max_size=200), st.integers(0, 300))
def test_counts_rewrite_and_repair_agree_with_protobuf(director, datas, name, length):
    def request_for(model, size):
        tensors = [tensor(f"t{n}", kind, [len(data)], data) for n, (kind, data) in enumerate(datas)]
        return message(*tensors, tensor("text", "BYTES", [1, size], ["x" * length]), model=model, id="id")

    request = call(director, request_for("m", length), headers={REWRITE: name})
    assert [t.elements for t in PAYLOAD[request].tensors] == [*(len(data) for _, data in datas), 1]
    assert InferRequest.FromString(request.body[5:]) == request_for(name, 1)
    assert int.from_bytes(request.body[:5]) == len(request.body) - 5


@pytest.mark.parametrize(
    ("prompt", "limit"), [(["hello"], [300]), (raw_strings(b"hello"), struct.pack("<i", 300))], ids=["typed", "raw"]
)
def test_the_neutral_fields(director, prompt, limit):
    parameters = {"sequence_id": {"int64_param": 7}, "sequence_end": {"bool_param": True}}
    tensors = tensor("PROMPT", "BYTES", [1, 1], prompt), tensor("RESPONSE_LIMIT", "INT32", [1, 1], limit)
    sent = message(*tensors, model_version="2", parameters=parameters)
    r = call(director, sent)
    assert (r.protocol, r.operation, r.model, r.model_version, r.stream) == ("oip", "infer", "m", "2", False)
    assert (r.prompt, r.max_tokens, r.sequence) == (b"hello", 300, SequenceStep("7", end=True))
    assert r.body[5:] == sent.SerializeToString()
    assert call(director, sent, "ModelStreamInfer").stream


def test_a_negative_limit_is_no_limit(director):
    assert call(director, message(tensor("max_tokens", "INT32", [1], [-1]))).max_tokens is None


@pytest.mark.parametrize(
    ("method", "operation", "model"),
    [
        ("ModelReady", "model-ready", "m"),
        ("ModelMetadata", "model-metadata", "m"),
        ("ModelConfig", "model-config", "m"),
        ("ServerLive", "server-live", ""),
        ("RepositoryModelLoad", "repository-load", ""),
        ("LogSettings", "", ""),
    ],
)
def test_other_calls(director, method, operation, model):
    request = call(director, Named(name="m", version="1"), method, {REWRITE: "new"})
    assert (request.operation, request.model) == (operation, model)
    assert Named.FromString(request.body[5:]) == Named(name="new" if model else "m", version="1")


def test_torchserves_own_api_is_routed_by_model(director):
    data = Named(name="m").SerializeToString()
    path = "/org.pytorch.serve.grpc.inference.InferenceAPIsService/Predictions"
    assert send(director, len(data).to_bytes(5) + data, path, GRPC).model == "m"


def test_a_message_in_pieces_is_read_as_protobuf_reads_it(director):
    pieces = [
        delimited(1, b"x") + delimited(2, b"FP32"),
        b"\x18\x01" + delimited(3, b"\x03"),  # A shape both unpacked and packed.
        delimited(5, delimited(6, bytes(8))) + delimited(5, b"\x35" + bytes(4)),
        b"\xf8\x07\x01",  # An unknown field.
    ]
    data = delimited(1, b"decoy") + delimited(5, b"".join(pieces)) + b"\x8a\x00\x01m"  # The last tag is padded.
    request = call(director, data, headers={REWRITE: "new"})
    (counted,), forwarded = PAYLOAD[request].tensors, InferRequest.FromString(request.body[5:])
    assert (request.model, forwarded.model_name) == ("m", "new")
    assert (counted.shape, counted.elements) == ((1, 3), 3)
    assert (forwarded.inputs[0].shape, len(forwarded.inputs[0].contents.fp32_contents)) == ([1, 3], 3)


@pytest.mark.parametrize(("coding", "codec"), [("gzip", gzip), ("deflate", zlib)])
def test_compressed_messages_are_read_and_mended(director, coding, codec):
    def sent(size, model="m"):
        return message(tensor("x", "BYTES", [size], ["hello"]), model=model)

    headers = {"grpc-encoding": coding, REWRITE: "new"}
    body = call(director, sent(5), headers=headers, compress=codec.compress).body
    assert (body[0], InferRequest.FromString(codec.decompress(body[5:]))) == (1, sent(1, "new"))
    assert "needs 2" in refusal(call, director, sent(2), headers=headers, compress=codec.compress).message
    small = make_director(limits=Limits(inflated_bytes=10))
    assert refusal(call, small, sent(1), headers=headers, compress=codec.compress).status == 413
    assert refusal(call, director, sent(1), headers={"grpc-encoding": "zstd"}, compress=codec.compress).status == 501


@pytest.mark.parametrize("data", [b"\x0a\x05m", b"\x0a", b"\x0b", b"\x00\x00", b"\x08" + b"\xff" * 11, b"\x2a\x01\x1a"])
def test_a_malformed_message_is_refused(director, data):
    assert "not valid protobuf" in refusal(call, director, data).message


@pytest.mark.parametrize("body", [b"\x00\x00", b"\x00\x00\x00\x00\x09ab", b"\x02\x00\x00\x00\x00", bytes(10)])
def test_a_malformed_frame_is_refused(director, body):
    assert "whole gRPC message" in refusal(send, director, body, f"/{SERVICE}/ModelInfer").message


def test_many_strings_of_every_size_are_counted(director):
    strings = [bytes(size) for size in (0, 127, 128, 16_383, 16_384, 1)] + [b""] * 100_000
    assert call(director, message(tensor("x", "BYTES", [len(strings)], strings))).batch_rows > 1


def test_a_message_of_countless_fields_is_refused(director):
    assert refusal(call, director, b"\x1a\x00" * 300_000).status == 413
