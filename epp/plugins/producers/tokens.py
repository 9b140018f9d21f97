"""Better token counts than the parsers' four bytes a token."""

import asyncio
from array import array
from typing import TYPE_CHECKING

import msgspec
from pydantic import Field

import epp
from epp.experimental import Background, Duration, Preparer, RequestHeaders, client_tls
from epp.plugins.parsers import rawjson
from epp.plugins.parsers.prompts import MEDIA_KINDS, MEDIA_TOKENS
from epp.plugins.producers.media import MediaEstimates

if TYPE_CHECKING:
    import httpx

_RENDER_PATHS = {"completion": "/v1/completions/render", "chat": "/v1/chat/completions/render"}


class _Rendered(msgspec.Struct):
    token_ids: list[int]


class Renderer(epp.Params):
    url: str = Field(default="http://localhost:8000", pattern="^https?://")
    timeout: Duration = 5.0
    mm_timeout: Duration = 30.0


class TokenProducer(RequestHeaders, Preparer, Background):
    """Estimates the tokens of images and videos or, with `modelName` or `vllm`, asks vLLM for the exact tokens."""

    type_name = "token-producer"

    class Params(epp.Params):
        estimate: MediaEstimates = Field(default_factory=MediaEstimates)
        """`image` and `video` estimates. Text is always estimated at four bytes a token."""
        model_name: str = ""
        """The model to render with; otherwise the request's own."""
        vllm: Renderer | None = None
        """`url`, `timeout` and `mmTimeout` of a vLLM server's render routes. If it fails, the estimate stands."""

    params: Params

    def setup(self) -> None:
        self._renderer = self.params.vllm or (Renderer() if self.params.model_name else None)
        self._client: httpx.AsyncClient | None = None
        if self._renderer is not None:
            self.deadline = max(self._renderer.timeout, self._renderer.mm_timeout)

    async def run(self) -> None:
        """Keeps the client, which is too slow to make on the request path."""
        if self._renderer is not None:
            import httpx

            async with httpx.AsyncClient(base_url=self._renderer.url, verify=client_tls()) as self._client:
                await asyncio.Future()

    def on_request(self, request: epp.Request) -> None:
        if request.has_media:
            estimate = self.params.estimate
            costs = {"image": estimate.image.tokens(), "video": estimate.video.tokens(request.headers)}
            request.prompt_tokens += sum(costs[kind] - MEDIA_TOKENS for kind in MEDIA_KINDS[request] if kind in costs)

    def wants(self, request: epp.Request) -> bool:
        renderable = request.protocol == "openai" and request.operation in _RENDER_PATHS and bool(request.raw_fields)
        return (
            self._client is not None
            and renderable
            and request.token_counts is None
            and "content-encoding" not in request.headers
        )

    async def prepare(self, request: epp.Request) -> None:
        assert self._client is not None and self._renderer is not None
        name = self.params.model_name
        answer = await self._client.post(
            _RENDER_PATHS[request.operation],
            content=rawjson.set_field(request.body, "model", name) if name else request.body,
            headers={"content-type": "application/json"},
            timeout=self._renderer.mm_timeout if request.has_media else self._renderer.timeout,
        )
        if answer.status_code == 400:
            return  # The client's mistake, which its model server will explain.
        rendered: _Rendered | list[_Rendered]
        rendered = msgspec.json.decode(answer.raise_for_status().content, type=_Rendered | list[_Rendered])
        prompts = [array("I", item.token_ids) for item in (rendered if isinstance(rendered, list) else [rendered])]
        request.token_counts = tuple(map(len, prompts))
        request.prompt_tokens = sum(request.token_counts)
        if prompts and not request.has_media:  # Different images render as the same placeholder tokens.
            request.token_ids = prompts[0]
