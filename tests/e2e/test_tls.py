"""The security flags, on the real command."""

import socket
import ssl

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from epp.extproc.tls import self_signed
from tests.harness import envoy
from tests.harness.processes import eventually
from tests.harness.valkey import write_certificate

TLS12, TLS13 = ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3


def handshake(picker, version=TLS13, ciphers="ALL"):
    """Returns the certificate."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.maximum_version = version
    context.set_ciphers(ciphers)
    context.set_alpn_protocols(["h2"])
    with context.wrap_socket(socket.create_connection(("127.0.0.1", picker.port), 30)) as connection:
        assert connection.selected_alpn_protocol() == "h2"
        return ssl.DER_cert_to_PEM_cert(connection.getpeercert(binary_form=True)).encode()


async def test_a_new_certificate_is_served_and_open_streams_carry_on(stack, tmp_path):
    old, new = self_signed(), self_signed(use_rsa=True)
    (tmp_path / "tls.crt").write_bytes(old.certificate)
    (tmp_path / "tls.key").write_bytes(old.key)
    (backend,) = await stack.backends(1)
    flags = (f"--cert-path={tmp_path}", "--enable-cert-reload")
    picker, client = await stack.gateway([backend], *flags, wiring=envoy.AI_GATEWAY)

    held = {"json": {"model": "m", "prompt": "hi"}, "headers": {"x-hold": "stream"}}
    async with client.stream("POST", "/v1/completions", **held) as response:
        (tmp_path / "tls.crt").write_bytes(new.certificate)
        await eventually(lambda: "keeping the last good certificate" in picker.log)
        assert handshake(picker) == old.certificate

        (tmp_path / "tls.key").write_bytes(new.key)
        await eventually(lambda: handshake(picker) == new.certificate)
        assert handshake(picker, TLS12) == new.certificate
        backend.release.set()
        assert (await response.aread()).endswith(b"data: [DONE]\n\n")


async def test_only_the_named_cipher_suites_are_accepted(stack):
    suites = "TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384,TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256"
    picker = stack.picker("--secure-serving", f"--tls-cipher-suites={suites}", backends=await stack.backends(1))
    assert handshake(picker, TLS12, "ECDHE-RSA-AES256-GCM-SHA384") == handshake(picker, TLS12, "CHACHA20")
    with pytest.raises((ssl.SSLError, ConnectionError)):
        handshake(picker, TLS12, "ALL:!ECDHE-RSA-AES256-GCM-SHA384:!ECDHE-RSA-CHACHA20-POLY1305")


async def test_a_minimum_of_tls_13_is_honoured_or_refused(stack, transport):
    flags, backends = ("--secure-serving", "--tls-min-version=VersionTLS13"), await stack.backends(1)
    picker = stack.picker(*flags, backends=backends, wait=transport == "direct")
    if transport == "direct":
        assert handshake(picker, TLS13)
        with pytest.raises((ssl.SSLError, ConnectionError)):
            handshake(picker, TLS12)
    else:
        assert picker.popen.wait(120) == 1
        assert "grpcio cannot refuse TLS 1.2" in picker.log


async def test_a_client_ca_admits_only_its_own_clients_and_is_reloaded(stack, tmp_path):
    ours, gateway, stranger = (write_certificate(tmp_path / name) for name in ("ours", "gateway", "stranger"))
    (authority := tmp_path / "ca.crt").write_bytes((gateway / "tls.crt").read_bytes())
    flags = ("--secure-serving", f"--cert-path={ours}", f"--client-ca-file={authority}", "--enable-cert-reload")
    picker = stack.picker(*flags, "--health-checking", backends=await stack.backends(1))

    def admits(client):
        pair = [(client / name).read_bytes() for name in ("tls.key", "tls.crt")] if client else []
        credentials = grpc.ssl_channel_credentials((ours / "tls.crt").read_bytes(), *pair)
        with grpc.secure_channel(f"127.0.0.1:{picker.port}", credentials) as channel:
            try:
                return bool(HealthStub(channel).Check(HealthCheckRequest(), timeout=30).status)
            except grpc.RpcError:
                return False

    assert [admits(client) for client in (gateway, stranger, None)] == [True, False, False]
    authority.write_bytes((stranger / "tls.crt").read_bytes())
    await eventually(lambda: admits(stranger))
    assert not admits(gateway)
