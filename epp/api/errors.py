"""The exceptions with which plugins end or hold a request, and those that name an operator's or author's mistake."""

import json
from collections.abc import Mapping
from typing import Any


class Reject(Exception):
    """Refuses one request. The client gets `message` in its own protocol's error format.

    `reason` goes out as the `x-llm-d-request-dropped-reason` header, and `retry_after` (seconds) as `Retry-After`.
    """

    def __init__(self, message: str, status: int = 400, *, reason: str = "", retry_after: int | None = None) -> None:
        if not 400 <= status <= 599:
            raise ValueError(f"a refusal needs a 4xx or 5xx status, not {status}")
        super().__init__(message)
        self.message = str(message)
        self.status = status
        self.reason = reason
        self.retry_after = retry_after


class Answer(Reject):
    """Answers one request in the server's place, from any hook that may raise `Reject`. It is not counted as an error.

    `body` is bytes, or a value to send as JSON. The content type is JSON unless `headers` give another.
    For a gRPC call it is the response message with its five-byte prefix, and `request.can_be_answered` must hold.
    """

    def __init__(self, body: Any, status: int = 200, *, headers: Mapping[str, str] | None = None) -> None:
        if not 200 <= status <= 599:
            raise ValueError(f"an answer needs a status from 200 to 599, not {status}")
        super().__init__("a plugin answered the request")
        self.status = status
        self.body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.headers = {"content-type": "application/json"} | {k.lower(): v for k, v in (headers or {}).items()}


class NotNow(Reject):
    """Holds one request in the queue, from a screener, an admitter, a filter or a picker.

    The request keeps its place while others pass it. It is planned again when the pool changes, and after `retry_in`
    seconds at the latest. Without flow control the client gets 429.
    """

    def __init__(self, message: str = "no endpoint has room for this request", *, retry_in: float | None = None):
        super().__init__(message, 429, reason="rejected-saturated", retry_after=1)
        self.retry_in = retry_in


class BadResult(Exception):
    """A hook returned something that its role does not allow."""


class SetupError(Exception):
    """A fault that the operator must mend. It is printed as it is, with no traceback, so it says what to do."""


def busy(message: str) -> Reject:
    return Reject(message, 429, reason="rejected-saturated", retry_after=1)


def no_endpoints(message: str) -> Reject:
    return Reject(message, 503, reason="rejected-no-endpoints", retry_after=1)
