"""Where a request went, and what came back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from epp.api.endpoint import Endpoint
from epp.api.headers import HeaderEditing
from epp.api.placement import Outcome, Stage

_GRPC_SERVER_ERRORS = (2, 4, 13, 14, 15)


@dataclass(slots=True)
class SchedulingResult:
    """Where a request goes."""

    primary: str
    """The profile whose picks receive the request."""
    picks: Mapping[str, Sequence[Endpoint]]
    """Best first, for every profile that ran and picked something."""
    stages: Mapping[str, Stage] = field(default_factory=dict)
    """Experimental: the stage of every profile that ran, whether or not it picked something."""
    addresses: list[str] = field(init=False)
    """The destination and its fallbacks, as the proxy will get them. A PreRequest plugin may change them."""

    def __post_init__(self) -> None:
        self.addresses = [endpoint.address for endpoint in self.picks[self.primary]]

    @property
    def endpoint(self) -> Endpoint:
        """The primary profile's first pick."""
        return self.picks[self.primary][0]


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    """The token counts that a server reported. None means that it did not report one."""

    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None


@dataclass(eq=False, slots=True, kw_only=True, repr=False)
class Response(HeaderEditing):
    """A response, filled in as it passes. Times are on the `Context.now` clock, and None until they happen.

    With response bodies off there are no chunks, so `first_chunk_at`, `usage`, `chunks` and `size` stay empty.
    """

    result: SchedulingResult
    """The picks that were booked."""
    endpoint: Endpoint
    """The pick, until the proxy says that a fallback served the request."""
    served_address: str = ""
    """As the proxy reported it, if it did."""
    status: int = 0
    """The HTTP status; 0 if no response came."""
    grpc_status: int | None = None
    """For a gRPC call, once it is known."""
    headers: dict[str, str] = field(default_factory=dict)
    """Names are lower case. Change them with `set_header` and `remove_header`."""
    usage: Usage | None = None
    """Token counts, if the server sent them. `Plugin.needs_usage` makes sure that it is asked to."""
    chunks: int = 0
    """The pieces of the body so far."""
    size: int = 0
    """The bytes of the body so far."""
    routed_at: float = 0.0
    """When the endpoint was picked."""
    headers_at: float | None = None
    """When the response headers came."""
    first_chunk_at: float | None = None
    """When the body began."""
    ended_at: float | None = None
    """When the exchange ended, however it did."""
    aborted: bool = False
    """The exchange is known to have stopped early. With bodies off, a disconnect after the headers does not show."""
    refused: bool = False
    """The picker or the gateway answered the client itself after the pick, which says nothing about the endpoint."""
    error_event: bool = False
    """Experimental: an event stream opened with an error, whatever its status."""
    _header_changes: dict[str, str | None] = field(default_factory=dict)

    @property
    def outcome(self) -> Outcome:
        """Experimental: how the exchange ended or, from the response headers on, how it stands so far."""
        if self.refused:
            return Outcome.REFUSED
        if self.status >= 500 or self.error_event or self.grpc_status in _GRPC_SERVER_ERRORS:
            return Outcome.SERVER_ERROR
        if self.status >= 400 or self.grpc_status:
            return Outcome.CLIENT_ERROR
        return Outcome.ABORTED if self.aborted or not self.status else Outcome.SUCCEEDED

    @property
    def is_event_stream(self) -> bool:
        """Whether the body is a stream of server-sent events."""
        return "text/event-stream" in self.headers.get("content-type", "")
