"""The work that a request puts on one endpoint, and how that work ends."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from epp.api.endpoint import Endpoint


class Stage(StrEnum):
    """What a profile's pick does for a request."""

    SERVE = "serve"
    """It receives the request and writes the answer."""
    PREFILL = "prefill"
    """It computes the prompt for the serving endpoint."""
    ENCODE = "encode"
    """It encodes the prompt's images, audio or video."""
    NONE = "none"
    """It does no work. The pick is only named, in a header for example."""


class Outcome(StrEnum):
    """How an exchange, or one placement of it, ended."""

    SUCCEEDED = "succeeded"
    CLIENT_ERROR = "client-error"
    """The server refused the request, with a 4xx status or the like in gRPC."""
    SERVER_ERROR = "server-error"
    """A 5xx status, the like in gRPC, or an error event at the start of a stream."""
    ABORTED = "aborted"
    """The client left or the connection broke, with no error from the server."""
    REFUSED = "refused"
    """The picker or the gateway answered in the server's place, which says nothing about the endpoint."""
    FELL_BACK = "fell-back"
    """Of a placement only: the gateway could not reach the endpoint, and used another."""


@dataclass(eq=False, slots=True)
class Placement:
    """One stage of one request on one endpoint. It can own `Slot` values."""

    endpoint: Endpoint
    stage: Stage
    profile: str = ""
    """The profile that picked it."""
    placed_at: float = 0.0
    """On the `Context.now` clock."""
    _slots: dict[Any, Any] = field(default_factory=dict, repr=False)
