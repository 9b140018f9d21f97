import asyncio
import contextlib
import datetime
import ipaddress
import shutil
import ssl

import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from epp.api.errors import SetupError
from epp.cli.app import App
from epp.cli.flags import parse
from epp.telemetry import port
from epp.telemetry.observers import observe
from tests.harness.inprocess import make_director
from tests.harness.processes import eventually, free_port
from tests.harness.telemetry import Page, metrics_port, run_command

ROUTES = [("GET", "/metrics"), ("GET", "/status"), ("GET", "/explain"), ("POST", "/explain")]


async def authorize(token, path):
    return {("reader", "/metrics"): 200, ("stranger", "/metrics"): 403}.get((token, path), 401)


def write_key_pair(folder):
    """Self-signed for 127.0.0.1, so the certificate is also its own CA."""
    key, pem = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding.PEM
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, folder.name)])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), now - day, now + day)
    builder = builder.add_extension(
        x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False
    )
    folder.mkdir(exist_ok=True)
    (folder / "tls.crt").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    (folder / "tls.key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return folder


@contextlib.asynccontextmanager
async def started(*arguments):
    """The picker as the command wires it, without its gRPC ports. Yields the metrics port's HTTPS URL."""
    number = free_port()
    where = ["--bind-address=127.0.0.1", f"--metrics-port={number}", f"--endpoints=127.0.0.1:{free_port()}"]
    app = App(parse([*where, "--secure-serving=false", "--tracing=false", *arguments]))
    async with app._cleanup:
        await app._start_data_layer()
        await app._start_metrics_port()
        assert app._tls() is None
        yield f"https://127.0.0.1:{number}"


async def test_a_token_guards_every_route():
    async with metrics_port(make_director(), authorize=authorize) as client:
        for method, path in ROUTES:
            credentials = ["", "Basic reader", "Bearer nobody", "Bearer stranger", "Bearer reader"]
            answers = [await client.request(method, path, headers={"authorization": each}) for each in credentials]
            assert [answer.status_code for answer in answers] == [401, 401, 401, 403, 200]


async def test_the_commands_send_the_token(capsys, monkeypatch):
    async with metrics_port(make_director(), authorize=authorize) as client:
        status, printed = await run_command(capsys, "status", "--url", client.base_url)
        assert status == 1 and "give --token or set EPP_TOKEN" in printed
        status, printed = await run_command(capsys, "explain", "--url", client.base_url, "--token=stranger")
        assert status == 1 and "non-resource URL /metrics" in printed
        monkeypatch.setenv("EPP_TOKEN", "reader\n")
        assert (await run_command(capsys, "status", "--url", client.base_url))[0] == 0


async def test_token_checks_can_be_turned_off():
    async with metrics_port(make_director(), auth=False, authorize=authorize) as client:
        assert Page((await client.get("/metrics")).text)("inference_extension_info") == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--metrics-endpoint-auth", "Kubernetes, which is not in use"),
        ("--metrics-client-ca-file=good/tls.crt", "add --metrics-cert-dir"),
        ("--metrics-cert-dir=absent", "must hold tls.crt and tls.key"),
        ("--metrics-cert-dir=good --metrics-client-ca-file=absent", "cannot read the clients' CA"),
        ("--metrics-cert-dir=good --metrics-client-ca-file=good/tls.key", "must be a PEM certificate"),
        ("--metrics-cert-dir=good --metrics-client-ca-file=empty", "must be a PEM certificate"),
    ],
)
async def test_security_that_cannot_be_had_stops_the_start(tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    write_key_pair(tmp_path / "good")
    (tmp_path / "empty").touch()
    with pytest.raises(SetupError, match=message):
        async with started(*flags.split()):
            pass


@pytest.mark.parametrize(
    ("flag", "accepted"),
    [
        ("--tls-min-version=VersionTLS12", [True, True]),
        ("--tls-min-version=VersionTLS13", [False, False]),
        ("--tls-cipher-suites=TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384", [True, False]),
    ],
)
async def test_the_tls_version_and_suites_hold_on_this_port(tmp_path, flag, accepted):
    async with started(flag, f"--metrics-cert-dir={write_key_pair(tmp_path)}") as url:

        async def answers_tls_12(suite):
            context = ssl.create_default_context(cafile=tmp_path / "tls.crt")
            context.maximum_version = ssl.TLSVersion.TLSv1_2
            context.set_ciphers(suite)
            async with httpx.AsyncClient(verify=context, timeout=60, trust_env=False) as client:
                with contextlib.suppress(httpx.ConnectError):
                    return (await client.get(f"{url}/status")).is_success
            return False

        assert [
            await answers_tls_12(f"ECDHE-ECDSA-{s}") for s in ("AES256-GCM-SHA384", "AES128-GCM-SHA256")
        ] == accepted


async def test_a_port_in_use_names_the_flag():
    async with metrics_port(make_director()) as client:
        with pytest.raises(SetupError, match="--metrics-port"):
            taken = port.Settings(host="127.0.0.1", port=client.base_url.port)
            async with observe(make_director()) as telemetry, port.serve(telemetry, taken):
                pass


async def test_only_clients_of_the_ca_get_in_and_renewed_files_are_served(tmp_path, capsys, caplog, monkeypatch):
    monkeypatch.setattr("epp.extproc.tls.RELOAD_SECONDS", 0.02)
    server, friend, stranger = (write_key_pair(tmp_path / name) for name in ("server", "friend", "stranger"))
    authority = shutil.copy(friend / "tls.crt", tmp_path / "ca.crt")
    async with started(f"--metrics-cert-dir={server}", f"--metrics-client-ca-file={authority}") as url:

        async def gets_in(identity):
            flags = ["--cert-file", identity / "tls.crt", "--key-file", identity / "tls.key"] if identity else []
            return (await run_command(capsys, "status", "--url", url, "--ca-file", server / "tls.crt", *flags))[0] == 0

        async def who_gets_in():
            return [await gets_in(identity) for identity in (friend, stranger, None)]

        assert await who_gets_in() == [True, False, False]
        write_key_pair(server)
        await eventually(lambda: gets_in(friend))
        authority.write_text("")
        await eventually(lambda: "keeping the last good certificate" in caplog.text)
        assert await who_gets_in() == [True, False, False]
        shutil.copy(stranger / "tls.crt", authority)
        await eventually(lambda: gets_in(stranger))
        assert await who_gets_in() == [False, True, False]
        assert (await run_command(capsys, "status", "--url", url.replace("https", "http")))[0] == 1


async def test_other_work_runs_while_the_page_is_rendered():
    director, seen = make_director(), []
    loop = asyncio.get_running_loop()
    director.context.metrics.gauge("first", "", lambda: loop.call_soon(seen.append, "other work") and [])
    director.context.metrics.gauge("second", "", lambda: [((), len(seen))])
    async with metrics_port(director) as client:
        assert Page((await client.get("/metrics")).text)("second") == 1


async def test_a_malformed_request_is_not_quoted_in_the_log(caplog):
    async with metrics_port(make_director()) as client:
        reader, writer = await asyncio.open_connection("127.0.0.1", client.base_url.port)
        writer.write(b"GET /metrics HTTP/1.1\r\nauthorization : Bearer secret\r\n\r\n")
        assert b" 400 " in await reader.readline()
        writer.close()
    assert "secret" not in caplog.text


@pytest.mark.parametrize(
    ("status", "missing"),
    [(401, "bearer token"), (403, "get on the nonResourceURL /metrics"), (500, "create on tokenreviews")],
)
async def test_a_refusal_names_what_is_missing(status, missing):
    async def authorize(token, path):
        return status

    async with metrics_port(make_director(), authorize=authorize) as client:
        reply = await client.get("/metrics", headers={"authorization": "Bearer any"})
    assert reply.status_code == status and missing in reply.text


async def test_the_plugins_state_is_served_in_the_go_pickers_layout():
    director = make_director("plugins: [{type: queue-scorer, name: mine}]")
    async with metrics_port(director) as client:
        plugins = (await client.get("/debug/plugins/state")).json()["plugins"]
    assert plugins["mine"] == {"name": "mine", "type": "queue-scorer", "message": "plugin reports no state"}
    stale = plugins["utilization-detector"]["state"]["llm_d_epp_flow_control_stale_endpoints"]
    assert stale == [{"labels": {}, "value": 2}]
