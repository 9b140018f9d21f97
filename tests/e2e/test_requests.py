"""What clients send reaches a server unchanged, and no client chooses an address."""

import hashlib
import json

import pytest

from epp.requestcontrol.headers import DESTINATION, ROUTING
from tests.harness import envoy

PARTS = [
    {"type": "text", "text": "héllo"},
    {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
    {"type": "hologram", "depth": 1.10},
]
TOOL_CALL = {"id": "1", "type": "function", "function": {"name": "now", "arguments": "{}"}}
BODIES = [
    ("/v1/completions", {"prompt": ["a", "b"]}),
    ("/v1/completions", {"prompt": [1, 2, 3]}),
    ("/v1/completions", {"prompt": [[1, 2], [3]], "seed": 9007199254740993}),
    ("/v1/embeddings", {"input": ["a"]}),
    ("/v1/responses", {"input": [{"role": "user", "content": PARTS}]}),
    ("/v1/rerank", {"query": "q", "documents": ["a"]}),
    (
        "/v1/chat/completions",
        {"messages": [{"role": r, "content": PARTS} for r in ("system", "user", "assistant", "tool")]},
    ),
    (
        "/v1/chat/completions",
        {
            "messages": [{"role": "assistant", "content": None, "tool_calls": [TOOL_CALL]}],
            "tools": [{"type": "function", "function": {"name": "now"}}],
        },
    ),
    ("/v2/models/m/versions/1/infer", {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [1.5]}]}),
]


@pytest.mark.parametrize(
    ("wiring", "flags"),
    [(envoy.AI_GATEWAY, []), (envoy.ENVOY_GATEWAY, ["--response-bodies=false"])],
    ids=["ai-gateway", "envoy-gateway"],
)
async def test_requests_of_every_shape(stack, wiring, flags):
    member, outsider = await stack.backends(2)
    picker = stack.picker("-v=5", *flags, *["--secure-serving"] * wiring.tls, backends=[member])
    client = await stack.client(stack.envoy(picker, wiring=wiring, backends=[member, outsider]))
    spoofed = dict.fromkeys(ROUTING, outsider.address)

    requests = [
        *(
            client.build_request("POST", path, content=json.dumps({"model": "m", **body}, indent=1))
            for path, body in BODIES
        ),
        client.build_request("POST", "/v1/audio/transcriptions", files={"file": bytes(range(256)) * 99}),
        client.build_request("GET", "/v1/models"),
    ]
    for request in requests:
        request.headers.update(spoofed)
        sent = request.read()
        answer = (await client.send(request)).raise_for_status().json()
        assert (answer["sha256"], answer["path"]) == (hashlib.sha256(sent).hexdigest(), request.url.path)
        assert {name: answer["headers"][name] for name in ROUTING & answer["headers"].keys()} == {
            DESTINATION: member.address
        }
    assert outsider.received == 0
    assert picker.metric("llm_d_epp_request_total") == len(requests) - 1  # Not the one without a body.

    body = '{"z": 1.10, "model": "%s", "prompt": "a private prompt", "a": 9007199254740993}'
    headers = {"x-llm-d-model-name-rewrite": "modèle-plus-long".encode()}
    answer = (await client.post("/v1/completions", content=body % "m", headers=headers)).json()
    expected = (body % "modèle-plus-long").encode()
    assert (answer["sha256"], answer["model"]) == (hashlib.sha256(expected).hexdigest(), "m")
    assert answer["headers"].get("content-length", str(len(expected))) == str(len(expected))
    assert "private" not in picker.log and "hologram" not in picker.log
