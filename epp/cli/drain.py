"""How the picker stops serving without losing requests.

A gateway hears late that a picker is going, and does not retry a refused stream. So a drain first serves on for a
while, and only then turns new streams away and waits for the open ones.
"""

import asyncio
import contextlib
import logging
import os

from epp.extproc.processor import Processor
from epp.extproc.transport import Server

log = logging.getLogger(__name__)

QUIET_SECONDS = 0.5
LINGER_SECONDS = 5.0
_UNTIL_KILLED_SECONDS = 7 * 24 * 3600


async def drain(server: Server, processor: Processor, timeout_seconds: float) -> None:
    log.info("draining", extra={"open_requests": len(processor.streams)})
    if os.environ.get("KUBERNETES_SERVICE_HOST"):
        await _drain_in_pod(server, processor, timeout_seconds)
    else:
        await _drain_within(server, processor, timeout_seconds)


async def _drain_in_pod(server: Server, processor: Processor, seconds: float) -> None:
    """Serves new requests for `seconds`, as the Go picker does. The pod's grace period bounds the rest."""
    await asyncio.sleep(seconds)
    director = processor.director
    if director.queue is not None and not director.pool.endpoints:
        director.queue.close()
    await server.stop(_UNTIL_KILLED_SECONDS)


async def _drain_within(server: Server, processor: Processor, seconds: float) -> None:
    """Ends as soon as it is idle, and after `seconds` at the latest, since nothing else will end it."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + seconds
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(min(LINGER_SECONDS, seconds / 3)):
            await processor.quiet_for(QUIET_SECONDS)
    director = processor.director
    if director.queue is not None:
        # A queued request may still get its turn, but not so late that it could not finish.
        patience = (deadline - loop.time()) * 2 / 3 if director.pool.endpoints else 0
        loop.call_later(patience, director.queue.close)
    await server.stop(max(0, deadline - loop.time()))
