"""The picker's own calls to pods on a client's behalf, in that client's protocol and with its headers."""

import asyncio
import contextlib
import json
import ssl
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, Protocol

import aiohttp
import grpc
from yarl import URL

import epp
from epp.experimental import Answer
from epp.plugins.parsers.grpc_messages import framed
from epp.plugins.parsers.oip.torchserve import service_of

NO_ANSWER = 0

_CONNECT_SECONDS = 2.0
_MAX_CAUSE_LENGTH = 200
_NOT_PASSED_ON = (":", "x-envoy-", "grpc-", "content-", "accept-encoding", "if-", "range", "expect", "user-agent")
_PASSED_BACK = ("access-control-", "vary", "www-authenticate")
_HOP_BY_HOP = frozenset({"connection", "host", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"})
_HTTP_STATUS_OF = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.UNAUTHENTICATED: 401,
    grpc.StatusCode.PERMISSION_DENIED: 403,
    grpc.StatusCode.NOT_FOUND: 404,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 429,
    grpc.StatusCode.UNIMPLEMENTED: 501,
    grpc.StatusCode.UNAVAILABLE: 503,
}


@dataclass(frozen=True, slots=True)
class Reply:
    """What one pod said. A gRPC status is given as the like HTTP status, and its message as the body."""

    endpoint: epp.Endpoint
    status: int
    body: bytes = b""
    content_type: str = "application/json"
    refused: bool = False
    """The server would not take the client's credentials."""

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    @property
    def lacks_route(self) -> bool:
        return self.status in (404, 405, 501)

    @property
    def cause(self) -> str:
        """The server's words for a failure."""
        found: Any = self.body[: 16 * _MAX_CAUSE_LENGTH].decode(errors="replace")
        with contextlib.suppress(ValueError, RecursionError):
            found = json.loads(found)
        for key in ("error", "detail", "message"):
            found = found.get(key, found) if isinstance(found, dict) else found
        return str(found)[:_MAX_CAUSE_LENGTH] or f"status {self.status}"

    def give_to(self, request: epp.Request) -> NoReturn:
        """Makes this the client's answer."""
        if not request.is_grpc:
            raise Answer(self.body, self.status, headers={"content-type": self.content_type})
        raise Answer(framed(self.body)) if self.ok else epp.Reject(self.cause, self.status)


class Caller(Protocol):
    async def call(self, endpoint: epp.Endpoint, route: str, body: bytes | None, deadline: float) -> Reply:
        """`route` is a path or a gRPC method, and a REST call with no body is a GET. A failure is a reply too."""


@dataclass(frozen=True, slots=True)
class Access:
    """How to reach the pods' serving port."""

    max_bytes: int
    tls: ssl.SSLContext | None = None
    roots: bytes | None = None

    @classmethod
    def over_tls(cls, max_bytes: int, ca_cert_path: str) -> "Access":
        context = ssl.create_default_context(cafile=ca_cert_path or None)
        return cls(max_bytes, context, Path(ca_cert_path).read_bytes() if ca_cert_path else None)

    @contextlib.asynccontextmanager
    async def caller(self, request: epp.Request) -> AsyncIterator[Caller]:
        """Connections are not kept, so nothing of one client's call can reach another's.

        An `Answer` raised in the block gets the pods' CORS headers, without which a browser could not read it.
        """
        headers = {
            name: value
            for name, value in request.headers.items()
            if not (name.startswith(_NOT_PASSED_ON) or name in _HOP_BY_HOP)
        }
        if request.is_grpc:
            yield _GrpcCaller(self, headers)
            return
        async with aiohttp.ClientSession(
            headers=headers | {"accept-encoding": "identity", "user-agent": "epp"},
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
        ) as session:
            caller = _RestCaller(self, session, "".join(request.headers.get(":path", "").partition("?")[1:]))
            try:
                yield caller
            except Answer as answer:
                answer.headers.update(caller.passed_back or ())
                raise


@dataclass(slots=True)
class _RestCaller:
    access: Access
    session: aiohttp.ClientSession
    query: str
    """The client's, with its question mark. It may hold a key."""
    passed_back: set[tuple[str, str]] | None = None
    """The headers for the client on which all the pods agree that have served or refused it."""

    async def call(self, endpoint: epp.Endpoint, route: str, body: bytes | None, deadline: float) -> Reply:
        access, content = self.access, bytearray()
        try:
            async with (
                asyncio.timeout_at(deadline),
                self.session.request(
                    "GET" if body is None else "POST",
                    URL(f"{'https' if access.tls else 'http'}://{endpoint.address}{route}{self.query}", encoded=True),
                    data=body,
                    headers=None if body is None else {"content-type": "application/json"},
                    ssl=access.tls or True,
                    allow_redirects=False,
                ) as response,
            ):
                async for chunk in response.content.iter_any():
                    content += chunk
                    if len(content) > access.max_bytes:
                        return Reply(endpoint, NO_ANSWER, b"its answer is too long")
        except TimeoutError:
            return Reply(endpoint, NO_ANSWER, b"no answer in time")
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, ValueError) as error:
            return Reply(endpoint, NO_ANSWER, f"no answer ({type(error).__name__})".encode())
        status = response.status
        # TorchServe answers a bad token with 400, and Triton a missing key with 403.
        refused = status in (401, 403) or (status == 400 and endpoint.traits.torchserve_api)
        if refused or response.ok:
            found = {(k.lower(), v) for k, v in response.headers.items() if k.lower().startswith(_PASSED_BACK)}
            self.passed_back = found if self.passed_back is None else self.passed_back & found
        return Reply(endpoint, status, bytes(content), response.headers.get("content-type", "text/plain"), refused)


@dataclass(frozen=True, slots=True)
class _GrpcCaller:
    access: Access
    headers: dict[str, str]

    async def call(self, endpoint: epp.Endpoint, route: str, body: bytes | None, deadline: float) -> Reply:
        metadata = tuple(item for item in self.headers.items() if _is_text_metadata(*item))
        try:
            async with asyncio.timeout_at(deadline), self._channel(endpoint) as channel:
                method: Any = channel.unary_unary(service_of(endpoint) + route)
                return Reply(endpoint, 200, await method(body or b"", metadata=metadata))
        except TimeoutError:
            return Reply(endpoint, NO_ANSWER, b"no answer in time")
        except grpc.aio.AioRpcError as error:
            status, details = _HTTP_STATUS_OF.get(error.code(), 500), error.details() or ""
            if status == 503 and "failed to connect" in details:  # The rest of the message is the pod's address.
                return Reply(endpoint, NO_ANSWER, b"no connection")
            # Triton refuses a missing key as UNAVAILABLE.
            refused = status in (401, 403) or (status == 503 and "protocol is restricted" in details)
            return Reply(endpoint, status, details.encode(), refused=refused)

    def _channel(self, endpoint: epp.Endpoint) -> grpc.aio.Channel:
        options = [
            ("grpc.enable_http_proxy", 0),
            ("grpc.use_local_subchannel_pool", 1),  # Or one failure would hold up later calls for its back-off.
            ("grpc.max_receive_message_length", self.access.max_bytes),
        ]
        if self.access.tls is None:
            return grpc.aio.insecure_channel(endpoint.address, options)
        return grpc.aio.secure_channel(endpoint.address, grpc.ssl_channel_credentials(self.access.roots), options)


def _is_text_metadata(name: str, value: str) -> bool:
    legal_name = name.replace("-", "").replace("_", "").replace(".", "").isalnum() and not name.endswith("-bin")
    return legal_name and value.isascii() and value.isprintable()
