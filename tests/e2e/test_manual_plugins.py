"""The manual's plugins that depend on the gateway, through Envoy with response bodies off."""

import json
import re

import openai
import pytest
from aiohttp import web

from tests.harness.envoy import ENVOY_GATEWAY
from tests.harness.tools import ROOT

CONFIG = """
plugins:
- {type: 'my_plugins:EmbeddingCache'}
- {type: 'my_plugins:CapTokens', parameters: {limit: 8}}
- {type: 'my_plugins:TokenQuota', parameters: {tokens: 15}}
"""


async def like_vllm(request):
    body = await request.json()
    if not body.get("stream"):
        return web.json_response({"data": [{"embedding": [0.5], "index": 0}]})
    events = [{"choices": [{"index": 0, "text": str(body["max_tokens"])}]}]
    if body.get("stream_options", {}).get("include_usage"):
        events.append({"choices": [], "usage": {"prompt_tokens": 2, "completion_tokens": body["max_tokens"]}})
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    for event in (*map(json.dumps, events), "[DONE]"):
        await response.write(f"data: {event}\n\n".encode())
    return response


async def test_a_cache_a_cap_and_a_quota_together(stack, tmp_path):
    code = re.findall(
        r"^```python\n(.*?)^```", (ROOT / "docs/writing-a-plugin.md").read_text(), re.DOTALL | re.MULTILINE
    )
    (tmp_path / "my_plugins.py").write_text("\n".join(block for block in code if "def test_" not in block))
    (tmp_path / "config.yaml").write_text(CONFIG)
    (backend,) = await stack.backends(1)
    backend.handler = like_vllm
    flags = (f"--config-file={tmp_path}/config.yaml", "--response-bodies=false")
    picker, http = await stack.gateway([backend], *flags, wiring=ENVOY_GATEWAY)
    client = openai.AsyncOpenAI(base_url=f"{http.base_url}/v1", api_key="key", http_client=http, max_retries=0)

    for _ in range(3):
        assert (await client.embeddings.create(model="m", input="a")).data[0].embedding == [0.5]
    assert backend.received == 1
    assert picker.metric("llm_d_epp_request_error_total") == 0

    async def stream(**more):
        events = await client.completions.create(model="m", prompt="a", stream=True, max_tokens=500, **more)
        return [event.choices[0].text if event.choices else event.usage.completion_tokens async for event in events]

    assert await stream() == ["8"]
    assert await stream(stream_options={"include_usage": True}) == ["8", 8]
    with pytest.raises(openai.RateLimitError):
        await stream()
