"""TLS for the ext-proc port and the metrics port: certificates, protocol versions and cipher suites."""

import asyncio
import contextlib
import datetime
import logging
import os
import re
import ssl
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from epp.api.errors import SetupError

log = logging.getLogger(__name__)

RELOAD_SECONDS = 1.0

# HTTP/2 needs TLS 1.2, which meets any lower minimum too.
_VERSIONS = dict.fromkeys(("", "VersionTLS10", "VersionTLS11", "VersionTLS12"), ssl.TLSVersion.TLSv1_2)
_VERSIONS["VersionTLS13"] = ssl.TLSVersion.TLSv1_3

_SUITES = {
    f"TLS_ECDHE_{key}_WITH_{iana}": f"ECDHE-{key}-{openssl}"
    for key in ("ECDSA", "RSA")
    for iana, openssl in (
        ("AES_128_GCM_SHA256", "AES128-GCM-SHA256"),
        ("AES_256_GCM_SHA384", "AES256-GCM-SHA384"),
        ("CHACHA20_POLY1305_SHA256", "CHACHA20-POLY1305"),
        ("CHACHA20_POLY1305", "CHACHA20-POLY1305"),  # Go's older spelling.
    )
}
"""The TLS 1.2 suites that are fit for HTTP/2, with OpenSSL's names for them."""
_TLS13_SUITES = {"TLS_AES_128_GCM_SHA256", "TLS_AES_256_GCM_SHA384", "TLS_CHACHA20_POLY1305_SHA256"}
_UNFIT_SUITE = re.compile(
    r"TLS_(ECDHE_ECDSA|ECDHE_RSA|RSA)_WITH_(AES_(128|256)_(CBC|GCM)|3DES_EDE_CBC|RC4_128)_SHA(256|384)?"
)
"""The rest of Go's list. They may be allowed, and are never offered."""


@dataclass(frozen=True, slots=True)
class KeyPair:
    certificate: bytes
    key: bytes


class Tls:
    """Connections keep the certificate that they began with, so a reload drops nothing."""

    def __init__(
        self,
        folder: Path | None = None,
        min_version: str = "",
        cipher_suites: str = "",
        *,
        protocol: str = "h2",
        client_ca_file: Path | None = None,
    ) -> None:
        """Only `server_context` takes up `protocol`. With `client_ca_file`, clients must have a certificate."""
        if min_version not in _VERSIONS:
            raise SetupError(f"--tls-min-version is VersionTLS12 or VersionTLS13, not {min_version!r}")
        self.min_version = _VERSIONS[min_version]
        self.ciphers = _openssl_ciphers(cipher_suites)
        """OpenSSL's list of the TLS 1.2 suites asked for; empty if none were."""
        if cipher_suites and not self.ciphers and self.min_version < ssl.TLSVersion.TLSv1_3:
            raise SetupError(
                "--tls-cipher-suites names no TLS 1.2 suite fit for HTTP/2: add one with ECDHE and GCM or CHACHA20, "
                "or set --tls-min-version=VersionTLS13"
            )
        self._folder, self._protocol, self._client_ca_file = folder, protocol, client_ca_file
        self._complaint = ""
        needs_rsa = bool(self.ciphers) and "ECDSA" not in self.ciphers
        self._adopt(read_key_pair(folder) if folder else self_signed(use_rsa=needs_rsa), self._read_client_ca())

    def server_context(self) -> ssl.SSLContext:
        """Gives each handshake the latest certificate."""

        def use_latest(connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
            connection.context = self._latest

        context = self._new_context(self.current, self.client_ca)
        context.sni_callback = use_latest  # It is called whether or not the client names a server.
        return context

    async def follow(self) -> None:
        """Polls, since Kubernetes updates a mounted Secret by swapping links that a watch on the files would miss."""
        while True:
            await asyncio.sleep(RELOAD_SECONDS)
            self.reload()

    def reload(self) -> None:
        """Files that are missing, half written or mismatched leave the last good ones in use."""
        try:
            pair = read_key_pair(self._folder) if self._folder else self.current
            if (client_ca := self._read_client_ca()) != self.client_ca or pair != self.current:
                self._adopt(pair, client_ca)
                log.info("serving a new certificate", extra={"folder": str(self._folder)})
            self._complaint = ""
        except SetupError as error:
            if str(error) != self._complaint:
                self._complaint = str(error)
                log.warning("keeping the last good certificate", extra={"reason": self._complaint})

    def _read_client_ca(self) -> bytes | None:
        try:
            return None if self._client_ca_file is None else self._client_ca_file.read_bytes()
        except OSError as error:
            raise SetupError(f"cannot read the clients' CA, {error.filename}: {error.strerror}") from None

    def _adopt(self, pair: KeyPair, client_ca: bytes | None) -> None:
        self._latest = self._new_context(pair, client_ca)
        self.current, self.client_ca = pair, client_ca

    def _new_context(self, pair: KeyPair, client_ca: bytes | None) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = self.min_version
        context.set_alpn_protocols([self._protocol])
        context.options |= ssl.OP_NO_RENEGOTIATION
        context.set_ciphers(self.ciphers or ":".join(_SUITES.values()))
        try:
            with _as_file(pair.certificate) as chain, _as_file(pair.key) as key:
                context.load_cert_chain(chain, key, password=b"")  # With none given, OpenSSL would prompt for one.
        except OSError:  # A failed seek on a pipe can hide OpenSSL's own reason.
            raise SetupError(
                f"cannot use the certificate in {self._folder}: "
                "tls.crt must be a PEM chain, and tls.key its unencrypted key"
            ) from None
        if client_ca is not None:
            context.verify_mode = ssl.CERT_REQUIRED
            try:
                context.load_verify_locations(cadata=client_ca.decode("ascii", "ignore"))
            except (ssl.SSLError, ValueError):
                raise SetupError(f"the clients' CA, {self._client_ca_file}, must be a PEM certificate") from None
        return context


def read_key_pair(folder: Path) -> KeyPair:
    try:
        return KeyPair((folder / "tls.crt").read_bytes(), (folder / "tls.key").read_bytes())
    except OSError as error:
        raise SetupError(f"cannot read {error.filename}: {folder} must hold tls.crt and tls.key") from None


def self_signed(use_rsa: bool = False) -> KeyPair:
    """For gateways that insist on TLS and verify nothing, as Envoy AI Gateway does."""
    key = rsa.generate_private_key(65537, 2048) if use_rsa else ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "epp")])
    start = datetime.datetime.now(datetime.UTC) - datetime.timedelta(days=1)
    end = start + datetime.timedelta(days=3650)
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), start, end)
    pem = serialization.Encoding.PEM
    return KeyPair(
        builder.sign(key, hashes.SHA256()).public_bytes(pem),
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
    )


def _openssl_ciphers(flag: str) -> str:
    names = [name.strip() for name in flag.split(",") if name.strip()]
    for name in names:
        if name not in _SUITES and name not in _TLS13_SUITES and not _UNFIT_SUITE.fullmatch(name):
            raise SetupError(f"--tls-cipher-suites: {name!r} is unknown; use IANA names, such as {next(iter(_SUITES))}")
    if set() < _TLS13_SUITES.intersection(names) < _TLS13_SUITES:
        raise SetupError("--tls-cipher-suites cannot narrow TLS 1.3: name all three of its suites, or none")
    return ":".join(_SUITES[name] for name in names if name in _SUITES)


@contextlib.contextmanager
def _as_file(content: bytes) -> Iterator[str]:
    """`ssl` loads keys only from a path. This one is a pipe's, as a pod may have nowhere to write."""
    readable, writable = os.pipe()
    try:
        with os.fdopen(writable, "wb", buffering=0) as pipe:
            os.set_blocking(writable, False)
            if (pipe.write(content) or 0) < len(content):
                raise SetupError("tls.crt or tls.key is too large; the chain should hold only its own certificates")
        yield f"/dev/fd/{readable}"
    finally:
        os.close(readable)
