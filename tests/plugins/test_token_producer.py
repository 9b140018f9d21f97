import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from epp.plugins.parsers.transcript import MEDIA_TOKENS
from epp.plugins.producers.tokens import TokenProducer
from epp.testing import make_plugin, make_request
from tests.harness.inprocess import make_director, open_exchange
from tests.harness.prefixes import counted
from tests.harness.processes import eventually

STRIDED = {
    "tokensPerFrame": {"mode": "static", "static": {"numTokensPerFrame": 70}},
    "frames": {"mode": "strided", "maxFrames": 32, "strided": {"frameStride": 4}},
}
DESCRIBED = {"x-llm-d-video-duration-seconds": "4", "x-llm-d-video-resolution": "1024x2", "x-llm-d-video-fps": "10"}


@pytest.mark.parametrize(
    ("kind", "estimate", "headers", "tokens"),
    [
        ("image", {}, {}, 640 * 360 // 1024),
        ("image", {"mode": "static", "static": {"staticToken": 900}}, {}, 900),
        ("video", {}, {"x-llm-d-video-duration-seconds": "nan"}, 10 * 225),
        ("video", {}, DESCRIBED, 4 * 2),
        ("video", {"maxVideoTokens": 100}, {}, 100),
        ("video", STRIDED, {}, 32 * 70),
        ("video", STRIDED, DESCRIBED, 10 * 70),
    ],
)
def test_media_estimates(kind, estimate, headers, tokens):
    body = {"messages": [{"role": "user", "content": [{"type": f"{kind}_url"}]}]}
    request = make_request(body, path="/v1/chat/completions", headers=headers)
    text = request.prompt_tokens - MEDIA_TOKENS
    make_plugin(TokenProducer, {"estimate": {kind: estimate}}).on_request(request)
    assert request.prompt_tokens == text + tokens


async def test_the_render_call_makes_the_count_exact_and_its_failure_is_harmless():
    async def render(request):
        body = await request.json()
        assert body["model"] == "base"
        if "messages" in body:
            return web.json_response({"token_ids": [1, 2, 3, 4, 5]})
        return web.json_response(
            [{"token_ids": [7, 8]}, {"token_ids": [9]}], status=500 if body["prompt"] == "x" else 200
        )

    app = web.Application()
    app.router.add_post("/v1/chat/completions/render", render)
    app.router.add_post("/v1/completions/render", render)
    async with TestServer(app) as server:
        parameters = f"{{modelName: base, vllm: {{url: 'http://127.0.0.1:{server.port}'}}}}"
        director = make_director(f"plugins: [{{type: token-producer, parameters: {parameters}}}]")
        producer = director.context.require(TokenProducer)
        running = asyncio.create_task(producer.run())
        await eventually(lambda: producer.wants(make_request()))

        async def counts(body, path="/v1/completions"):
            exchange, waiting = open_exchange(director, {"model": "m", **body}, path)
            await waiting
            assert b'"m"' in exchange.request.body
            return exchange.request.token_counts, exchange.request.prompt_tokens

        assert await counts({"prompt": ["a", "b"]}) == ((2, 1), 3)
        assert await counts({"messages": []}, "/v1/chat/completions") == ((5,), 5)
        assert await counts({"prompt": "x"}) == (None, 1)
        running.cancel()
        await asyncio.wait([running])


async def test_a_render_server_that_refuses_is_named_in_the_log_and_then_left_alone_for_a_while(caplog):
    statuses, clock = [403, 403, 403, 200, 400], [0.0]

    async def render(request):
        return web.json_response([{"token_ids": [7, 8]}], status=statuses.pop(0))

    app = web.Application()
    app.router.add_post("/v1/completions/render", render)
    async with TestServer(app) as server:
        config = f"plugins: [{{type: token-producer, parameters: {{vllm: {{url: 'http://127.0.0.1:{server.port}'}}}}}}]"
        director = make_director(config, now=lambda: clock[0])
        producer = director.context.require(TokenProducer)
        running = asyncio.create_task(producer.run())
        await eventually(lambda: producer.wants(make_request()))
        ids = []
        for clock[0] in (0, 0, 0, 1, 4, 6, 6):
            exchange, waiting = open_exchange(director)
            await waiting
            ids.append(list(exchange.request.token_ids or ()))
        running.cancel()
        await asyncio.wait([running])
    assert ids == [[]] * 5 + [[7, 8], []]
    results = ("failed", "skipped", "ok", "refused")
    assert [counted(director, "epp_render_requests_total", result) for result in results] == [3, 2, 1, 1]
    assert caplog.text.count("--enable-scale-out") == 1
