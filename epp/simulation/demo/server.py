"""A simulated language-model server. There is no model: the text is canned, and the timing is the engine model's."""

import asyncio
import base64
import json
import math
import struct
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from random import Random
from typing import Any

import xxhash
from aiohttp import web

from epp.api.request import BYTES_PER_TOKEN
from epp.simulation.demo import answers
from epp.simulation.demo.site import Site
from epp.simulation.engine import DEFAULT_ENGINE, ENGINES, Engine, Job

MODEL = "simulated"
PREFILLED_BY = "x-prefilled-by"

_BLOCK_TOKENS = 16
_DIMENSIONS = 8
_WORDS = ["This ", "answer ", "is ", "simulated: ", "no ", "model ", "wrote ", "it. "]
_LIMIT_FIELDS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
_BAD_REQUEST = (ValueError, LookupError, TypeError, AttributeError, OverflowError)


class SimulatedServer(Site):
    """`prefillers` are the other simulated servers, by address, that the picker may name to compute a prompt."""

    def __init__(
        self,
        host: str = "127.0.0.1",
        port: int = 0,
        *,
        adapters: Sequence[str] = (),
        prefillers: Mapping[str, "SimulatedServer"] | None = None,
    ) -> None:
        self._adapters, self._prefillers = adapters, prefillers or {}
        self._engine = Engine(ENGINES[DEFAULT_ENGINE], block_tokens=_BLOCK_TOKENS, every_token=True)
        super().__init__(
            host,
            port,
            web.post("/v1/completions", partial(self._generate, answers.Completion)),
            web.post("/v1/chat/completions", partial(self._generate, answers.Chat)),
            web.post("/v1/responses", partial(self._generate, answers.Response)),
            web.post("/v1/messages", partial(self._generate, answers.Message)),
            web.post("/v1/embeddings", self._embed),
            web.get("/v1/models", self._models),
            web.get("/metrics", self._metrics),
        )

    async def prefill(self, prompt: object) -> Job:
        progress = asyncio.Event()
        job = _job(prompt, 1, progress)
        self._engine.submit(job)
        try:
            await progress.wait()
        finally:
            self._engine.cancel(job)
        return job

    async def _generate(self, kind: type[answers.Answer], request: web.Request) -> web.StreamResponse:
        progress, headers = asyncio.Event(), {}
        try:
            body = await request.json()
            *optional, required = kind.prompt_fields
            prompt = [*filter(None, map(body.get, optional)), body[required]]
            job = _job(prompt, int(next(filter(None, map(body.get, _LIMIT_FIELDS)), len(_WORDS))), progress)
            if (prefiller := request.headers.get("x-prefiller-host-port", "")) in self._prefillers:
                await self._prefillers[prefiller].prefill(prompt)  # As a decode pod's sidecar does.
                job.prefilled_elsewhere, headers[PREFILLED_BY] = True, prefiller
            self._engine.submit(job)
        except _BAD_REQUEST as error:
            return _refusal(error)
        answer = kind(body, body.get("model") or MODEL, job)
        try:
            if not body.get("stream"):
                text = "".join([word async for word in _words(job, progress)])
                return web.json_response(answer.whole(text), headers=headers)
            response, text = web.StreamResponse(headers={"content-type": "text/event-stream", **headers}), ""
            await response.prepare(request)
            async with aclosing(_words(job, progress)) as words:
                async for word in words:
                    await response.write((b"" if text else answer.opening()) + answer.piece(word))
                    text += word
            await response.write_eof(answer.closing(text))
            return response
        finally:
            self._engine.cancel(job)

    async def _embed(self, request: web.Request) -> web.Response:
        try:
            body = await request.json()
            given = body["input"]
            inputs = [given] if isinstance(given, str) or isinstance(given[0], int) else given
            tokens = (await self.prefill(given)).prompt_tokens
        except _BAD_REQUEST as error:
            return _refusal(error)
        vectors = (_embedding(each, body.get("encoding_format") == "base64") for each in inputs)
        data = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(vectors)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return web.json_response({"object": "list", "model": body.get("model") or MODEL, "data": data, "usage": usage})

    async def _models(self, _: web.Request) -> web.Response:
        card = {"object": "model", "created": 0, "owned_by": "epp demo"}
        listing = [{"id": MODEL, **card}, *({"id": name, "parent": MODEL, **card} for name in self._adapters)]
        return web.json_response({"object": "list", "data": listing})

    async def _metrics(self, _: web.Request) -> web.Response:
        engine, counters = self._engine, self._engine.counters()
        blocks = engine.spec.kv_tokens // _BLOCK_TOKENS
        series = {
            "num_requests_waiting": engine.waiting,
            "num_requests_running": engine.running,
            "kv_cache_usage_perc": engine.kv_cache_usage,
            f'cache_config_info{{block_size="{_BLOCK_TOKENS}",num_gpu_blocks="{blocks}"}}': 1,
            "iteration_tokens_total_count": counters.steps,
            "prompt_tokens_total": counters.prompt_tokens,
            "generation_tokens_total": counters.generation_tokens,
            "prefix_cache_queries_total": counters.prefix_query_tokens,
            "prefix_cache_hits_total": counters.prefix_hit_tokens,
            "time_to_first_token_seconds_sum": counters.ttft_seconds,
            "time_to_first_token_seconds_count": counters.ttft_count,
            "inter_token_latency_seconds_sum": counters.inter_token_seconds,
            "inter_token_latency_seconds_count": counters.inter_token_count,
            "request_prefill_time_seconds_sum": counters.prefill_seconds,
            "request_prefill_time_seconds_count": counters.finished,
        }
        return web.Response(text="".join(f"vllm:{name} {value}\n" for name, value in series.items()))


def _job(prompt: object, output_tokens: int, progress: asyncio.Event) -> Job:
    text, size = json.dumps(prompt).encode(), _BLOCK_TOKENS * BYTES_PER_TOKEN
    blocks, chained = [], 0
    for start in range(0, len(text) - size + 1, size):
        blocks.append(chained := xxhash.xxh3_64_intdigest(text[start : start + size], chained))
    return Job(
        prompt_tokens=-(-len(text) // BYTES_PER_TOKEN),
        output_tokens=max(1, output_tokens),
        blocks=blocks,
        on_progress=lambda _: progress.set(),
    )


async def _words(job: Job, progress: asyncio.Event) -> AsyncGenerator[str, None]:
    for position in range(job.output_tokens):
        while job.generated <= position:
            progress.clear()
            await progress.wait()
        yield _WORDS[position % len(_WORDS)]


def _embedding(text: object, as_base64: bool) -> Any:
    """A unit vector that depends on the text, and means nothing."""
    random = Random(json.dumps(text))
    vector = [random.gauss() for _ in range(_DIMENSIONS)]
    vector = [value / math.hypot(*vector) for value in vector]
    return base64.b64encode(struct.pack(f"<{_DIMENSIONS}f", *vector)).decode() if as_base64 else vector


def _refusal(error: Exception) -> web.Response:
    return web.json_response({"error": {"message": str(error), "type": "invalid_request_error"}}, status=400)
