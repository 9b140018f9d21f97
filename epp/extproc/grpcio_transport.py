"""Serves a listener with grpcio."""

import asyncio
import os
import ssl
from collections.abc import Callable

import grpc
from google.protobuf.message import DecodeError

from epp.api.endpoint import join_address
from epp.api.errors import SetupError
from epp.extproc.budget import Budget
from epp.extproc.grpcio_pump import Call, Pump
from epp.extproc.messages import SERVICE
from epp.extproc.processor import Processor
from epp.extproc.tls import Tls
from epp.extproc.transport import (
    CONNECTION_AGE_SECONDS,
    HEADER_BYTES,
    KEEPALIVE_SECONDS,
    STREAMS_A_CONNECTION,
    Listener,
    Server,
    cannot_listen,
)

_NO_LIMIT = 2**31 - 1
_OPTIONS = {
    "grpc.so_reuseport": 0,
    "grpc.enable_channelz": 0,
    # By default a burst of over 1,000 streams is cancelled at random. The picker has its own limit, and answers 429.
    "grpc.server.max_pending_requests": _NO_LIMIT,
    "grpc.server.max_pending_requests_hard_limit": _NO_LIMIT,
    "grpc.max_concurrent_streams": STREAMS_A_CONNECTION,
    # Otherwise calls are refused that the gateway sent before it heard of that limit, or that replace cancelled ones.
    "grpc.http.overload_protection": 0,
    # Left to size its windows, grpcio lets whole bodies queue outside the budget, in itself or in Envoy.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": 256 * 1024,
    "grpc.max_metadata_size": HEADER_BYTES,
    "grpc.absolute_max_metadata_size": HEADER_BYTES,
    # By default a gateway that pings more than once in five minutes is cut off.
    "grpc.http2.max_ping_strikes": 0,
    "grpc.keepalive_time_ms": KEEPALIVE_SECONDS * 1000,
    # This also spares a drain: `stop` cancels calls that cross its GOAWAY, while an aged connection ends gracefully.
    "grpc.max_connection_age_ms": CONNECTION_AGE_SECONDS * 1000,
}


async def serve(listener: Listener) -> Server:
    credentials = None if listener.tls is None else _credentials(listener.tls)
    sizes = {
        "grpc.max_receive_message_length": min(listener.max_receive_bytes, _NO_LIMIT),
        "grpc.max_send_message_length": min(listener.max_send_bytes or _NO_LIMIT, _NO_LIMIT),
    }
    server = grpc.aio.server(options=list((_OPTIONS | sizes).items()))
    handlers: dict[str, dict[str, grpc.RpcMethodHandler[bytes, bytes]]] = {}
    for path, method in listener.unary.items():
        _, service, name = path.split("/")
        handlers.setdefault(service, {})[name] = grpc.unary_unary_rpc_method_handler(_unary(method))
    if listener.processor is not None:
        process = _process(listener.processor, listener.budget)
        handlers[SERVICE] = {"Process": grpc.stream_stream_rpc_method_handler(process)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(*entry) for entry in handlers.items()])

    address = join_address(listener.host, listener.port)
    try:
        if credentials is None:
            server.add_insecure_port(address)
        else:
            server.add_secure_port(address, credentials)
    except RuntimeError:
        raise cannot_listen(listener) from None
    await server.start()
    if listener.tls is not None and listener.tls.ciphers and await _accepts_others(listener, listener.tls.ciphers):
        await server.stop(0)
        raise SetupError("grpcio did not take up --tls-cipher-suites; use --transport=direct")
    return server


def _credentials(tls: Tls) -> grpc.ServerCredentials:
    if tls.min_version > ssl.TLSVersion.TLSv1_2:
        raise SetupError("grpcio cannot refuse TLS 1.2, as --tls-min-version asks; use --transport=direct")
    if tls.ciphers:
        os.environ["GRPC_SSL_CIPHER_SUITES"] = tls.ciphers
    served, client_ca = tls.current, tls.client_ca

    def configuration() -> grpc.ServerCertificateConfiguration:
        return grpc.ssl_server_certificate_configuration([(served.key, served.certificate)], client_ca)

    def if_changed() -> grpc.ServerCertificateConfiguration | None:
        """grpcio calls this before each handshake, on a thread of its own."""
        nonlocal served, client_ca
        if served is tls.current and client_ca is tls.client_ca:
            return None
        served, client_ca = tls.current, tls.client_ca
        return configuration()

    return grpc.dynamic_ssl_server_credentials(configuration(), if_changed, client_ca is not None)  # type: ignore[arg-type]


async def _accepts_others(listener: Listener, ciphers: str) -> bool:
    """grpcio reads its suites from the environment only on its first use in a process, so we check that it did."""
    client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    client.check_hostname, client.verify_mode = False, ssl.CERT_NONE
    client.maximum_version = ssl.TLSVersion.TLSv1_2
    client.set_ciphers("ALL:!" + ciphers.replace(":", ":!"))
    client.set_alpn_protocols(["h2"])
    host = "127.0.0.1" if listener.host in ("::", "0.0.0.0") else listener.host
    try:
        _, writer = await asyncio.open_connection(host, listener.port, ssl=client)
    except (ssl.SSLError, ConnectionResetError):
        return False
    writer.transport.abort()
    return True


def _unary(method: Callable[[bytes], bytes]) -> Callable[..., object]:
    async def handle(request: bytes, call: Call) -> bytes:
        try:
            return method(request)
        except DecodeError:
            await call.abort(grpc.StatusCode.INVALID_ARGUMENT, "malformed request")

    return handle


def _process(processor: Processor, budget: Budget) -> Callable[..., object]:
    async def handle(_: object, call: Call) -> None:
        await Pump(call, processor, budget).serve()

    return handle
