"""Better token counts than the parsers' four bytes a token."""

import asyncio
import logging
from array import array
from typing import TYPE_CHECKING

import msgspec
from pydantic import Field

import epp
from epp.experimental import Background, Duration, Preparer, RequestHeaders, SparseLog, client_tls
from epp.plugins.parsers import rawjson
from epp.plugins.parsers.prompts import MEDIA_PARTS
from epp.plugins.parsers.transcript import MEDIA_TOKENS
from epp.plugins.producers.media import MediaEstimates

if TYPE_CHECKING:
    import httpx

_RENDER_PATHS = {"completion": "/v1/completions/render", "chat": "/v1/chat/completions/render"}
_FAILURES_BEFORE_A_PAUSE = 3
_PAUSE_SECONDS = 5.0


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
        self._failures, self._paused_until = 0, 0.0
        self._log = SparseLog(logging.getLogger(__name__))
        if self._renderer is not None:
            # Later than the client's own timeout, so that a slow server counts as a failure.
            self.deadline = max(self._renderer.timeout, self._renderer.mm_timeout) + 0.5
            self._calls = self.context.metrics.counter(
                "epp_render_requests_total", "Requests for a render server's tokens, by how they ended.", ["result"]
            )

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
            kinds = [part.kind for part in MEDIA_PARTS[request] if part.kind in costs]
            request.prompt_tokens += sum(costs[kind] - MEDIA_TOKENS for kind in kinds)

    def wants(self, request: epp.Request) -> bool:
        renderable = request.protocol == "openai" and request.operation in _RENDER_PATHS and request.generates_text
        legible = bool(request.raw_fields) and "content-encoding" not in request.headers
        return self._client is not None and renderable and legible and request.token_counts is None

    async def prepare(self, request: epp.Request) -> None:
        """A render server that keeps failing is tried by one request at a time, so the others do not wait for it."""
        now = self.context.now()
        if self._failures >= _FAILURES_BEFORE_A_PAUSE:
            if now < self._paused_until:
                self._calls["skipped",].add()
                return
            self._paused_until = now + _PAUSE_SECONDS
        try:
            rendered = await self._render(request)
        except Exception:
            self._failures, self._paused_until = self._failures + 1, self.context.now() + _PAUSE_SECONDS
            self._calls["failed",].add()
            raise
        self._failures = 0
        self._calls["ok" if rendered else "refused",].add()

    async def _render(self, request: epp.Request) -> bool:
        assert self._client is not None and self._renderer is not None
        name = self.params.model_name
        answer = await self._client.post(
            _RENDER_PATHS[request.operation],
            content=rawjson.set_field(request.body, "model", name) if name else request.body,
            headers={"content-type": "application/json"},
            timeout=self._renderer.mm_timeout if request.has_media else self._renderer.timeout,
        )
        unknown_model = answer.status_code == 404 and not name and b"model" in answer.content
        if answer.status_code in (400, 422) or unknown_model:
            return False  # The client's mistake, which its model server will explain.
        if answer.status_code in (403, 404):
            advice = "start it with --enable-scale-out, or use `vllm launch render`, and check modelName"
            self._log.warn_once(f"the render server refuses its render routes; {advice}", status=answer.status_code)
        rendered: _Rendered | list[_Rendered]
        rendered = msgspec.json.decode(answer.raise_for_status().content, type=_Rendered | list[_Rendered])
        prompts = [array("I", item.token_ids) for item in (rendered if isinstance(rendered, list) else [rendered])]
        request.token_counts = tuple(map(len, prompts))
        request.prompt_tokens = sum(request.token_counts)
        if prompts and not request.has_media:  # Different images render as the same placeholder tokens.
            request.token_ids = prompts[0]
        return True
