"""The Open Inference Protocol through a real Envoy, to stand-in servers."""

import gzip
import hashlib
import json

import grpc
import pytest
import yaml
from aiohttp import web

from tests.harness import envoy
from tests.harness.oip import (
    HEAD_LENGTH,
    INFER,
    SERVICE,
    TORCHSERVE_SERVICE,
    GrpcBackend,
    InferResponse,
    Named,
    StreamInferResponse,
    binary,
    infer,
    message,
    raw_strings,
    tensor,
)

REWRITE = {
    "apiVersion": "inference.networking.x-k8s.io/v1alpha2",
    "kind": "InferenceModelRewrite",
    "metadata": {"name": "alias"},
    "spec": {
        "poolRef": {"name": "pool"},
        "rules": [{"matches": [{"model": {"value": "alias"}}], "targets": [{"modelRewrite": "the-real-model"}]}],
    },
}


def rewriting(stack):
    path = stack.folder / "objectives.yaml"
    path.write_text(yaml.safe_dump(REWRITE))
    return f"--objectives-file={path}"


def text(shape, value="hello world"):
    return tensor("x", "BYTES", shape, [value])


class Client:
    def __init__(self, channel):
        def method(kind, name, answer):
            return kind(f"/{SERVICE}/{name}", lambda sent: sent.SerializeToString(), answer.FromString)

        self.infer = method(channel.unary_unary, "ModelInfer", InferResponse)
        self.stream = method(channel.stream_stream, "ModelStreamInfer", StreamInferResponse)
        self.metadata = method(channel.unary_unary, "ModelMetadata", Named)
        self.ready = method(channel.unary_unary, "ModelReady", Named)
        self.live = method(channel.unary_unary, "ServerLive", Named)


async def grpc_client(stack, picker, backend, wiring=None):
    gateway = stack.envoy(picker, wiring=wiring, backends=[backend])
    return Client(await stack.exits.enter_async_context(grpc.aio.insecure_channel(gateway.address)))


async def status_of(call):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await call
    return caught.value.code(), caught.value.details()


async def test_rest(stack):
    (backend,) = await stack.backends(1)
    picker = stack.picker(rewriting(stack), backends=[backend])

    async def answer_in_binary(request):
        await request.read()
        head = json.dumps({"model_name": request.path.split("/")[3], "id": request.query_string}).encode()
        return web.Response(body=head + b"\x00\xff", headers={HEAD_LENGTH: str(len(head))})

    wirings = [envoy.Wiring(), envoy.ENVOY_GATEWAY, envoy.STREAMED]
    for wiring in wirings:
        client = await stack.client(stack.envoy(picker, wiring=wiring, backends=[backend]))
        backend.handler = None

        async def arrives_as(expected, sent, path=INFER, headers=None, client=client):
            answer = await client.post(path, content=sent, headers=headers)
            assert answer.json()["sha256"] == hashlib.sha256(expected).hexdigest()

        large = infer(tensor(shape=[300_000], data=[0.5] * 300_000))
        await arrives_as(large, large)
        await arrives_as(b"\x89PNG", b"\x89PNG", "/predictions/m")
        await arrives_as(infer(text([11])).replace(b"[11]", b"[1 ]"), infer(text([11])))
        body, headers = binary(tensor("x", "BYTES", [1], raw_strings(b"hi")))
        await arrives_as(packed := gzip.compress(body), packed, headers=headers | {"content-encoding": "gzip"})

        refused = await client.post(INFER, content=infer(tensor(shape="-1")))
        assert (refused.status_code, list(refused.json())) == (400, ["error"])
        assert "input 'x' has an invalid shape" in refused.json()["error"]

        backend.handler = answer_in_binary
        answer = await client.post("/v2/models/alias/infer?a=1", content=infer(tensor()))
        length = int(answer.headers[HEAD_LENGTH])
        assert json.loads(answer.content[:length]) == {"model_name": "alias", "id": "a=1"}
        assert (answer.content[length:], length) == (b"\x00\xff", len('{"model_name": "the-real-model", "id": "a=1"}'))
    assert picker.metric("epp_tensor_mismatches_total", action="repaired") == len(wirings)


async def test_grpc_calls(stack):
    backend = await stack.exits.enter_async_context(GrpcBackend())
    picker = stack.picker(rewriting(stack), backends=[backend])
    for wiring in (envoy.Wiring(), envoy.ENVOY_GATEWAY, envoy.STREAMED):
        client = await grpc_client(stack, picker, backend, wiring)

        large = message(tensor(shape=[250_000], data=bytes(1_000_000)), model="alias")
        answer = await client.infer(large)
        assert (answer.model_name, answer.raw_output_contents) == ("alias", large.raw_input_contents)
        assert backend.received[-1].model_name == "the-real-model"

        await client.infer(message(text([1, 999], "a" * 999)), compression=grpc.Compression.Gzip)
        assert backend.received[-1] == message(text([1, 1], "a" * 999))

        assert await client.metadata(Named(name="alias")) == Named(name="alias")
        assert backend.received[-1] == Named(name="the-real-model")
        assert await client.live(Named()) == Named()

        assert await status_of(client.infer(message(text([2])))) == (
            grpc.StatusCode.INVALID_ARGUMENT,
            "input 'x' has shape [2], which needs 2 elements, but its data has 1",
        )


async def test_a_stream_is_answered_message_by_message(stack):
    backend = await stack.exits.enter_async_context(GrpcBackend())
    picker = stack.picker(rewriting(stack), backends=[backend])
    for wiring in (envoy.Wiring(), envoy.STREAMED):
        client = await grpc_client(stack, picker, backend, wiring)
        stream = client.stream()
        await stream.write(message(text([2])))
        assert await stream.code() == grpc.StatusCode.INVALID_ARGUMENT

        stream = client.stream()
        for number in "123":
            await stream.write(message(text([11]), model="alias", id=number))
            answer = (await stream.read()).infer_response
            assert (answer.model_name, answer.id) == ("alias", number)
            assert backend.received[-1] == message(text([1]), model="the-real-model", id=number)

        await stream.write(message(text([2]), model="alias", id="faulty"))
        assert await stream.code() != grpc.StatusCode.OK  # Once a response has begun, Envoy can only reset it.
        assert backend.received[-1].id == "3"


async def test_a_standard_client_reaches_torchserve(stack):
    backend = await stack.exits.enter_async_context(GrpcBackend(TORCHSERVE_SERVICE))
    labels = {"llm-d.ai/engine-type": "torchserve"}
    entry = {"name": "pod", "address": "127.0.0.1", "port": str(backend.port), "labels": labels}
    path = stack.folder / "endpoints.yaml"
    path.write_text(yaml.safe_dump({"endpoints": [entry]}))
    client = await grpc_client(stack, stack.picker(f"--endpoints-file={path}"), backend)

    assert (await client.infer(message(tensor(), id="1"))).id == "1"
    answer = await client.infer(message(tensor(data=b"\0\0\xc0\x3f")))
    assert (backend.received[-1].inputs[0].contents.fp32_contents, answer.raw_output_contents) == (
        [1.5],
        [b"\0\0\xc0\x3f"],
    )


async def test_the_picker_answers_a_grpc_call_itself_only_where_envoy_can_pass_that_on(stack):
    backend = await stack.exits.enter_async_context(GrpcBackend())  # It has no ModelReady.
    picker = stack.picker(backends=[backend])
    client = await grpc_client(stack, picker, backend, envoy.BODIES_OFF)
    assert await client.ready(Named(name="m")) == Named()
    client = await grpc_client(stack, picker, backend, envoy.ENVOY_GATEWAY)
    assert (await status_of(client.ready(Named(name="m"))))[0] == grpc.StatusCode.UNIMPLEMENTED
