"""The requests that the demo sends, and the tables that show where they went."""

import asyncio
import json
import time
from typing import Any

import httpx

from epp.api.errors import SetupError
from epp.simulation.demo import tensor_server
from epp.simulation.demo.envoy import SERVED_BY
from epp.simulation.demo.pool import ADAPTER, SPLIT_TOKENS, SimulatedPool
from epp.simulation.demo.server import PREFILLED_BY

_TOPICS = ("astronomy", "baking", "chess")
_TURNS = 3
_LIST_TRIES = 100


async def take_tour(url: str, simulated: SimulatedPool | None) -> str:
    """Returns a curl line for the user to try."""
    async with httpx.AsyncClient(base_url=url, timeout=120, trust_env=False) as client:
        if simulated:
            await _until_lists_are_read(client)
        model = _first_model(await client.get("/v1/models"))
        if model is None:
            await _visit_other_servers(client)
            return f"curl -i {url}/v2/health/ready"
        print(f"{len(_TOPICS)} chats at once, {_TURNS} turns each. A chat stays where its prompt is cached:\n")
        print(
            f"  {'chat':<10} {'turn':<5} {'went to':<22} {'cached tokens':<15} time{' (simulated)' * bool(simulated)}"
        )
        chats = await asyncio.gather(*(_chat(client, model, topic, 160 if simulated else 12) for topic in _TOPICS))
        print("\n".join(row for rows in chats for row in rows))
        if simulated:
            if simulated.prefiller:
                await _show_split(client, model)
            await _show_repair(client)
            await _show_model_list(client)
    body = json.dumps({"model": model, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8})
    return f"curl -i {url}/v1/chat/completions -H 'content-type: application/json' -d '{body}'"


def _first_model(listing: httpx.Response) -> str | None:
    try:
        return str(listing.json()["data"][0]["id"])
    except (ValueError, LookupError, TypeError):
        return None


async def _chat(client: httpx.AsyncClient, model: str, topic: str, length: int) -> list[str]:
    messages = [{"role": "system", "content": f"On {topic} you are a patient teacher, and brief. " * length}]
    rows = []
    for turn in range(1, _TURNS + 1):
        messages.append({"role": "user", "content": f"Tell me fact {turn} about {topic}."})
        started = time.monotonic()
        answer = await _post(client, "/v1/chat/completions", model=model, messages=messages, max_tokens=8)
        body = answer.json()
        messages.append({"role": "assistant", "content": body["choices"][0]["message"]["content"] or ""})
        cached, seconds = _cached_tokens(body.get("usage") or {}), time.monotonic() - started
        rows.append(f"  {topic:<10} {turn:<5} {answer.headers[SERVED_BY]:<22} {cached:<15} {seconds * 1000:.0f} ms")
    return rows


async def _show_split(client: httpx.AsyncClient, model: str) -> None:
    print(f"\nA prompt with {SPLIT_TOKENS} uncached tokens or more is computed on the prefill server:\n")
    for prompt in ("A short question.", "A long report. " * SPLIT_TOKENS):
        answer = await _post(client, "/v1/completions", model=model, prompt=prompt, max_tokens=8)
        tokens, decoder = answer.json()["usage"]["prompt_tokens"], answer.headers[SERVED_BY]
        print(f"  {tokens:>6} tokens   prefill {answer.headers.get(PREFILLED_BY, decoder):<17} decode {decoder}")


async def _show_repair(client: httpx.AsyncClient) -> None:
    print("\nAn OIP call gives a string's length as its shape, which would corrupt a batch. The picker repairs it:\n")
    text = "hello world"
    sent = {"name": "text", "datatype": "BYTES", "shape": [len(text)], "data": [text]}
    answer = await _post(client, f"/v2/models/{tensor_server.MODEL}/infer", inputs=[sent])
    print(f"  sent      {json.dumps(sent)}")
    print(f"  received  {json.dumps(answer.json()['outputs'][0])} by {answer.headers[SERVED_BY]}")


async def _show_model_list(client: httpx.AsyncClient) -> None:
    print("\nThe pool answers as one server, although only one of its servers has the adapter:\n")
    models, index = (
        (await client.get("/v1/models")).json()["data"],
        (await _post(client, "/v2/repository/index")).json(),
    )
    print(f"  {'GET /v1/models':<27} {', '.join(card['id'] for card in models)}")
    print(f"  {'POST /v2/repository/index':<27} {', '.join(entry['name'] for entry in index)}")
    answer = await _post(client, "/v1/completions", model=ADAPTER, prompt="Hello", max_tokens=1)
    print(f"  {'a request for the adapter':<27} went to {answer.headers[SERVED_BY]}")


async def _until_lists_are_read(client: httpx.AsyncClient) -> None:
    """Only then does the picker itself refuse an unknown model. A config may turn the lists off, so this gives up."""
    for _ in range(_LIST_TRIES):
        if "is not loaded" in (await client.post("/v2/models/unknown/infer", json={})).text:
            return
        await asyncio.sleep(0.1)


async def _post(client: httpx.AsyncClient, path: str, **body: Any) -> httpx.Response:
    answer = await client.post(path, json=body)
    if answer.is_error:
        raise SetupError(f"{path} got {answer.status_code} from {answer.headers.get(SERVED_BY)}: {answer.text}")
    return answer


def _cached_tokens(usage: dict[str, Any]) -> str:
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    return "not reported" if cached is None else f"{cached} of {usage['prompt_tokens']}"


async def _visit_other_servers(client: httpx.AsyncClient) -> None:
    print("The servers list no OpenAI model, so here are six OIP readiness checks:\n")
    answers = await asyncio.gather(*(client.get("/v2/health/ready") for _ in range(6)))
    for answer in answers:
        print(f"  GET /v2/health/ready  went to {answer.headers.get(SERVED_BY, 'no server'):<22} {answer.status_code}")
    if all(answer.is_server_error for answer in answers):
        raise SetupError(f"no server answered; check --endpoints ({answers[0].text.strip()})")
