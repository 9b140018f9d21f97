"""Listens, and stops in good order."""

import asyncio
import socket

from epp.extproc.direct.connection import Bounds, Connection
from epp.extproc.transport import KEEPALIVE_SECONDS, Listener, Server, cannot_listen

_TCP_OPTIONS = {
    "TCP_NODELAY": 1,
    "TCP_KEEPIDLE": KEEPALIVE_SECONDS,
    "TCP_KEEPINTVL": 5,
    "TCP_KEEPCNT": 4,
    # No probe is sent while a reply is unacknowledged, and Linux would send that again for a quarter of an hour.
    "TCP_USER_TIMEOUT": (KEEPALIVE_SECONDS + 20) * 1000,
}


async def serve(listener: Listener, bounds: Bounds | None = None) -> Server:
    server = _Server()
    await server.start(listener, bounds or Bounds())
    return server


class _Server:
    _acceptor: asyncio.Server

    def __init__(self) -> None:
        self._connections: set[Connection] = set()
        self._stopping = False

    async def start(self, listener: Listener, bounds: Bounds) -> None:
        try:
            bound = _bind(listener.host, listener.port)
        except OSError:
            raise cannot_listen(listener) from None
        self._acceptor = await asyncio.get_running_loop().create_server(
            lambda: Connection(listener, bounds, self._opened),
            sock=bound,
            backlog=socket.SOMAXCONN,
            ssl=None if listener.tls is None else listener.tls.server_context(),
        )

    async def stop(self, grace: float) -> None:
        self._stopping = True
        self._acceptor.close()
        for connection in self._connections:
            connection.go_away()
        await self._all_lost(grace)
        for connection in list(self._connections):
            connection.abort()
        await self._all_lost(None)

    def _opened(self, connection: Connection) -> None:
        if self._stopping:  # Its handshake was under way.
            connection.abort()
        self._connections.add(connection)
        connection.lost.add_done_callback(lambda _: self._connections.discard(connection))

    async def _all_lost(self, seconds: float | None) -> None:
        if self._connections:
            await asyncio.wait([connection.lost for connection in self._connections], timeout=seconds)


def _bind(host: str, port: int) -> socket.socket:
    """`::` is every address, of whichever families the machine has."""
    if host != "::":
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        bound = socket.create_server(address, family=family)
    elif socket.has_dualstack_ipv6():
        bound = socket.create_server((host, port), family=socket.AF_INET6, dualstack_ipv6=True)
    else:
        bound = socket.create_server(("0.0.0.0", port))
    # Connections inherit these. Without them, the requests of a gateway whose node died would stay booked for ever.
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_OPTIONS.items():
        if hasattr(socket, name):
            bound.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return bound
