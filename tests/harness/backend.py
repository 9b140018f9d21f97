"""A stand-in model server whose behaviour a test controls. It runs in the test's own event loop."""

import asyncio
import hashlib
import json

from aiohttp import web

from tests.harness.processes import free_port


async def converse(request):
    """A handler that accepts a WebSocket, says which model it was asked for, and then repeats what it hears."""
    socket = web.WebSocketResponse()
    await socket.prepare(request)
    await socket.send_str("session.created" + "".join(f" for {model}" for model in request.query.getall("model", ())))
    async for message in socket:
        await socket.send_str(message.data)
    return socket


class Backend:
    """Answers any path with what it received: `served_by`, `path`, `headers`, `sha256`, `size` and `model`.

    With the request header `x-hold: headers` it waits for `release` before it answers. With `x-hold: stream` it
    sends one event, waits, and sends the rest. Set `handler` to answer otherwise, and `metrics` to serve a page.
    """

    def __init__(self, host="127.0.0.1", port=None):
        self.host, self.port = host, port or free_port(host)
        self.address = f"{host}:{self.port}"
        self.received = 0
        self.active = self.most_active = 0
        self.release = asyncio.Event()
        self.handler = None
        self.metrics = None
        """Text, or an async function of the request."""

    async def __aenter__(self):
        app = web.Application(client_max_size=1 << 30)
        app.router.add_get("/metrics", self._serve_metrics)
        app.router.add_route("*", "/{path:.*}", self._serve)
        self._runner = web.AppRunner(
            app, handler_cancellation=True, shutdown_timeout=0.1, access_log=None, auto_decompress=False
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, self.host, self.port, backlog=2048).start()
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def _serve_metrics(self, request):
        if callable(self.metrics):
            return await self.metrics(request)
        return web.Response(status=404) if self.metrics is None else web.Response(text=self.metrics)

    async def _serve(self, request):
        if "x-request-id" not in request.headers:  # The picker's own probe, not a client's request.
            return web.Response(status=404)
        self.received += 1
        self.active += 1
        self.most_active = max(self.most_active, self.active)
        try:
            return await (self.handler or self.echo)(request)
        finally:
            self.active -= 1

    async def echo(self, request):
        body = await request.read()
        try:
            model = json.loads(body)["model"]
        except (ValueError, LookupError, TypeError, RecursionError):
            model = None
        answer = {
            "model": model,
            "served_by": self.address,
            "path": request.raw_path,
            "headers": {name.lower(): value for name, value in request.headers.items()},
            "sha256": hashlib.sha256(body).hexdigest(),
            "size": len(body),
            "usage": {"prompt_tokens": 7, "completion_tokens": 3},
        }
        hold = request.headers.get("x-hold")
        if hold == "headers":
            await self.release.wait()
        if hold != "stream":
            return web.json_response(answer)
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b'data: {"served_by": "%b"}\n\n' % self.address.encode())
        await self.release.wait()
        await response.write(b"data: %b\n\ndata: [DONE]\n\n" % json.dumps(answer).encode())
        return response
