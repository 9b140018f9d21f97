"""The KServe SDK's clients. This runs in the SDK's environment, and takes and gives what clients.py does."""

import asyncio
import json
import sys

import numpy as np
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig
from kserve.utils.numpy_codec import to_np_dtype


async def send(client, target, call):
    if "method" in call:
        return await getattr(client, call["method"])(*target, *call["arguments"])
    inputs = [InferInput(tensor["name"], tensor["shape"], tensor["datatype"]) for tensor in call["inputs"]]
    for added, tensor in zip(inputs, call["inputs"], strict=True):
        values = np.array(tensor["data"], dtype=to_np_dtype(tensor["datatype"])).reshape(tensor["shape"])
        added.set_data_from_numpy(values)
    named = {"model_name": call["model"]} if target else {}
    reply = await client.infer(*target, InferRequest(call["model"], inputs), **named)
    outputs = {output.name: output.as_numpy().flatten().tolist() for output in reply.outputs}
    return {
        name: [each.decode() if isinstance(each, bytes) else each for each in data] for name, data in outputs.items()
    }


async def main(kind, address, _):
    if kind == "kserve-grpc":
        client, target = InferenceGRPCClient(address), ()
    else:
        client, target = InferenceRESTClient(RESTConfig(protocol="v2")), (f"http://{address}",)
    async with client:
        json.dump([await send(client, target, call) for call in json.load(sys.stdin)], sys.stdout)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
