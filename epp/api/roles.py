"""The stable roles, in the order in which a request meets them. Hooks run on the event loop: they must not block."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar

from epp.api.endpoint import Endpoint
from epp.api.placement import Stage
from epp.api.plugin import Plugin
from epp.api.request import Request
from epp.api.response import Response, SchedulingResult


class Validator(Plugin):
    """Checks or edits a request before it waits. A crash is a 500."""

    @abstractmethod
    def validate(self, request: Request) -> None:
        """Raises `Reject` to refuse the request, before it is queued. It sees requests of every protocol."""


class ProfileHandler(Plugin):
    """Decides which scheduling profiles run for a request. A crash is a 500."""

    @abstractmethod
    def schedule(self, request: Request, run: Callable[[str], Sequence[Endpoint]]) -> str:
        """Runs profiles by name, and returns the name of the primary one. `run` gives a profile's picks, if any."""

    def stage_of(self, profile: str) -> Stage | None:
        """What this profile's pick does when it is not the primary one. It is asked once, at start-up.

        With None the picker guesses: a profile with `encode` in its name encodes, and any other prefills.
        """
        return None


class Filter(Plugin):
    """Narrows a profile's endpoints. A crash is a 500."""

    drops_busy_endpoints: ClassVar[bool] = False
    """If a filter leaves nothing, the client gets 429 when this is true, and otherwise 503."""

    @abstractmethod
    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        """Returns the endpoints to keep."""


class Scorer(Plugin):
    """Ranks a profile's endpoints. One that crashes is skipped."""

    @abstractmethod
    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[float]:
        """Returns one score for each endpoint, from 0 (worst) to 1. Others are clamped."""


class Picker(Plugin):
    """Chooses among a profile's scored endpoints. A crash is a 500."""

    @abstractmethod
    def pick(self, request: Request, endpoints: Sequence[Endpoint], scores: Sequence[float]) -> Sequence[Endpoint]:
        """Returns the destination, then any fallbacks. `scores` are the weighted totals."""


class PreRequest(Plugin):
    """Acts on a request once its endpoints are booked. A crash is a 500."""

    @abstractmethod
    def pre_request(self, request: Request, result: SchedulingResult) -> None:
        """Acts on the scheduling result, usually with `request.set_header`, just before the request is sent."""


class ResponseHeaders(Plugin):
    """Sees and edits a response's headers. One that crashes is skipped."""

    @abstractmethod
    def on_headers(self, request: Request, response: Response) -> None:
        """May call `response.set_header`."""


class ResponseChunk(Plugin):
    """Sees a response's body as it passes. One that crashes is skipped."""

    @abstractmethod
    def on_chunk(self, request: Request, response: Response, chunk: bytes) -> None:
        """Sees each piece of the response body. Having such a plugin keeps response bodies on."""


class ResponseComplete(Plugin):
    """Sees how a request ended. One that crashes is skipped."""

    @abstractmethod
    def on_complete(self, request: Request, response: Response) -> None:
        """Runs exactly once for each request that was given an endpoint, however it ended."""
