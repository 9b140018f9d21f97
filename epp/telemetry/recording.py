"""The picker's side of `epp record`: the shape of each request, with nothing that a client wrote.

The command polls. A recording starts with its first call, and ends with its last or when the calls stop. Prompts,
sessions and tenants are known only by keyed hashes, and the key never leaves this process.
"""

import asyncio
import secrets
from hashlib import blake2b
from typing import Literal

import msgspec
from aiohttp import web

from epp.api.forecast import Speed
from epp.api.placement import Outcome
from epp.api.request import BYTES_PER_TOKEN, DEFAULT_FAIRNESS_ID, Request
from epp.requestcontrol.director import Director
from epp.requestcontrol.exchange import Exchange
from epp.telemetry.endpoints import learned_speeds

ID_BYTES = 6
ABANDONED_AFTER_SECONDS = 30.0
_SMALLEST_BLOCK, _LARGEST_BLOCK = 16, 512
_USUAL_BLOCKS, _MOST_BLOCKS = 64, 1024
"""Blocks are as small as these counts allow: fine enough to keep the hit rate, and few enough to hash quickly."""
_PROMPTS_TO_JUDGE_BY = 32
_MOST_UNFETCHED = 10_000
_LACK_OF_ROOM = (429, 503)


class Recorded(msgspec.Struct, kw_only=True):
    """One request. Times are seconds since the recording began, and None is unknown."""

    arrived_at: float
    ended_at: float = 0.0
    estimated_tokens: int
    """The prompt's length in the units of `block_tokens`, which are not the model's own."""
    block_tokens: int
    block_ids: bytes
    """An id for each whole block. It stands for the prompt up to there, whatever the size of the blocks."""
    prompt_tokens: int
    cached_tokens: int | None = None
    output_tokens: int | None = None
    served: bool = False
    session: str
    tenant: str
    priority: int


class Poll(msgspec.Struct):
    recording: str = ""
    """Empty to start one."""
    phase: Literal["record", "drain", "stop"] = "record"
    """`drain` takes no new requests."""


class Batch(msgspec.Struct):
    recording: str
    requests: list[Recorded]
    """Those that have ended since the last poll."""
    open_requests: int
    dropped: int
    speeds: list[Speed | None]
    """One for each endpoint."""


class Recording:
    """An observer."""

    def __init__(self, director: Director) -> None:
        self.id = secrets.token_hex(8)
        self.is_draining = False
        self._director, self._now = director, director.context.now
        self._key, self._began_at = secrets.token_bytes(32), self._now()
        self._open: dict[Exchange, Recorded] = {}
        self._ended: list[Recorded] = []
        self._dropped = self._prompts = self._tokens = 0

    def on_routed(self, exchange: Exchange) -> None:
        if self._wants(exchange.request):
            self._open[exchange] = self._describe(exchange.request)
            exchange.request.needs_response_body = True

    def on_closed(self, exchange: Exchange) -> None:
        recorded, response, refusal = self._open.pop(exchange, None), exchange.response, exchange.refusal
        if response is None and refusal and refusal.status in _LACK_OF_ROOM and self._wants(exchange.request):
            recorded = self._describe(exchange.request)  # A larger fleet would have served it.
        if recorded is None or (response and response.outcome is Outcome.CLIENT_ERROR):
            return
        recorded.ended_at = self._now() - self._began_at
        if response is not None and response.outcome in (Outcome.SUCCEEDED, Outcome.ABORTED):
            recorded.served = response.outcome is Outcome.SUCCEEDED
            recorded.output_tokens = response.chunks if response.is_event_stream and response.chunks else None
            if (usage := response.usage) is not None:
                recorded.prompt_tokens = usage.prompt_tokens or recorded.prompt_tokens
                recorded.output_tokens = usage.output_tokens or recorded.output_tokens
                recorded.cached_tokens = usage.cached_tokens
        if len(self._ended) < _MOST_UNFETCHED:
            self._ended.append(recorded)
        else:
            self._dropped += 1

    def take(self) -> Batch:
        ended, self._ended = self._ended, []
        speeds = list(map(learned_speeds(self._director).get, self._director.pool.endpoints))
        return Batch(self.id, ended, len(self._open), self._dropped, speeds)

    def _wants(self, request: Request) -> bool:
        return request.generates_text and request.received_at >= self._began_at and not self.is_draining

    def _describe(self, request: Request) -> Recorded:
        tokens, tenant = len(request.prompt) // BYTES_PER_TOKEN, request.fairness_id
        block_tokens = self._block_tokens(tokens)
        ours = request._header_changes  # A KV-event tag is sent as a session, and is new for each request.
        session = next((v for name, v in request.headers.items() if _names_a_session(name) and name not in ours), "")
        return Recorded(
            arrived_at=request.received_at - self._began_at,
            estimated_tokens=tokens,
            block_tokens=block_tokens,
            block_ids=self._block_ids(request, block_tokens * BYTES_PER_TOKEN),
            prompt_tokens=request.prompt_tokens,
            session=session and self._hash(f"session {session}").hexdigest(),
            tenant="" if tenant == DEFAULT_FAIRNESS_ID else self._hash(f"tenant {tenant}").hexdigest(),
            priority=request.priority,
        )

    def _block_tokens(self, tokens: int) -> int:
        self._prompts += 1
        self._tokens += tokens
        size, usual = _SMALLEST_BLOCK, self._tokens / max(self._prompts, _PROMPTS_TO_JUDGE_BY)
        while size < _LARGEST_BLOCK and (tokens > size * _MOST_BLOCKS or usual > 2 * size * _USUAL_BLOCKS):
            size *= 2
        return size

    def _block_ids(self, request: Request, size: int) -> bytes:
        # Engines keep separate caches for each adapter and salt.
        running, ids = self._hash(repr((request.target_model, request.cache_salt))), []
        prompt = memoryview(request.prompt)[: size * _MOST_BLOCKS]
        for end in range(size, len(prompt) + 1, size):
            running.update(prompt[end - size : end])
            ids.append(running.digest())
        return b"".join(ids)

    def _hash(self, text: str) -> blake2b:
        return blake2b(text.encode(errors="replace"), key=self._key, digest_size=ID_BYTES)


class Recorder:
    """Serves the polls, for one recording at a time. Between recordings, requests pay nothing for it."""

    def __init__(self, director: Director) -> None:
        self._director = director
        self._recording: Recording | None = None
        self._timer: asyncio.TimerHandle | None = None

    async def poll(self, call: web.Request) -> web.Response:
        try:
            poll = msgspec.json.decode(await call.read(), type=Poll)
        except (ValueError, RecursionError):
            raise web.HTTPBadRequest(text="this route is for `epp record`") from None
        if not poll.recording:
            if self._recording is not None:
                wait = f"if its command has gone, it ends within {ABANDONED_AFTER_SECONDS:.0f} s"
                raise web.HTTPConflict(text=f"another recording is under way; {wait}")
            self._recording = Recording(self._director)
            self._director.observers.append(self._recording)
        elif self._recording is None or self._recording.id != poll.recording:
            raise web.HTTPGone(text="the recording has ended; the picker restarted, or this is another replica")
        batch = self._recording.take()
        self._recording.is_draining = poll.phase == "drain"
        if self._timer is not None:
            self._timer.cancel()
        if poll.phase == "stop":
            self._stop()
        else:
            self._timer = asyncio.get_running_loop().call_later(ABANDONED_AFTER_SECONDS, self._stop)
        return web.Response(body=msgspec.json.encode(batch), content_type="application/json")

    def _stop(self) -> None:
        if self._recording is not None:
            self._director.observers.remove(self._recording)
            self._recording = None


def _names_a_session(header: str) -> bool:
    return header.endswith(("session-id", "session_id")) or header == "x-session-affinity"
