"""The metrics port, and the observers that feed it."""

import asyncio
import contextlib
import logging
import ssl
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial

from aiohttp import web
from aiohttp.http import HttpProcessingError

from epp.api.diagnostics import describe_error
from epp.api.errors import SetupError
from epp.requestcontrol.director import Director
from epp.telemetry import request_log
from epp.telemetry.access import Authorize, token_check
from epp.telemetry.explanations import Explanations
from epp.telemetry.exposition import CONTENT_TYPE, Exposition
from epp.telemetry.history import History
from epp.telemetry.pool import declare_info, declare_pool_gauges
from epp.telemetry.requests import RequestMetrics, SchedulerMetrics
from epp.telemetry.status import describe_pool
from epp.telemetry.tracing import start_tracing


def _without_quotes(record: logging.LogRecord) -> bool:
    """aiohttp's reports quote what the client sent, which may be a token. A malformed request is not worth a line."""
    error = record.exc_info[1] if record.exc_info else None
    record.exc_info = None
    if error is not None:
        vars(record).update(describe_error(error))
    return not isinstance(error, HttpProcessingError | ConnectionError)


_SERVER_LOG = logging.getLogger(__name__)
_SERVER_LOG.addFilter(_without_quotes)


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    host: str
    """Empty for every address."""
    port: int
    auth: bool | None = None
    """Whether to check bearer tokens. None checks them wherever that can be done."""
    authorize: Authorize | None = None
    tls: ssl.SSLContext | None = None
    tracing: bool = False

    def __post_init__(self) -> None:
        if self.auth and self.authorize is None:
            raise SetupError(
                "--metrics-endpoint-auth checks tokens with Kubernetes, which is not in use; "
                "drop the flag, or guard the port with --metrics-cert-dir and --metrics-client-ca-file"
            )


@contextlib.asynccontextmanager
async def serve(director: Director, settings: Settings) -> AsyncIterator[None]:
    """Enter it before the first request, so that every exchange is observed from its start."""
    authorize = None if settings.auth is False else settings.authorize
    metrics = director.context.metrics
    declare_info(metrics)
    declare_pool_gauges(metrics, director.pool)
    history = History(director.pool, director.context.now)
    director.observers += [RequestMetrics(metrics), SchedulerMetrics(metrics, director.pool), history]
    if request_log.is_on():
        director.observers.append(request_log.RequestLog())

    app = web.Application(
        middlewares=[token_check(authorize)] if authorize else [], client_max_size=director.context.limits.body_bytes
    )
    explanations = Explanations(director, history)
    app.router.add_get("/metrics", partial(_metrics_page, Exposition(metrics)), allow_head=False)
    app.router.add_get("/status", partial(_status_page, director))
    app.router.add_get("/explain", explanations.past)
    app.router.add_post("/explain", explanations.dry_run)

    async with contextlib.AsyncExitStack() as cleanup:
        if settings.tracing and (tracing := start_tracing(director.context.now)) is not None:
            director.observers.append(tracing)
            cleanup.callback(tracing.close)
        runner = web.AppRunner(app, access_log=None, logger=_SERVER_LOG, handler_cancellation=True, shutdown_timeout=1)
        await runner.setup()
        cleanup.push_async_callback(runner.cleanup)
        try:
            await web.TCPSite(runner, settings.host or None, settings.port, ssl_context=settings.tls).start()
        except OSError as error:
            raise SetupError(f"cannot listen on port {settings.port} ({error.strerror}); see --metrics-port") from None
        yield


async def _status_page(director: Director, _: web.Request) -> web.Response:
    return web.json_response(describe_pool(director))


async def _metrics_page(exposition: Exposition, request: web.Request) -> web.StreamResponse:
    response = web.StreamResponse(headers={"content-type": CONTENT_TYPE})
    await response.prepare(request)
    pending = bytearray()
    for piece in exposition.pieces():
        pending += piece
        if len(pending) >= 1 << 16:
            await response.write(bytes(pending))
            pending.clear()
        await asyncio.sleep(0)  # Requests go first, however long the page.
    await response.write_eof(bytes(pending))
    return response
