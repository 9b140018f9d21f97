"""Open Inference Protocol requests, and a stand-in gRPC server."""

import json
import struct
import tempfile
from pathlib import Path

import grpc
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from grpc_tools import protoc

import epp
from tests.harness.inprocess import route

INFER = "/v2/models/m/infer"
SERVICE = "inference.GRPCInferenceService"
TORCHSERVE_SERVICE = "org.pytorch.serve.grpc.openinference.GRPCInferenceService"
GRPC = {"content-type": "application/grpc"}
HEAD_LENGTH = "inference-header-content-length"


def compile_proto(source):
    with tempfile.NamedTemporaryFile() as output:
        assert protoc.main(["protoc", f"-I{source.parent}", f"-o{output.name}", source.name]) == 0
        files = descriptor_pb2.FileDescriptorSet.FromString(Path(output.name).read_bytes()).file
    return message_factory.GetMessages(files, descriptor_pool.DescriptorPool())


_classes = compile_proto(Path(__file__).with_suffix(".proto"))
InferRequest, InferResponse, StreamInferResponse, Named = (
    _classes[f"inference.{name}"] for name in ("InferRequest", "InferResponse", "StreamInferResponse", "Named")
)


def tensor(name="x", datatype="FP32", shape=(1,), data=(1,), **more):
    return {"name": name, "datatype": datatype, "shape": shape, "data": data, **more}


def infer(*tensors, **more):
    return json.dumps({"inputs": tensors, **more}).encode()


def raw_strings(*strings):
    return b"".join(struct.pack("<I", len(string)) + string for string in strings)


def binary(*tensors):
    """The body and headers for tensors whose `data` is bytes, in the binary extension."""
    head = infer(
        *(
            {key: t[key] for key in ("name", "datatype", "shape")}
            | {"parameters": {"binary_data_size": len(t["data"])}}
            for t in tensors
        )
    )
    return head + b"".join(t["data"] for t in tensors), {HEAD_LENGTH: str(len(head))}


def message(*tensors, model="m", **more):
    """A ModelInfer request. A tensor's `data` is bytes for raw contents, and otherwise a sequence."""
    typed = {"BYTES": "bytes", "FP32": "fp32", "FP64": "fp64", "INT32": "int", "INT64": "int64", "BOOL": "bool"}
    request = InferRequest(model_name=model, **more)
    for given in tensors:
        added = request.inputs.add(name=given["name"], datatype=given["datatype"], shape=given["shape"])
        if isinstance(given["data"], bytes):
            request.raw_input_contents.append(given["data"])
        else:
            values = [value.encode() if isinstance(value, str) else value for value in given["data"]]
            getattr(added.contents, f"{typed.get(given['datatype'], 'fp32')}_contents").extend(values)
    return request


def frame(content, compress=None):
    data = content if isinstance(content, bytes) else content.SerializeToString()
    data = compress(data) if compress else data
    return bytes([bool(compress)]) + len(data).to_bytes(4) + data


def send(director, body, path=INFER, headers=None, method="POST"):
    """The request, as it would be forwarded."""
    return route(director, body, path, headers, method).request


def call(director, content, method="ModelInfer", headers=None, compress=None):
    return send(director, frame(content, compress), f"/{SERVICE}/{method}", GRPC | (headers or {}))


def refusal(how, *args, **kwargs):
    with pytest.raises(epp.Reject) as caught:
        how(*args, **kwargs)
    return caught.value


class GrpcBackend:
    """Answers with the inputs as outputs, and keeps what it received. It knows only one service name."""

    def __init__(self, service=SERVICE):
        self.service = service
        self.received = []

    async def __aenter__(self):
        read, write = InferRequest.FromString, lambda answer: answer.SerializeToString()
        methods = {
            "ModelInfer": grpc.unary_unary_rpc_method_handler(self._infer, read, write),
            "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(self._stream, read, write),
            "ModelMetadata": grpc.unary_unary_rpc_method_handler(self._metadata, Named.FromString, write),
            "ServerLive": grpc.unary_unary_rpc_method_handler(self._metadata, Named.FromString, write),
        }
        self._server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler(self.service, methods)])
        self.port = self._server.add_insecure_port("127.0.0.1:0")
        self.address = f"127.0.0.1:{self.port}"
        await self._server.start()
        return self

    async def __aexit__(self, *_):
        await self._server.stop(None)

    async def _infer(self, request, context):
        self.received.append(request)
        raw = request.raw_input_contents
        return InferResponse(
            model_name=request.model_name, id=request.id, outputs=request.inputs, raw_output_contents=raw
        )

    async def _stream(self, requests, context):
        async for request in requests:
            yield StreamInferResponse(infer_response=await self._infer(request, context))

    async def _metadata(self, request, context):
        self.received.append(request)
        return request
