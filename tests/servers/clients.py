"""NVIDIA's clients. This runs in Triton's environment: `python clients.py CLIENT ADDRESS AT_ONCE`, JSON in and out.

Each call is an OIP request with a `model`. Each answer is `{output name: data}` or `{"code": ..., "error": ...}`.
A call with a `method` is any other of tritonclient's, and its answer is what that returns.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import numpy as np
import tritonclient.grpc
import tritonclient.http
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

CONTENTS = {"BYTES": "bytes_contents", "FP32": "fp32_contents", "INT32": "int_contents"}


def plain(values):
    return [value.decode() if isinstance(value, bytes) else value for value in values]


def with_stub(stub, call):
    """The protocol's generated stub, with typed contents. It sends any shape, right or wrong."""
    request = service_pb2.ModelInferRequest(model_name=call["model"])
    for tensor in call["inputs"]:
        added = request.inputs.add(name=tensor["name"], datatype=tensor["datatype"], shape=tensor["shape"])
        values = [value.encode() if isinstance(value, str) else value for value in tensor["data"]]
        getattr(added.contents, CONTENTS[tensor["datatype"]]).extend(values)
    try:
        reply = stub.ModelInfer(request, timeout=120)
    except grpc.RpcError as error:
        return {"code": error.code().name, "error": error.details()}
    return {output.name: plain(getattr(output.contents, CONTENTS[output.datatype])) for output in reply.outputs}


def with_tritonclient(module, address, call):
    """Binary tensors over HTTP, and raw contents over gRPC."""
    if "method" in call:
        return with_method(module, address, call)
    inputs = []
    for tensor in call["inputs"]:
        values = np.array(tensor["data"], dtype=triton_to_np_dtype(tensor["datatype"])).reshape(tensor["shape"])
        inputs.append(module.InferInput(tensor["name"], tensor["shape"], tensor["datatype"]))
        inputs[-1].set_data_from_numpy(values)
    with module.InferenceServerClient(address) as client:
        try:
            result = client.infer(call["model"], inputs, **call.get("options", {}))
        except InferenceServerException as error:
            return {"code": error.status().removeprefix("StatusCode."), "error": error.message()}
    reply = result.get_response(as_json=True) if module is tritonclient.grpc else result.get_response()
    return {output["name"]: plain(result.as_numpy(output["name"]).flatten().tolist()) for output in reply["outputs"]}


def with_method(module, address, call):
    as_json = {"as_json": True} if module is tritonclient.grpc and call["method"].startswith("get_") else {}
    with module.InferenceServerClient(address) as client:
        try:
            return getattr(client, call["method"])(*call["arguments"], **call["options"], **as_json)
        except InferenceServerException as error:
            return {"code": error.status().removeprefix("StatusCode."), "error": error.message()}


def main(client, address, at_once):
    if client == "stub":
        send = partial(with_stub, service_pb2_grpc.GRPCInferenceServiceStub(grpc.insecure_channel(address)))
    else:
        send = partial(with_tritonclient, getattr(tritonclient, client.removeprefix("tritonclient-")), address)
    with ThreadPoolExecutor(int(at_once)) as threads:
        json.dump(list(threads.map(send, json.load(sys.stdin))), sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
