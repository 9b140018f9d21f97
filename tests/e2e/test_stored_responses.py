"""The Responses API through a real Envoy, with response bodies off, on two replicas that share a real Valkey."""

import asyncio
import uuid

from aiohttp import web
from openai import AsyncOpenAI

from tests.harness.envoy import ENVOY_GATEWAY
from tests.harness.processes import eventually
from tests.harness.valkey import Valkey


def with_a_store():
    """As vLLM and SGLang do, it keeps its responses in its own memory."""
    stored = set()

    async def answer(request):
        body = await request.json() if request.path == "/v1/responses" else {}
        named = body.get("previous_response_id") or "".join(request.path.split("/")[3:4])
        if named and named not in stored:
            return web.json_response({"error": {"message": "no such response"}}, status=404)
        stored.add(name := f"resp_{uuid.uuid4().hex}" if body else named)
        return web.json_response({"id": name, "object": "response", "output": []})

    return answer


async def test_every_call_finds_its_response_whichever_replica_takes_it(stack):
    backends, store = await stack.backends(4), stack.exits.enter_context(Valkey(stack.folder))
    for backend in backends:
        backend.handler = with_a_store()

    def start():
        return stack.picker("--response-bodies=false", backends=backends, env={"EPP_STATE_URL": store.url})

    pickers = await asyncio.gather(asyncio.to_thread(start), asyncio.to_thread(start))
    await eventually(lambda: all(picker.metric("epp_peers") == 1 for picker in pickers), "the replicas to meet")
    envoy = stack.envoy(*pickers, backends=backends, wiring=ENVOY_GATEWAY)
    async with AsyncOpenAI(base_url=f"{envoy.url}/v1", api_key="none", max_retries=0) as client:
        for chat in range(8):
            last = await client.responses.create(model="m", input=f"question {chat}")
            for turn in range(3):
                last = await client.responses.create(model="m", input=f"{chat}.{turn}", previous_response_id=last.id)
            assert (await client.responses.retrieve(last.id)).id == (await client.responses.cancel(last.id)).id
    assert sum(backend.received > 0 for backend in backends) > 1
    assert all(picker.metric("llm_d_epp_request_total") for picker in pickers)
