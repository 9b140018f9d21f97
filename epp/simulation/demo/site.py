"""What the demo's simulated servers share."""

from aiohttp import web


class Site:
    """An HTTP server that runs inside an `async with`, which gives its address."""

    def __init__(self, host: str, port: int, *routes: web.RouteDef) -> None:
        self._host, self._port = host, port
        app = web.Application(client_max_size=16 << 20)
        app.add_routes(routes)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)

    async def __aenter__(self) -> str:
        await self._runner.setup()
        await web.TCPSite(self._runner, self._host, self._port).start()
        return f"{self._host}:{self._runner.addresses[0][1]}"

    async def __aexit__(self, *_: object) -> None:
        await self._runner.cleanup()
