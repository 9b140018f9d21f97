"""Puts one question to many pods."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

import epp
from epp.experimental import Health, Limits
from epp.plugins.models.holders import allowed_for
from epp.plugins.parsers.grpc_messages import open_message
from epp.plugins.parsers.json_api import plain_body
from epp.plugins.responder.calls import Caller, Reply

Question = Callable[[epp.Endpoint], Awaitable[Reply]]

AT_ONCE = 32
STARTS_A_ROUND = 8
_SMALL_BYTES = 1 << 20
_ALIKE = 4
"""How many to ask among pods that have the same engine and models. More than one, in case one fails."""


class Turnstile:
    """Lets a few through in each round of the event loop, so that a flood of calls to pods holds up no pick.

    It limits starts and not open calls, or a pod that hangs would take every place.
    """

    def __init__(self) -> None:
        self._places = asyncio.Semaphore(STARTS_A_ROUND)

    async def enter(self) -> None:
        async with self._places:
            await asyncio.sleep(0)


@dataclass(slots=True)
class Survey:
    """The calls made for one request. They share a deadline, on the event loop's clock."""

    request: epp.Request
    context: epp.Context
    caller: Caller
    deadline: float
    turnstile: Turnstile

    @property
    def endpoints(self) -> Sequence[epp.Endpoint]:
        return allowed_for(self.request, self.context.endpoints)

    def body(self) -> bytes:
        """The client's body or gRPC message, not compressed. This work cannot pause, so it inflates only a little."""
        request = self.request
        if request.is_grpc:
            data, start = open_message(request, Limits(inflated_bytes=_SMALL_BYTES))
            return data[start:]
        return plain_body(request, _SMALL_BYTES)

    def small_body(self) -> bytes:
        """The same, for a call that carries no files."""
        if len(self.request.body) > _SMALL_BYTES:
            raise epp.Reject(f"the body of this call is larger than the limit of {_SMALL_BYTES} bytes", 413)
        return self.body()

    async def ask(self, endpoint: epp.Endpoint, route: str, body: bytes | None = None) -> Reply:
        await self.turnstile.enter()
        return await self.caller.call(endpoint, route, body, self.deadline)

    def check_credentials(self, endpoint: epp.Endpoint) -> Awaitable[Reply]:
        """For a server that has no route for the question. What the picker has scraped is told only if this passes."""
        return self.ask(endpoint, "ServerLive" if self.request.is_grpc else "/v2/health/live")


def representatives(endpoints: Sequence[epp.Endpoint]) -> list[epp.Endpoint]:
    """A few of each set of pods that are alike, and every pod whose models are unknown. The healthiest come first."""
    chosen, counts = [], Counter[Hashable]()
    for endpoint in healthiest_first(endpoints):
        if endpoint.models is not None:
            kind = (endpoint.engine, frozenset((name, info.versions) for name, info in endpoint.models.items()))
            counts[kind] += 1
            if counts[kind] > (1 if endpoint.health is Health.EJECTED else _ALIKE):
                continue
        chosen.append(endpoint)
    return chosen


def healthiest_first(endpoints: Sequence[epp.Endpoint]) -> list[epp.Endpoint]:
    return sorted(endpoints, key=lambda endpoint: (endpoint.health, endpoint.models is None))


@contextlib.asynccontextmanager
async def as_answered(
    question: Question, endpoints: Iterable[epp.Endpoint], at_once: int
) -> AsyncIterator[AsyncIterator[Reply]]:
    """Asks the pods in order, some at a time. Leaving the block cancels the calls that are still open."""
    waiting = iter(endpoints)
    running: set[asyncio.Future[Reply]] = set()

    async def answers() -> AsyncIterator[Reply]:
        while True:
            running.update(asyncio.ensure_future(question(each)) for each in islice(waiting, at_once - len(running)))
            if not running:
                return
            done = (await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED))[0].pop()
            running.remove(done)
            yield done.result()

    try:
        yield answers()
    finally:
        for call in running:
            call.cancel()


async def ask_all(question: Question, endpoints: Iterable[epp.Endpoint], at_once: int = AT_ONCE) -> list[Reply]:
    """The replies, in the order of the pods' names. A client with a bad key cannot make it ask a whole large pool."""
    replies: list[Reply] = []
    async with as_answered(question, endpoints, at_once) as answers:
        async for reply in answers:
            replies.append(reply)
            if len(replies) == 2 * AT_ONCE and all(each.refused for each in replies):
                break
    return sorted(replies, key=lambda reply: reply.endpoint.name)


def first_refusal(replies: Iterable[Reply]) -> Reply | None:
    return next((reply for reply in replies if reply.refused), None)


def give_refusal(request: epp.Request, replies: Sequence[Reply]) -> None:
    """If every pod refused, the request is left to go to one: the gateway may add credentials after the picker."""
    if (refusal := first_refusal(replies)) and not all(reply.refused for reply in replies):
        refusal.give_to(request)
