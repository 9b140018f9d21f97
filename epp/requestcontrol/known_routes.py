"""Keeps from the model servers what a Go picker with the same list of parsers would."""

from epp.api.errors import Reject
from epp.api.request import Request
from epp.api.roles import Validator

_MANAGEMENT = ("adapter-load", "adapter-unload", "repository-load", "repository-unload")


class KnownRoutesOnly(Validator):
    """Refuses loads and unloads, and any request with a body on a route that no parser knows."""

    def validate(self, request: Request) -> None:
        if request.operation in _MANAGEMENT or (request.body and not request.protocol):
            raise Reject("the config's parsers leave out this route; add passthrough-parser to requestHandler.parsers")
