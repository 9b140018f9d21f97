"""Keeps from the model servers what a Go picker with the same list of parsers would."""

from epp.api.errors import Reject
from epp.api.request import Request
from epp.api.roles import Validator


class KnownRoutesOnly(Validator):
    """Refuses a request with a body that no parser knows, such as one to a server's administrative routes."""

    def validate(self, request: Request) -> None:
        if request.body and not request.protocol:
            raise Reject("no parser knows this route; to let it pass, add passthrough-parser to requestHandler.parsers")
