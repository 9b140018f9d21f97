"""Binary tensors and raw contents for servers that take neither, held against an element-by-element reading."""

import gzip
import json
import math
import struct
from random import Random

import pytest

import epp
from epp.api.limits import Limits
from epp.api.pausing import Pausable
from epp.experimental import Health, ModelInfo
from epp.plugins.parsers.oip.payload import DATATYPES
from epp.state.objectives import Objectives, RewriteRule
from tests.harness.inprocess import make_director, make_endpoints, route
from tests.harness.oip import (
    GRPC,
    HEAD_LENGTH,
    INFER,
    SERVICE,
    InferRequest,
    InferResponse,
    binary,
    call,
    frame,
    message,
    raw_strings,
    refusal,
    send,
    tensor,
)

MODEL_INFER = f"/{SERVICE}/ModelInfer"
FLOATS = {"FP16": "<e", "FP32": "<f", "FP64": "<d"}


def pool(*engines, **more):
    endpoints = make_endpoints(len(engines), models={"m": ModelInfo()})
    for endpoint, engine in zip(endpoints, engines, strict=True):
        endpoint.engine = engine
    return make_director(endpoints=endpoints, **more)


def value_of(datatype, raw):
    if datatype == "BF16":
        return struct.unpack("<f", b"\0\0" + raw)[0]
    if datatype in FLOATS:
        return struct.unpack(FLOATS[datatype], raw)[0]
    return bool(raw[0]) if datatype == "BOOL" else int.from_bytes(raw, "little", signed=datatype.startswith("INT"))


def draw(random, datatype, as_text):
    """Values and their raw layout: random bits, and the patterns of the extremes, zeros, infinities and NaN."""
    count, size = random.choice([0, 1, 7, 2048, 5000]), DATATYPES[datatype]
    if datatype == "BYTES":
        texts = ["".join(random.choices('a"\\\n\0é\u2028🙂', k=random.randrange(9))) for _ in range(count)]
        texts[1:2] = ["é🙂" * 50_000] * (count > 1)
        strings = [text.encode() if as_text else text.encode() + b"\xff" for text in texts]
        return strings, raw_strings(*strings)
    edges = [
        bytes(size),
        b"\xff" * size,
        bytes(size - 1) + b"\x80",
        b"\xff" * (size - 1) + b"\x7f",
        b"\1".ljust(size, b"\0"),
    ]
    if datatype in FLOATS:
        edges += [struct.pack(FLOATS[datatype], value) for value in (math.inf, -math.inf)]
    if datatype == "BOOL":
        pieces = random.choices([b"\0", b"\1"], k=count)
    else:
        pieces = [random.choice(edges) if random.random() < 0.1 else random.randbytes(size) for _ in range(count)]
    return [value_of(datatype, piece) for piece in pieces], b"".join(pieces)


def exactly(values):
    """Tells 0.0 from -0.0 and 1 from True, and makes NaN equal to itself."""
    return [repr(value) for value in values]


def drawn_tensors(datatype, seed, as_text):
    random = Random(f"{datatype}{seed}")
    kinds = [datatype, random.choice(list(DATATYPES))]
    drawn = [draw(random, kind, as_text) for kind in kinds]
    tensors = [tensor(f"t{n}", kinds[n], [1, len(values)], raw) for n, (values, raw) in enumerate(drawn)]
    return tensors, [values for values, _ in drawn]


def typed_values(typed):
    return [value for _, values in typed.contents.ListFields() for value in values]


def through_response(director, exchange, body, random):
    director.responses.headers(exchange, {":status": "200"})
    cuts = sorted(random.sample(range(len(body)), min(len(body), 30)))
    pieces = [
        director.responses.chunk(exchange, body[a:b], False) for a, b in zip([0, *cuts], [*cuts, None], strict=True)
    ]
    return b"".join(pieces) + director.responses.chunk(exchange, b"", True)


@pytest.fixture(scope="module")
def torchserve():
    return pool("torchserve")


@pytest.mark.parametrize("datatype", DATATYPES)
def test_json_keeps_every_value(torchserve, datatype):
    for seed in range(8):
        tensors, expected = drawn_tensors(datatype, seed, as_text=True)
        body, headers = binary(*tensors)
        request = send(torchserve, body, headers=headers)
        assert HEAD_LENGTH not in request.headers
        for sent, got, values in zip(tensors, json.loads(request.body)["inputs"], expected, strict=True):
            assert got | {"data": None} == sent | {"data": None, "parameters": {}}
            assert exactly(each.encode() if isinstance(each, str) else each for each in got["data"]) == exactly(values)


@pytest.mark.parametrize("datatype", DATATYPES)
def test_typed_contents_keep_every_value_there_and_back(torchserve, datatype):
    for seed in range(8):
        tensors, expected = drawn_tensors(datatype, seed, as_text=False)
        exchange = route(torchserve, frame(message(*tensors, id="7")), MODEL_INFER, GRPC)
        typed = InferRequest.FromString(exchange.request.body[5:])
        assert (typed.id, list(typed.raw_input_contents)) == ("7", [])
        assert [exactly(typed_values(each)) for each in typed.inputs] == list(map(exactly, expected))
        widened = ["FP32" if each["datatype"] in ("FP16", "BF16") else each["datatype"] for each in tensors]
        assert [each.datatype for each in typed.inputs] == widened

        echo = frame(InferResponse(model_name="m", id="7", outputs=typed.inputs))
        returned = through_response(torchserve, exchange, echo, Random(seed))
        answer = InferResponse.FromString(returned[5:])
        assert (returned, answer.id, len(answer.raw_output_contents)) == (frame(returned[5:]), "7", 2)
        for output, raw, sent, values in zip(
            answer.outputs, answer.raw_output_contents, tensors, expected, strict=True
        ):
            assert (output.name, list(output.shape), output.HasField("contents")) == (
                sent["name"],
                sent["shape"],
                False,
            )
            if size := DATATYPES[output.datatype]:
                got = [value_of(output.datatype, raw[start : start + size]) for start in range(0, len(raw), size)]
                assert exactly(got) == exactly(values)
            else:
                assert raw == sent["data"]


def test_the_rest_of_a_rest_request_stays_as_it_was(torchserve):
    head = (
        b'{"id":9007199254740993,"inputs":[{"name":"a","datatype":"FP64","shape":[1],"data":[1.10]},'
        b'{"data":null,"name":"b","datatype":"INT8","shape":[2],"parameters":{"binary_data_size":2,"k":1.10}}]}'
    )
    headers = {HEAD_LENGTH: str(len(head)), "content-encoding": "gzip"}
    request = send(torchserve, gzip.compress(head + b"\x01\xff"), headers=headers)
    assert request.body == head.replace(b"null", b"[1,-1]").replace(b'"binary_data_size":2,', b"")
    assert "content-encoding" not in request.headers


def test_a_holder_that_takes_the_request_as_it_is_gets_it_unless_it_is_ejected():
    director, (body, headers) = pool("mlserver", "triton", "torchserve"), binary(tensor(data=bytes(4)))
    exchanges = [route(director, body, INFER, headers) for _ in range(6)]
    assert {(each.response.endpoint.engine, each.request.body) for each in exchanges} == {("triton", body)}
    raw = frame(message(tensor(data=bytes(4))))
    exchanges = [route(director, raw, MODEL_INFER, GRPC) for _ in range(6)]
    assert {(each.response.endpoint.engine, each.request.body) for each in exchanges} <= {
        ("triton", raw),
        ("mlserver", raw),
    }

    director.pool.report_health(director.pool.endpoints[1], Health.EJECTED, "test")
    exchange = route(director, body, INFER, headers)
    assert exchange.response.endpoint.engine != "triton" and json.loads(exchange.request.body)


def test_a_holder_outside_the_gateways_subset_spares_no_conversion():
    director, (body, headers) = pool("mlserver", "triton"), binary(tensor(data=bytes(4)))
    exchange = director.open({":method": "POST", ":path": INFER, **headers})
    exchange.subset = {director.pool.endpoints[0].address}
    director.route(exchange, body)
    assert exchange.response.endpoint.engine == "mlserver" and json.loads(exchange.request.body)


def test_a_converted_request_is_still_repaired_or_refused(torchserve):
    wrong_length = tensor("s", "BYTES", [5], raw_strings(b"hello"))
    body, headers = binary(wrong_length)
    assert json.loads(send(torchserve, body, headers=headers).body)["inputs"][0]["shape"] == [1]
    assert InferRequest.FromString(call(torchserve, message(wrong_length)).body[5:]).inputs[0].shape == [1]
    assert "needs 3 elements" in refusal(call, torchserve, message(tensor(shape=[3], data=bytes(8)))).message
    assert "each FP32 element takes 4" in refusal(call, torchserve, message(tensor(data=bytes(3)))).message


def test_bytes_that_json_cannot_carry_are_refused_with_the_way_out(torchserve):
    body, headers = binary(tensor("image", "BYTES", [1], raw_strings(b"\x89PNG")))
    assert "not UTF-8" in refusal(send, torchserve, body, headers=headers).message


def test_a_large_conversion_gives_way_and_stops_at_the_body_limit():
    body, headers = binary(tensor("x", "INT8", [400_000], b"\x80" * 400_000))
    director = pool("mlserver", limits=Limits(body_bytes=1 << 20))
    exchange = director.open({":method": "POST", ":path": INFER, **headers})
    reading, turns, charged = Pausable(lambda: director.read(exchange, body)), 0, 0
    with pytest.raises(epp.Reject) as refused:
        while not reading.take_turn():
            turns, charged = turns + 1, charged + reading.inflated_bytes
    assert (refused.value.status, turns > 40, 1_000_000 < charged <= 1 << 20) == (413, True, True)


@pytest.mark.parametrize(
    "answer",
    [
        frame(InferResponse(outputs=[{"name": "y", "datatype": "FP32"}], raw_output_contents=[bytes(4)])),
        frame(InferResponse(outputs=[{"name": "y", "datatype": "INT8", "contents": {"int_contents": [300]}}])),
        frame(InferResponse(outputs=[{"name": "y", "datatype": "FP32", "contents": {"int_contents": [1]}}])),
        frame(InferResponse(id="cut short"))[:-2],
        frame(b"\xff" * 20),
    ],
)
def test_an_answer_that_cannot_be_made_raw_passes_whole(torchserve, answer):
    exchange = route(torchserve, frame(message(tensor(data=bytes(4)))), MODEL_INFER, GRPC)
    assert through_response(torchserve, exchange, answer, Random(0)) == answer


def test_a_converted_call_keeps_its_rewrite_and_gets_its_own_name_back():
    objectives = Objectives()
    objectives.replace_rules([RewriteRule("rule", ("public",), ("m/versions/2",), (1,))])
    director = pool("torchserve", objectives=objectives)
    exchange = route(director, frame(message(tensor(data=bytes(4)), model="public")), MODEL_INFER, GRPC)
    sent = InferRequest.FromString(exchange.request.body[5:])
    assert (sent.model_name, sent.model_version, exchange.request.versioned_target) == ("m", "2", "m/versions/2")
    echo = frame(InferResponse(model_name="m", outputs=sent.inputs))
    answer = InferResponse.FromString(through_response(director, exchange, echo, Random(0))[5:])
    assert (answer.model_name, list(answer.raw_output_contents)) == ("public", [bytes(4)])
