"""What every transport is given, and what it gives back."""

from dataclasses import dataclass, field
from typing import Protocol

from epp.api.endpoint import join_address
from epp.api.errors import SetupError
from epp.api.limits import MIB, Limits
from epp.extproc.budget import Budget
from epp.extproc.health import UnaryMethods
from epp.extproc.processor import Processor
from epp.extproc.tls import Tls

KEEPALIVE_SECONDS = 60
"""After this long a silence, a transport checks that the gateway is still there."""
STREAMS_A_CONNECTION = 900
"""Envoy closes a connection on which it has over 1,000 resets to send, as when a client with that many leaves."""
HEADER_BYTES = 9 * MIB
"""Envoy's tracing copies a client's `tracestate` and `baggage` to our call, and Envoy can be set to take 8 MiB."""
CONNECTION_AGE_SECONDS = 3
"""After this long a connection takes no new streams, and keeps its open ones.

A gateway that reaches the picker through a ClusterIP finds a new replica, and leaves an old one, only when it connects.
"""


@dataclass(frozen=True, kw_only=True)
class Listener:
    host: str
    port: int
    processor: Processor | None = None
    """None on the health port."""
    budget: Budget = field(default_factory=lambda: Budget(Limits()))
    """Where the transport counts what it holds."""
    unary: UnaryMethods = field(default_factory=dict)
    tls: Tls | None = None
    max_receive_bytes: int = 4 * MIB
    max_send_bytes: int | None = None


class Server(Protocol):
    async def stop(self, grace: float) -> None:
        """Sends GOAWAY, gives open streams `grace` seconds to end, then cancels the rest."""


def cannot_listen(listener: Listener) -> SetupError:
    address = join_address(listener.host, listener.port)
    return SetupError(f"cannot listen on {address}: choose a free port, or another --bind-address")
