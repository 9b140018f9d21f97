"""The metrics port: Prometheus's page, and what `epp status` and `epp explain` read."""

import asyncio
import contextlib
import logging
import ssl
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from functools import partial

from aiohttp import web
from aiohttp.http import HttpProcessingError

from epp.api.diagnostics import describe_error
from epp.api.errors import SetupError
from epp.telemetry.access import Authorize, token_check
from epp.telemetry.explanations import Explanations
from epp.telemetry.exposition import CONTENT_TYPE, Exposition
from epp.telemetry.observers import Telemetry
from epp.telemetry.plugin_state import describe_plugins
from epp.telemetry.recording import Recorder
from epp.telemetry.status import describe_pool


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

    def __post_init__(self) -> None:
        if self.auth and self.authorize is None:
            raise SetupError(
                "--metrics-endpoint-auth checks tokens with Kubernetes, which is not in use; "
                "drop the flag, or guard the port with --metrics-cert-dir and --metrics-client-ca-file"
            )


@contextlib.asynccontextmanager
async def serve(telemetry: Telemetry, settings: Settings) -> AsyncIterator[None]:
    director, authorize = telemetry.director, None if settings.auth is False else settings.authorize
    app = web.Application(
        middlewares=[token_check(authorize)] if authorize else [], client_max_size=director.context.limits.body_bytes
    )
    explanations = Explanations(director, telemetry.history)
    app.router.add_get("/metrics", partial(_metrics_page, Exposition(director.context.metrics)), allow_head=False)
    app.router.add_get("/status", partial(_json_page, partial(describe_pool, telemetry)))
    app.router.add_get("/debug/plugins/state", partial(_json_page, partial(describe_plugins, director)))
    app.router.add_get("/explain", explanations.past)
    app.router.add_post("/explain", explanations.dry_run)
    app.router.add_post("/record", Recorder(director).poll)

    runner = web.AppRunner(app, access_log=None, logger=_SERVER_LOG, handler_cancellation=True, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, settings.host or None, settings.port, ssl_context=settings.tls).start()
        except OSError as error:
            raise SetupError(f"cannot listen on port {settings.port} ({error.strerror}); see --metrics-port") from None
        yield
    finally:
        await runner.cleanup()


async def _json_page(describe: Callable[[], object], _: web.Request) -> web.Response:
    return web.json_response(describe())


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
