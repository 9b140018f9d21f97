"""Endpoints that the operator lists, in a flag or in a file, with no Kubernetes."""

import asyncio
import ipaddress
import logging
import re
import socket
from collections.abc import Sequence
from typing import NoReturn

from pydantic import Field, ValidationError, field_validator

from epp.api.endpoint import Endpoint, join_address
from epp.api.errors import SetupError
from epp.api.plugin import Params
from epp.state.pool import Pool
from epp.yamlfiles.documents import Document

log = logging.getLogger(__name__)

RESOLVE_SECONDS = 10.0

# The last label is not a number, or the resolver would read a mistyped 10.0.1 as 10.0.0.1.
_HOST_NAME = re.compile(r"([\w-]{1,63}\.)*(?!\d+\.?$)[\w-]{1,63}\.?", re.ASCII)
_HOST_AND_PORT = re.compile(r"(\[[^]]+]|[^:]+):(\d+)")


class Entry(Params):
    address: str
    port: int = Field(gt=0, lt=65536)
    name: str = ""
    namespace: str = ""
    labels: dict[str, str] = Field(default_factory=dict)

    @field_validator("address")
    @classmethod
    def _is_a_host(cls, text: str) -> str:
        host = text.strip().removeprefix("[").removesuffix("]")
        if ip := _as_ip(host):
            return ip
        if not _HOST_NAME.fullmatch(host):
            raise ValueError(f"{text!r} is not an IP address or a host name; it takes no scheme, port or path")
        return host.lower()

    @field_validator("port", mode="before")
    @classmethod
    def _is_not_a_boolean(cls, value: object) -> object:
        return str(value) if isinstance(value, bool) else value


class EndpointsFile(Params):
    endpoints: tuple[Entry, ...] = ()


def read_flag(text: str) -> list[Entry]:
    entries = []
    for word in text.replace(",", " ").split():
        parts = _HOST_AND_PORT.fullmatch(word)
        try:
            entries.append(Entry.model_validate(parts and {"address": parts[1], "port": parts[2]}))
        except ValidationError:
            raise SetupError(
                f"--endpoints: {word!r} is not HOST:PORT, such as localhost:8000, 10.0.0.5:8000 or [::1]:8000"
            ) from None
    if not entries:
        raise SetupError("--endpoints needs at least one HOST:PORT")
    return entries


def read_file(documents: Sequence[Document], source: str) -> list[Entry]:
    if not documents:
        raise SetupError(f"{source} is empty; write `endpoints: []` for a pool with no endpoints")
    entries: list[Entry] = []
    taken: set[tuple[str, str]] = set()
    for document in documents:
        for index, entry in enumerate(document.validate(EndpointsFile).endpoints):
            address = join_address(entry.address, entry.port)
            for field, value in (("address", address), ("name", f"{entry.namespace}/{entry.name or address}")):
                if (field, value) in taken:
                    raise document.fault(("endpoints", index, field), f"an earlier endpoint has this {field}")
                taken.add((field, value))
            entries.append(entry)
    return entries


class Listed:
    """Envoy takes only IP addresses, so host names are resolved here, and again from time to time."""

    def __init__(self, pool: Pool, *, resolves_names: bool = True) -> None:
        self._pool = pool
        self._resolve = _resolve if resolves_names else _as_it_is
        self._entries: Sequence[Entry] = ()
        self._ips: dict[str, list[str]] = {}

    async def replace(self, entries: Sequence[Entry]) -> None:
        """A name that does not resolve is a SetupError at first. Later, its entry waits until it does."""
        hosts = dict.fromkeys(entry.address for entry in entries)
        ips = dict(zip(hosts, await asyncio.gather(*map(self._resolve, hosts)), strict=True))
        for host in (host for host in hosts if not ips[host]):
            if not self._pool.ready:
                raise SetupError(f"cannot resolve the host name {host!r}; correct it, or give an IP address")
            log.warning("cannot resolve a host name, and will try again", extra={"host": host})
        self._entries, self._ips = entries, {host: ips[host] or self._ips.get(host, []) for host in hosts}
        self._publish()

    async def keep_resolving(self) -> NoReturn:
        while True:
            await asyncio.sleep(RESOLVE_SECONDS)
            for host in list(self._ips):
                ips = await self._resolve(host)
                if ips and self._ips.get(host, ips) != ips:  # The host may have left the list meanwhile.
                    self._ips[host] = ips
                    self._publish()

    def _publish(self) -> None:
        self._pool.replace(
            Endpoint(
                name=entry.name or join_address(ip, entry.port),
                host=ip,
                port=entry.port,
                namespace=entry.namespace or self._pool.namespace,
                pod=entry.name,
                labels=entry.labels,
            )
            for entry in self._entries
            # A name belongs to one endpoint.
            for ip in self._ips[entry.address][: 1 if entry.name else None]
        )


def _as_ip(host: str) -> str:
    try:
        return str(ipaddress.ip_address(host))
    except ValueError:
        return ""


async def _as_it_is(host: str) -> list[str]:
    return [host]


async def _resolve(host: str) -> list[str]:
    """Its IPv4 addresses, or failing that its IPv6 ones: a server that has both must not count twice."""
    if _as_ip(host):
        return [host]
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except OSError:
        return []
    ips = sorted({str(address[0]) for *_, address in found})
    return [ip for ip in ips if ":" not in ip] or ips
