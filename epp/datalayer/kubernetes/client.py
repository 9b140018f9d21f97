"""Calls to the API server, over plain dicts."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import aiohttp
import msgspec

from epp.api.diagnostics import drop_frames
from epp.api.errors import SetupError
from epp.datalayer.kubernetes.credentials import Credentials, Source

log = logging.getLogger(__name__)

Object = dict[str, Any]

CALL_SECONDS = 15.0
CREDENTIALS_SECONDS = 60.0
RELOGIN_SECONDS = 10.0
"""The least time between fresh logins, which may run a command, while the server keeps refusing them."""
MAX_RETRY_AFTER_SECONDS = 60


class ApiError(Exception):
    """A call that failed. `status` is 0 if no answer came."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(" ".join(message.split()))
        self.status = status

    @classmethod
    def from_reply(cls, status: int, body: bytes) -> Self:
        try:
            return cls(status, str(msgspec.json.decode(body)["message"]))
        except (msgspec.DecodeError, LookupError, TypeError):
            return cls(status, f"HTTP {status}")


@dataclass(frozen=True)
class Resource:
    group: str
    version: str
    plural: str
    namespace: str = ""
    by_version: bool = False
    """Whether messages name the version, since another one of this resource is watched too."""

    @property
    def path(self) -> str:
        root = f"/apis/{self.group}/{self.version}" if self.group else f"/api/{self.version}"
        return f"{root}/namespaces/{self.namespace}/{self.plural}" if self.namespace else f"{root}/{self.plural}"

    def __str__(self) -> str:
        return ".".join(filter(None, (self.plural, self.version if self.by_version else "", self.group)))

    def refusal(self, error: ApiError, verbs: str) -> str:
        """What the operator must do about a 401 or a 403. Empty for any other error."""
        if error.status == 401:
            return "the API server refused the picker's credentials; log in again, or renew the kubeconfig"
        if error.status == 403:
            role = f"a Role in namespace {self.namespace}" if self.namespace else "a ClusterRole"
            return f"permission is missing; bind {role} that allows {verbs} on {self} ({error})"
        return ""


class Client:
    """An async context manager. Credentials are read again every minute, and when they are refused."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._loading: asyncio.Task[None] | None = None
        self._relogin_after = 0.0
        self._away = False
        self._retry_at: dict[str, float] = {}
        """By path, when a busy server said that we may ask again."""

    async def __aenter__(self) -> Self:
        self._credentials = await self._source.load(afresh=False)
        self._loaded_at = time.monotonic()
        # With no limit, watches and slow pods behind the proxy cannot keep a Lease renewal waiting.
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar(), headers={"user-agent": "epp"}
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._loading is not None:
            self._loading.cancel()
        await self._session.close()

    async def call(
        self, method: str, path: str, body: Object | None = None, query: Mapping[str, str] | None = None
    ) -> Object:
        async with self.open(method, path, None if body is None else msgspec.json.encode(body), query) as reply:
            content = await reply.read()
        if reply.status >= 300:
            raise ApiError.from_reply(reply.status, content)
        return decode(content)

    @contextlib.asynccontextmanager
    async def open(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        query: Mapping[str, str] | None = None,
        *,
        lasting: float = 0,
        relayed: bool = False,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yields a reply of any status, which may take `lasting` seconds longer than others. Raises ApiError.

        A `relayed` reply is a pod's, so its failures say nothing of our credentials or of the API server.
        """
        if (wait := self._retry_at.get(path, 0) - time.monotonic()) > 0:
            await asyncio.sleep(wait)
        if time.monotonic() - self._loaded_at > CREDENTIALS_SECONDS:
            await self._reload(afresh=False)

        async def send(using: Credentials) -> aiohttp.ClientResponse:
            return await self._session.request(
                method,
                using.server + path,
                params=query,
                data=body,
                headers=[*using.headers, *([("content-type", "application/json")] if body else [])],
                ssl=using.tls,
                server_hostname=using.server_name,
                proxy=using.proxy,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=lasting + CALL_SECONDS, connect=CALL_SECONDS),
            )

        used = self._credentials
        try:
            reply = await send(used)
            if reply.status == 401 and not relayed:
                reply.release()
                if used is self._credentials and time.monotonic() >= self._relogin_after:
                    await self._reload(afresh=True)
                reply = await send(self._credentials)
            if not relayed and (seconds := reply.headers.get("retry-after", "")).isdecimal():
                self._retry_at[path] = time.monotonic() + min(float(seconds), MAX_RETRY_AFTER_SECONDS)
            if self._away:
                self._away = False
                log.info("the API server is back")
            async with reply:
                yield reply
        except (aiohttp.ClientError, OSError) as error:
            drop_frames(error)
            cause = str(error) or "no answer in time"
            if not self._away and not relayed:
                self._away = True
                log.warning(
                    "cannot reach the API server; trying again, and serving the last known pool meanwhile",
                    extra={"server": used.server, "cause": cause},
                )
            raise ApiError(0, cause) from None

    async def _reload(self, afresh: bool) -> None:
        """Callers share one load, since it may run a command."""

        async def load() -> None:
            try:
                self._credentials = await self._source.load(afresh)
            except SetupError as error:
                log.warning("keeping the last credentials: %s", error)
            finally:
                self._loaded_at, self._loading = time.monotonic(), None
                if afresh:
                    self._relogin_after = self._loaded_at + RELOGIN_SECONDS

        self._loading = self._loading or asyncio.create_task(load())
        await asyncio.shield(self._loading)


def decode(content: bytes | bytearray) -> Object:
    try:
        return msgspec.json.decode(content, type=Object)
    except msgspec.DecodeError:
        raise ApiError(502, "the answer is not a Kubernetes object; check the server's address") from None


class Complaint:
    """Logs a lasting fault once, and not at every attempt."""

    def __init__(self) -> None:
        self._last = ""

    def say(self, line: str, level: int = logging.WARNING) -> None:
        if line and line != self._last:
            self._last = line
            log.log(level, line)

    def clear(self) -> None:
        self._last = ""
