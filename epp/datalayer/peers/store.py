"""The few stream commands that replicas need from Valkey or Redis."""

import asyncio
import re
import ssl
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from epp.api.endpoint import join_address
from epp.api.errors import SetupError
from epp.api.tls import client_tls

BEGINNING = b"0-0"
TIMEOUT_SECONDS = 5.0
UNUSED_KEY_SECONDS = 3600
_BLOCK_MILLISECONDS = 1000
_ENTRIES_PER_READ = 32
_PLAIN, _TLS = ("valkey", "redis"), ("valkeys", "rediss")
_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")


class Entry(NamedTuple):
    key: str
    id: bytes
    message: bytes


class Store:
    """Connects on first use, and again after any failure. No message of this class quotes the URL."""

    def __init__(self, url: str) -> None:
        settings, tls = _connection_settings(url.strip())
        try:
            from valkey.asyncio import Connection, ConnectionPool, Valkey
        except ImportError:
            raise SetupError("--state-url needs the valkey extra: pip install 'inference-epp[valkey]'") from None
        self.address = join_address(settings["host"], settings["port"])
        self._password = settings["password"]

        class WithOurTls(Connection):
            """The client's own TLS connection takes files, and no context."""

            def _connection_arguments(self) -> Mapping[str, Any]:
                return {**super()._connection_arguments(), "ssl": tls}

        # The client's own timeouts use wait_for, which on Python 3.11 can swallow the cancellation that stops us.
        settings |= {"socket_timeout": None, "lib_name": None, "lib_version": None}
        self._client: Any = Valkey(connection_pool=ConnectionPool(connection_class=WithOurTls, **settings))

    async def append(self, batches: Iterable[tuple[str, Iterable[bytes], int]]) -> None:
        """Each batch is a stream's key, its new messages, and about how many entries it should keep."""
        pipeline = self._client.pipeline(transaction=False)
        for key, messages, keep in batches:
            for message in messages:
                pipeline.xadd(key, {"m": message}, maxlen=keep)
            pipeline.expire(key, UNUSED_KEY_SECONDS)
        async with asyncio.timeout(TIMEOUT_SECONDS):
            # The client would raise an error that quotes the whole command.
            replies = await pipeline.execute(raise_on_error=False)
        for reply in replies:
            if isinstance(reply, Exception):
                # After a failover the address leads to the new primary, but open connections stay with the old one.
                await self._client.connection_pool.disconnect(inuse_connections=type(reply).__name__ == "ReadOnlyError")
                raise reply

    async def read(self, after: Mapping[str, bytes], wait: bool) -> list[Entry]:
        """Some of the entries that follow these ids. With `wait`, it waits a moment if there are none."""
        block = _BLOCK_MILLISECONDS if wait else None
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                streams = await self._client.xread(dict(after), count=_ENTRIES_PER_READ, block=block)
        except Exception:
            # A demoted primary cuts off its readers. The next read must not pick up a spare connection to it.
            await self._client.connection_pool.disconnect(inuse_connections=False)
            raise
        return [Entry(key.decode(), id, fields.get(b"m", b"")) for key, entries in streams for id, fields in entries]

    async def last_id(self, key: str) -> bytes:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            entries = await self._client.xrevrange(key, count=1)
        return entries[0][0] if entries else BEGINNING

    async def close(self) -> None:
        await self._client.connection_pool.disconnect()

    def describe(self, error: Exception) -> str:
        """A server that lacks AUTH repeats the arguments in its refusal."""
        text = str(error).partition(", with args")[0]
        if self._password:
            text = text.replace(self._password, "***")
        return f"{type(error).__name__}: {text}" if text else type(error).__name__


def order(id: bytes) -> tuple[int, ...]:
    return tuple(map(int, id.split(b"-")))


def _connection_settings(url: str) -> tuple[dict[str, Any], ssl.SSLContext | None]:
    """Stricter than the client's parser, which can take part of an unescaped password for the host and log it."""
    malformed = SetupError(
        "the state URL must look like valkey[s]://[[USER]:PASSWORD@]HOST[:PORT][/DB], with the password percent-encoded"
    )
    try:
        parts = urlsplit(url)
        port, options = parts.port, dict(parse_qsl(parts.query, keep_blank_values=True))
    except ValueError:
        raise malformed from None
    database = re.fullmatch(r"/?([0-9]{0,5})", parts.path)
    if parts.scheme not in _PLAIN + _TLS or not parts.hostname or not database or parts.fragment or "@" in parts.query:
        raise malformed
    if options and (parts.scheme in _PLAIN or not options.keys() <= set(_TLS_FILES)):
        raise SetupError(f"the state URL takes only {', '.join(_TLS_FILES)} as options, and only with valkeys://")
    for name, file in options.items():
        if not Path(file).is_file():
            raise SetupError(f"{name} in the state URL must name a file, and {file!r} is not one")
    if ("ssl_certfile" in options) != ("ssl_keyfile" in options):
        raise SetupError("the state URL needs ssl_certfile and ssl_keyfile together")
    try:
        tls = client_tls(*map(options.get, _TLS_FILES)) if parts.scheme in _TLS else None
    except OSError as error:
        raise SetupError(f"cannot load the certificates that the state URL names: {error}") from None
    settings = {
        "host": parts.hostname,
        "port": port or 6379,
        "db": int(database[1] or 0),
        "username": unquote(parts.username or "") or None,
        "password": unquote(parts.password or "") or None,
    }
    return settings, tls
