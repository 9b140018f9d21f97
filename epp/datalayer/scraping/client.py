"""Bounded HTTP reads from a model server, directly or through the Kubernetes API server."""

import asyncio
import ssl
import time
from collections.abc import Awaitable, Callable
from functools import lru_cache, partial
from pathlib import Path

import aiohttp
import msgspec
from yarl import URL

from epp.api.diagnostics import drop_frames
from epp.api.endpoint import Endpoint, join_address
from epp.api.errors import SetupError
from epp.api.tls import client_tls
from epp.datalayer.scraping.errors import Absent, NoConnection, ScrapeError, Unavailable, Unreachable
from epp.datalayer.scraping.params import HttpParams

Proxy = Callable[[Endpoint, str, str, int, str, bytes | None, int], Awaitable[tuple[int, bytes]]]
"""(endpoint, method, scheme, port, path, body, max_bytes) -> (status, body)"""

CONNECT_SECONDS = 1.0
READ_SECONDS = 5.0
TOKEN_SECONDS = 5.0

# llama.cpp answers 501 when it was started without --metrics.
_FAILURES = {404: Absent, 405: Absent, 501: Absent, 502: Unavailable, 503: Unavailable, 504: Unavailable}


def open_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),  # With a limit, hung pods could hold every connection.
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"accept-encoding": "identity", "user-agent": "epp"},
        auto_decompress=False,
    )


class Access:
    """A source's scheme and credentials."""

    def __init__(self, params: HttpParams) -> None:
        self.scheme = params.scheme
        self.token_file = params.token_file
        self.tls: ssl.SSLContext | bool = _tls_context(params) if params.scheme == "https" else True
        if self.token_file and "{pod}" not in self.token_file and not Path(self.token_file).is_file():
            raise SetupError(f"the data source's tokenFile {self.token_file} does not exist; mount it or drop it")


def _tls_context(params: HttpParams) -> ssl.SSLContext:
    try:
        context = client_tls(params.ca_cert_path, params.client_cert_path, params.client_key_path)
    except OSError as error:
        raise SetupError(f"check the data source's caCertPath, clientCertPath and clientKeyPath: {error}") from None
    if not params.verifies:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _url(scheme: str, host: str, port: int, path: str) -> URL:
    return URL(f"{scheme}://{join_address(host, port)}{path}")


class Link:
    """The way to one endpoint's pod."""

    def __init__(
        self, endpoint: Endpoint, session: aiohttp.ClientSession, access: Access, max_bytes: int, proxy: Proxy | None
    ) -> None:
        self.endpoint = endpoint
        self.proxied = False
        self._session, self._access, self._max_bytes, self._proxy = session, access, max_bytes, proxy
        self._authorization: dict[str, str] = {}
        self._token_expires_at = 0.0
        self._url = lru_cache(maxsize=4)(partial(_url, access.scheme))

    async def fetch(self, port: int, path: str, body: bytes | None = None, *, host: str = "") -> bytes:
        """A GET, or with `body` a POST of JSON. Raises `ScrapeError` for anything but a 200.

        Another `host` than the endpoint's own is only tried directly.
        """
        method = "GET" if body is None else "POST"
        try:
            async with asyncio.timeout(READ_SECONDS):
                if host:
                    status, page = await self._direct(method, host, port, path, body)
                else:
                    status, page = await self._either_way(method, port, path, body)
        except TimeoutError:
            raise Unreachable(f"port {port} did not answer in {READ_SECONDS:g}s") from None
        if status != 200:
            raise _FAILURES.get(status, ScrapeError)(f"port {port} answered {status}")
        if len(page) > self._max_bytes:
            raise ScrapeError(f"port {port} sent more than --max-metrics-page-size")
        return page

    async def _either_way(self, method: str, port: int, path: str, body: bytes | None) -> tuple[int, bytes]:
        proxy = self._proxy
        if proxy is None or not self.proxied:
            try:
                answer = await self._direct(method, self.endpoint.host, port, path, body)
            except Unreachable:
                if proxy is None:
                    raise
            else:
                self._proxy, self.proxied = None, False  # The pod's network is ours, so a later failure is its own.
                return answer
        status = 0
        try:
            status, page = await proxy(self.endpoint, method, self._access.scheme, port, path, body, self._max_bytes)
        except Exception as error:
            raise Unreachable(f"no way to port {port}, even through the API server ({type(error).__name__})") from None
        finally:
            self.proxied = status == 200 and self._proxy is not None  # The other job may have got through meanwhile.
        return status, page

    async def _direct(self, method: str, host: str, port: int, path: str, body: bytes | None) -> tuple[int, bytes]:
        headers = self._token() if body is None else {**self._token(), "content-type": "application/json"}
        try:
            async with self._session.request(
                method,
                self._url(host, port, path),
                data=body,
                headers=headers,
                ssl=self._access.tls,
                allow_redirects=False,
            ) as response:
                chunks, size = [], 0
                while size <= self._max_bytes and (chunk := await response.content.readany()):
                    chunks.append(chunk)
                    size += len(chunk)
                return response.status, b"".join(chunks)
        except aiohttp.ClientSSLError as error:
            drop_frames(error)
            raise ScrapeError(f"TLS failed on port {port} ({type(error).__name__})") from None
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            drop_frames(error)
            raise NoConnection(port) from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, ValueError) as error:
            drop_frames(error)
            raise ScrapeError(f"port {port} gave no HTTP answer ({type(error).__name__})") from None

    def _token(self) -> dict[str, str]:
        """Read again from time to time, since tokens are rotated."""
        if self._access.token_file and time.monotonic() >= self._token_expires_at:
            path = Path(self._access.token_file.replace("{pod}", self.endpoint.pod or self.endpoint.name))
            try:
                token = path.read_text("utf-8-sig").strip()
                if token.startswith("{"):  # TorchServe's key_file.json.
                    token = msgspec.json.decode(token)["management"]["key"]
            except (OSError, ValueError, LookupError, TypeError) as error:
                raise ScrapeError(f"cannot read a token from {path} ({type(error).__name__})") from None
            self._authorization = {"authorization": f"Bearer {token}"}
            self._token_expires_at = time.monotonic() + TOKEN_SECONDS
        return self._authorization
