"""The picker trusts what a Go client would."""

import asyncio
import ssl
import subprocess

import pytest

from epp.api.tls import client_tls
from epp.datalayer.peers.store import Store
from tests.harness.valkey import Valkey


@pytest.fixture(scope="module")
def signed(tmp_path_factory):
    """A server's certificate, from an authority that has no key usage extension."""
    folder = tmp_path_factory.mktemp("tls")
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    for command in (
        f"{new} -subj /CN=ca -keyout ca.key -out ca.crt",
        f"{new} -subj /CN=server -keyout tls.key -out tls.crt -CA ca.crt -CAkey ca.key "
        "-addext subjectAltName=IP:127.0.0.1",
    ):
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(autouse=True)
def strict_as_from_python_3_13(monkeypatch):
    default = ssl.create_default_context

    def strict(**settings):
        context = default(**settings)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", strict)


@pytest.fixture
def server(signed, tmp_path):
    with Valkey(tmp_path, "--tls-auth-clients", "no", tls=signed) as server:
        yield server


async def connect(server, context):
    _, writer = await asyncio.open_connection("127.0.0.1", server.port, ssl=context)
    writer.transport.abort()


async def test_a_plain_openssl_authority_is_trusted(signed, server):
    with pytest.raises(ssl.SSLCertVerificationError):
        await connect(server, ssl.create_default_context(cafile=signed / "ca.crt"))
    store = Store(f"valkeys://127.0.0.1:{server.port}?ssl_ca_certs={signed}/ca.crt")
    assert await store.last_id("absent") == b"0-0"
    await store.close()


async def test_ssl_cert_dir_needs_no_hashed_names(signed, server, monkeypatch, tmp_path):
    with pytest.raises(ssl.SSLCertVerificationError):
        await connect(server, client_tls())
    (tmp_path / "ca.crt").write_bytes((signed / "ca.crt").read_bytes())
    (tmp_path / "broken.crt").write_text("not PEM")
    monkeypatch.setenv("SSL_CERT_DIR", f"{tmp_path}/absent:{tmp_path}")
    await connect(server, client_tls())
