"""Shapes against data, and inputs against signatures."""

import gzip
import json

import pytest

from epp.api.endpoint import ModelInfo, TensorSpec
from epp.api.errors import SetupError
from tests.harness.inprocess import make_director, make_endpoints
from tests.harness.oip import (
    HEAD_LENGTH,
    InferRequest,
    binary,
    call,
    infer,
    message,
    raw_strings,
    refusal,
    send,
    tensor,
)

INPUTS = [
    {"name": "x", "datatype": "FP32", "shape": [-1, 2]},
    {"name": "y", "datatype": "INT32", "shape": [-1], "optional": True},
]
X = tensor("x", "FP32", [1, 2], [1, 2])


def validating(endpoints=2, **parameters):
    return make_director(json.dumps({"plugins": [{"type": "tensor-validator", "parameters": parameters}]}), endpoints)


def reporting(*signatures, versions=()):
    endpoints = make_endpoints(len(signatures))
    for endpoint, inputs in zip(endpoints, signatures, strict=True):
        specs = tuple(TensorSpec(**spec | {"shape": tuple(spec["shape"])}) for spec in inputs)
        endpoint.models = {"m": ModelInfo(inputs=specs, versions=frozenset(versions))}
    return endpoints


def counted(director):
    series = director.context.metrics.counters["epp_tensor_mismatches_total"].series
    return {action: count.value for (_, action), count in series.items()}


@pytest.fixture(scope="module")
def director():
    return make_director()


@pytest.mark.parametrize(
    ("shape", "data"),
    [
        ([2, 2], [1, 2, 3, 4]),
        ([2, 2], [[1, 2], [3, 4]]),
        ([1, 2, 2], [[1, 2], [3, 4]]),
        ([0], []),
        ([2, 0], [[], []]),
        ([], [1]),
        ([1], [float("nan")]),
    ],
)
@pytest.mark.parametrize("content_type", ["application/json", "application/x-www-form-urlencoded"])
def test_valid_tensors_pass_untouched(director, shape, data, content_type):
    body = infer(tensor(shape=shape, data=data))
    assert send(director, body, headers={"content-type": content_type}).body is body


@pytest.mark.parametrize("length", [11, 12, 15], ids=["characters", "UTF-16 units", "bytes"])
@pytest.mark.parametrize("leading", [[], [1], [1, 1]])
def test_a_length_given_as_the_shape_is_repaired_in_every_form(length, leading):
    director, text, shape = make_director(), 'é😀 "quoted"', [*leading, length]
    sent = infer(tensor("x", "BYTES", shape, [text]))
    request = send(director, sent)
    assert request.body == sent.replace(b"%d]" % length, b"1 ]")
    assert (request.batch_rows, request.field("inputs")[0]["shape"]) == (1, [*leading, 1])

    body, headers = binary(tensor("x", "BYTES", shape, raw_strings(text.encode())))
    request = send(director, gzip.compress(body), headers=headers | {"content-encoding": "gzip"})
    assert gzip.decompress(request.body) == body.replace(b"%d]" % length, b"1 ]")
    assert request.headers[HEAD_LENGTH] == headers[HEAD_LENGTH]

    for data in ([text], raw_strings(text.encode())):
        forwarded = InferRequest.FromString(call(director, message(tensor("x", "BYTES", shape, data))).body[5:])
        assert forwarded == message(tensor("x", "BYTES", [*leading, 1], data))
    assert counted(director) == {"repaired": 4}


@pytest.mark.parametrize(
    ("faulty", "cause"),
    [
        (tensor("x", "FP32", [2, 2], [1, 2, 3]), "has shape [2, 2], which needs 4 elements, but its data has 3"),
        (tensor("x", "FP32", [1], []), "needs 1 elements, but its data has 0"),
        (tensor("x", "BYTES", [1], ["a", "b"]), "needs 1 elements, but its data has 2"),
        (tensor("x", "BYTES", [4], ["hello"]), "needs 4 elements, but its data has 1"),
        (tensor("x", "BYTES", [5, 1], ["hello"]), "needs 5 elements, but its data has 1"),
        (tensor("x", "BYTES", [2, 5], ["hello", "world"]), "needs 10 elements, but its data has 2"),
        (tensor("x", "FP32", [-1], [1]), "invalid shape"),
        (tensor("x", "FP32", [1] * 65, [1]), "invalid shape"),
        (tensor("x", "fp32", [1], [1]), "unknown datatype 'fp32'"),
    ],
)
def test_other_faults_are_refused_over_both_protocols(director, faulty, cause):
    for refused in refusal(send, director, infer(tensor("ok"), faulty)), refusal(call, director, message(faulty)):
        assert refused.status == 400
        assert refused.message.startswith("input 'x' ") and cause in refused.message


@pytest.mark.parametrize(
    ("faulty", "cause"),
    [
        (tensor("x", "FP32", [2], bytes(12)), "needs 2 elements, but its data has 3"),
        (tensor("x", "FP16", [1], bytes(3)), "each FP16 element takes 2"),
        (tensor("x", "BYTES", [1], b"hello"), "4-byte lengths"),
        (tensor("x", "BYTES", [1], raw_strings(b"a", b"b")), "its data has 2"),
    ],
)
def test_raw_data_is_counted(director, faulty, cause):
    body, headers = binary(faulty)
    assert cause in refusal(send, director, body, headers=headers).message
    assert cause in refusal(call, director, message(faulty)).message


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        *((infer(tensor(shape=shape)), "invalid shape") for shape in ("-1", None, 1, [1.0], ["1"], [[1]], [True])),
        (infer(tensor(datatype="BYTES", data="a")), "not a JSON array"),
        (infer(tensor(data=None)), "has no data"),
        *(
            (infer(tensor(shape=[2, 2], data=data)), "ragged")
            for data in ([[1], [2, 3, 4]], [[1, 2], 3, 4], [1, 2, [3, 4]], [[1, 2], [3, [4]]], [[1, 2, 3, 4], []])
        ),
        pytest.param(infer(tensor(shape=[2, 2000], data=[[1] * 1999, [2] * 2001])), "ragged", id="long and ragged"),
        (infer(tensor(shape=[3, 2], data=[[1, 2, 3], [4, 5, 6]])), "nested as [2, 3]"),
        (infer(tensor(), tensor()), "is given twice"),
        (infer(tensor(parameters={"binary_data_size": 0})), "both JSON data and binary data"),
        (infer(tensor(data=None, parameters={"binary_data_size": 4})), "does not fit the 0 bytes"),
        (infer(tensor(shape=[2], parameters={"shared_memory_region": "r"})), "needs 2"),
        (infer(1), "list of tensors"),
        (infer(tensor(), {}), "list of tensors"),
        (infer(tensor()).replace(b'"shape"', b'"shape": [9], "sh\\u0061pe"'), "'shape' is repeated"),
        (infer(tensor(shape=[2]))[:-1] + b', "inputs": []}', "'inputs' is repeated"),
    ],
)
def test_faults_of_json(director, body, cause):
    assert cause in refusal(send, director, body).message


@pytest.mark.parametrize("path", ["/predictions/m", "/v1/models/m:predict", "/invocations", "/v2/models/m/infer"])
def test_no_header_or_encoding_hides_a_faulty_tensor(director, path):
    body = infer(tensor(shape=[2]))
    spellings = [(body, {"content-encoding": "br"}), *((body, {HEAD_LENGTH: length}) for length in "015")]
    spellings += [(body.decode().encode(name), {HEAD_LENGTH: "0"}) for name in ("utf-16", "utf-16-be", "utf-32")]
    assert {refusal(send, director, sent, path, headers).status for sent, headers in spellings} == {400}


def test_escaped_or_repeated_keys_hide_nothing_on_a_route_that_takes_any_format(director):
    faulty = infer(tensor(shape=[2]))
    assert (
        "needs 2" in refusal(send, director, faulty.replace(b"datatype", b"d\\u0061tatype"), "/predictions/m").message
    )
    assert "repeated" in refusal(send, director, faulty[:-1] + b', "inputs": 1}', "/predictions/m").message


def test_data_that_belongs_to_no_input_is_refused(director):
    body, headers = binary(tensor(data=bytes(4)))
    assert "3 bytes of binary data" in refusal(send, director, body + b"abc", headers=headers).message
    assert (
        "1 more than" in refusal(call, director, message(tensor(data=bytes(4)), raw_input_contents=[bytes(4)])).message
    )
    assert "no entry" in refusal(call, director, message(tensor("a", data=bytes(4)), tensor("b", data=[]))).message
    assert "typed contents" in refusal(call, director, message(tensor("a"), tensor("b", data=bytes(4)))).message


def test_data_in_shared_memory_is_not_counted(director):
    body = infer({"name": "x", "datatype": "FP32", "shape": [3], "parameters": {"shared_memory_region": "r"}})
    sent = message(tensor("x", shape=[3], data=[]), tensor("y", data=bytes(4)))
    sent.inputs[0].parameters["shared_memory_region"].string_param = "r"
    assert send(director, body).batch_rows == call(director, sent).batch_rows == 3


def test_the_other_modes():
    body = infer(tensor("x", "BYTES", [5], ["hello"]))
    rejecting, passing = validating(onMismatch="reject"), validating(onMismatch="pass")
    assert "counts strings, not their length" in refusal(send, rejecting, body).message
    assert send(passing, body).body is body
    send(passing, infer(tensor()))
    assert (counted(rejecting), counted(passing)) == ({"rejected": 1}, {"passed": 1})


@pytest.mark.parametrize("source", ["declared", "reported"])
@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ([tensor("z", "FP32", [1, 2], [1, 2])], "no input 'z'; its inputs are 'x', 'y'"),
        ([tensor("x", "INT32", [1, 2], [1, 2])], "'x' must be FP32, not INT32"),
        ([tensor("x", "FP32", [1, 3], [1, 2, 3])], "must have shape [-1, 2], not [1, 3]"),
        ([tensor("x", "FP32", [2], [1, 2])], "must have shape [-1, 2], not [2]"),
        ([tensor("y", "INT32")], "'x' is missing"),
    ],
)
def test_signatures(source, tensors, cause):
    declared = source == "declared"
    director = validating(models=[{"name": "m", "inputs": INPUTS}]) if declared else validating(reporting(INPUTS))
    send(director, infer(X))
    call(director, message(tensor("y", "INT32"), X))
    assert cause in refusal(send, director, infer(*tensors)).message
    assert cause in refusal(call, director, message(*tensors)).message


def test_a_request_need_fit_only_one_pod_during_a_roll_out():
    director = validating(reporting(INPUTS, [{"name": "z", "datatype": "FP32", "shape": [1]}]))
    send(director, infer(X))
    send(director, infer(tensor("z")))
    assert "does not fit model 'm'" in refusal(send, director, infer(tensor("w"))).message


def test_versions_may_have_signatures_of_their_own():
    old = {"name": "m", "version": "1", "inputs": [{"name": "old", "datatype": "FP32", "shape": [1]}]}
    director = validating(reporting(INPUTS, versions=["1", "2", "3"]), models=[old])
    send(director, infer(tensor("old")), "/v2/models/m/versions/1/infer")
    send(director, infer(tensor("unknown")), "/v2/models/m/versions/2/infer")
    assert "no input 'x'" in refusal(send, director, infer(X), "/v2/models/m/versions/1/infer").message
    assert "no input 'old'" in refusal(send, director, infer(tensor("old"))).message


def test_layout_rules_add_to_the_reported_signature():
    director = validating(reporting(INPUTS), models=[{"name": "m", "flat": True, "batched": True}])
    send(director, infer(X, tensor("y", "INT32")))
    assert "flat data" in refusal(send, director, infer(X | {"data": [[1, 2]]})).message
    assert "same first dimension" in refusal(send, director, infer(X, tensor("y", "INT32", [2], [1, 2]))).message
    assert "no input 'z'" in refusal(send, director, infer(tensor("z"))).message


@pytest.mark.parametrize(
    ("path", "headers"),
    [
        ("/predictions/m", {}),
        ("/invocations", {}),
        ("/v2/models/m:x/infer", {}),
        ("/v2/models/alias/infer", {"x-llm-d-model-name-rewrite": "m"}),
    ],
)
def test_a_declared_signature_holds_however_the_model_is_reached(path, headers):
    director = validating(models=[{"name": "m", "inputs": INPUTS}])
    send(director, infer(X), path, headers)
    assert "no input 'z'" in refusal(send, director, infer(tensor("z")), path, headers).message
    assert "list of tensors" in refusal(send, director, {"body": {"inputs": [X]}}, path, headers).message


@pytest.mark.parametrize(
    ("models", "cause"),
    [
        ([{"name": "m"}, {"name": "m"}], "two entries"),
        ([{"name": "m", "inputs": INPUTS * 2}], "two inputs"),
        ([{"name": "m", "inputs": [INPUTS[0] | {"datatype": "float"}]}], "not one of"),
    ],
)
def test_mistakes_in_the_config(models, cause):
    with pytest.raises(SetupError, match=cause):
        validating(models=models)
