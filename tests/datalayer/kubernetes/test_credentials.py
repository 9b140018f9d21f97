import asyncio
import base64
import json
import shutil
import subprocess
import sys

import pytest
import yaml

from epp.api.errors import SetupError
from epp.datalayer.kubernetes import client, credentials
from tests.harness.kube import manifest, rule
from tests.harness.processes import eventually
from tests.harness.tools import ROOT

SELECTOR = {"endpoint_selector": "app=model", "endpoint_target_ports": [8000]}
PODS = [rule("", "pods", "list watch")]
A, B = "127.0.0.2:8000", "127.0.0.3:8000"


def command(*words):
    return {"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": words[0], "args": list(words[1:])}}


def write_credential(path, token):
    status = {"token": token, "expirationTimestamp": "2999-01-01T00:00:00Z"}
    path.write_text(
        json.dumps({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": status})
    )


@pytest.fixture
def pod_files(cluster, namespace, discover, tmp_path, monkeypatch):
    """The folder and the variables that a pod gets."""
    shutil.copy(cluster.ca_path, tmp_path / "ca.crt")
    (tmp_path / "namespace").write_text(namespace.name)
    (tmp_path / "token").write_text(cluster.token)
    monkeypatch.setattr(credentials, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(cluster.port))
    return tmp_path


async def test_the_namespace_is_the_flags_then_the_variables_then_the_contexts(cluster, discover, monkeypatch):
    async def chosen(context_namespace, **settings):
        kubeconfig = str(cluster.kubeconfig(namespace=context_namespace))
        return (await discover(kubeconfig=kubeconfig, **SELECTOR, **settings)).pool.namespace

    assert (await chosen(None), await chosen("context")) == ("default", "context")
    monkeypatch.setenv("NAMESPACE", "variable")
    assert (await chosen("context"), await chosen("context", namespace="flag")) == ("variable", "flag")


async def test_kubeconfigs_merge_as_in_kubectl(cluster, namespace, discover, monkeypatch, tmp_path):
    second = tmp_path / "second"
    context = {"name": "other", "context": {"cluster": "test", "user": "test", "namespace": "other"}}
    second.write_text(yaml.safe_dump({"current-context": "other", "contexts": [context]}))
    monkeypatch.setenv("KUBECONFIG", f"{tmp_path / 'absent'}:{cluster.kubeconfig(namespace=namespace.name)}:{second}")
    namespace.pod("a", "127.0.0.2")
    await (await discover(**SELECTOR)).serves(A)
    assert (await discover(context="other", **SELECTOR)).pool.namespace == "other"
    with pytest.raises(SetupError, match="has no context 'prod'; give --context with one of: test, other"):
        await discover(context="prod", **SELECTOR)


async def test_the_default_kubeconfig_is_in_the_home_folder(cluster, discover, tmp_path):
    with pytest.raises(SetupError, match=r"no kubeconfig at ~/.kube/config; give --kubeconfig .* --endpoints"):
        await discover(**SELECTOR)
    (tmp_path / ".kube").mkdir()
    shutil.copy(cluster.kubeconfig(), tmp_path / ".kube" / "config")
    running = await discover(**SELECTOR)
    await running.serves()
    assert running.discovery.proxy is not None


async def test_a_client_certificate_as_kind_writes_it(cluster, discover):
    pair = {"client-certificate-data": cluster.client_certificate, "client-key-data": cluster.client_key}
    user = {field: base64.b64encode(pem).decode() for field, pem in pair.items()}
    await (await discover(kubeconfig=str(cluster.kubeconfig(user=user)), **SELECTOR)).serves()


async def test_a_credential_command_runs_again_when_its_token_is_refused(cluster, namespace, discover, tmp_path):
    path = tmp_path / "credential.json"
    write_credential(path, "revoked")
    kubeconfig = cluster.kubeconfig(user=command("cat", str(path)), namespace=namespace.name)
    namespace.pod("a", "127.0.0.2")
    running = await discover(kubeconfig=str(kubeconfig), **SELECTOR)
    write_credential(path, cluster.token)  # No job has run yet.
    await running.serves(A)


async def test_a_refused_credential_command_is_not_run_at_every_call(cluster, discover, tmp_path):
    path, runs = tmp_path / "credential.json", tmp_path / "runs"
    write_credential(path, "revoked")
    user = command("sh", "-c", 'echo run >> "$0"; cat "$1"', str(runs), str(path))
    running = await discover(kubeconfig=str(cluster.kubeconfig(user=user)), **SELECTOR)
    assert [await running.discovery.authorize("any", "/metrics") for _ in range(5)] == [500] * 5
    assert runs.read_text().split() == ["run"] * 2


async def test_impersonation_limits_the_pickers_rights(cluster, discover):
    def start(more):
        user = {"token": cluster.token, "as": "visitor", "as-user-extra": {"example.com/team": ["a"]}, **more}
        return discover(kubeconfig=str(cluster.kubeconfig(user=user)), **SELECTOR)

    with pytest.raises(SetupError, match='User "visitor" cannot list'):
        await (await start({})).fails()
    await (await start({"as-groups": ["readers", "system:masters"]})).serves()


@pytest.mark.parametrize(
    ("user", "message"),
    [
        (command("sh", "-c", "echo 'please\nlog in' >&2; exit 1"), "credential command failed: .*please.*log in"),
        (command("/no/such/command"), "credential command failed: .*No such file"),
        (command("echo", "{}"), "should print an ExecCredential"),
        ({"client-certificate": "/no/such.crt"}, "/no/such.crt; check that kubectl works"),
        ({"client-certificate-data": "AAAA", "client-key-data": "AAAA"}, "cannot load the certificates"),
        ({"token": "unknown"}, "refused the picker's credentials; log in again"),
    ],
)
async def test_bad_credentials_get_one_line(cluster, discover, caplog, user, message):
    with pytest.raises(SetupError, match=message) as caught:
        await (await discover(kubeconfig=str(cluster.kubeconfig(user=user)), **SELECTOR)).fails()
    assert "\n" not in str(caught.value)
    assert caplog.messages == []


@pytest.mark.parametrize("text", ["", "token: [secret", "- a list", "kind: Config", "contexts: [{}]"])
async def test_a_broken_kubeconfig_gets_one_line(discover, tmp_path, text):
    (tmp_path / "config").write_text(text)
    with pytest.raises(SetupError, match=f"kubeconfig {tmp_path}/config") as caught:
        await discover(kubeconfig=str(tmp_path / "config"), **SELECTOR)
    assert "\n" not in str(caught.value)
    assert "secret" not in str(caught.value).replace(str(tmp_path), "")


async def test_a_server_that_another_authority_signed_is_not_trusted(cluster, discover, tmp_path, caplog):
    config = yaml.safe_load(cluster.kubeconfig().read_text())
    config["clusters"][0]["cluster"]["certificate-authority-data"] = base64.b64encode(
        cluster.client_certificate
    ).decode()
    (tmp_path / "config").write_text(yaml.safe_dump(config))
    running = await discover(kubeconfig=str(tmp_path / "config"), **SELECTOR)
    await running.until(lambda: caplog.records)
    assert "CERTIFICATE_VERIFY_FAILED" in caplog.records[0].cause
    assert not running.pool.ready


async def test_a_pod_follows_its_rotating_token(namespace, discover, pod_files, relay, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(relay.port))
    monkeypatch.setattr(client, "CREDENTIALS_SECONDS", 0)
    (pod_files / "token").write_text(namespace.account("first", PODS))
    running = await discover(**SELECTOR)
    await running.serves()
    namespace.pod("a", "127.0.0.2")
    await running.serves(A)
    assert running.discovery.proxy is None

    async with relay.cut():
        (pod_files / "token").write_text(namespace.account("second", PODS) + "\n")
        binding = manifest("rbac.authorization.k8s.io/v1", "RoleBinding", f"{namespace.name}-first")
        namespace.cluster.delete(namespace.cluster.get(binding, namespace.name))
        await running.until(lambda: not namespace.allows("first", PODS[0]))
        namespace.pod("b", "127.0.0.3")
    await running.serves(A, B)


async def test_a_pod_with_no_token_is_told_how_to_get_one(discover, pod_files):
    (pod_files / "token").unlink()
    with pytest.raises(SetupError, match="set automountServiceAccountToken"):
        await discover(**SELECTOR)


def test_the_kubernetes_package_is_imported_only_for_a_kubeconfig():
    check = "import sys, epp.cli.app, epp.datalayer.discovery; sys.exit('kubernetes' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], cwd=ROOT, check=True)


LOGIN_SCRIPT = """#!/bin/sh
cd "$(dirname "$0")"
echo "$KUBERNETES_EXEC_INFO" >> asked
echo "Open the link to log in" >&2
while [ ! -e credential.json ]; do sleep 0.02; done
cat credential.json
"""


async def test_a_credential_command_runs_as_under_kubectl(cluster, discover, tmp_path, capsys):
    """It is found beside the kubeconfig, is told of the cluster, and its prompt shows while it still waits."""
    (script := tmp_path / "bin" / "login").parent.mkdir()
    script.write_text(LOGIN_SCRIPT)
    script.chmod(0o755)
    user = command("./bin/login")
    user["exec"]["provideClusterInfo"] = True
    config = yaml.safe_load(cluster.kubeconfig(user=user).read_text())
    section = config["clusters"][0]["cluster"]
    section["extensions"] = [{"name": "client.authentication.k8s.io/exec", "extension": {"audience": "a"}}]
    (tmp_path / "config").write_text(yaml.safe_dump(config))

    starting = asyncio.ensure_future(discover(kubeconfig=str(tmp_path / "config"), **SELECTOR))
    await eventually(lambda: "Open the link" in capsys.readouterr().err, "the prompt")
    write_credential(script.parent / "next.json", cluster.token)
    (script.parent / "next.json").rename(script.parent / "credential.json")
    await (await starting).serves()
    told = json.loads((script.parent / "asked").read_text())["spec"]["cluster"]
    assert (told["server"], told["config"]) == (section["server"], {"audience": "a"})
    assert base64.b64decode(told["certificate-authority-data"]).startswith(b"-----BEGIN CERTIFICATE")


async def test_a_credential_command_may_give_a_certificate_and_runs_again_when_it_expires(cluster, tmp_path):
    def write(expiry):
        pair = {
            "clientCertificateData": cluster.client_certificate.decode(),
            "clientKeyData": cluster.client_key.decode(),
        }
        status = pair | {"expirationTimestamp": f"{expiry}-01-01T00:00:00Z"}
        path.write_text(json.dumps({"apiVersion": "client.authentication.k8s.io/v1", "status": status}))

    path, runs = tmp_path / "credential.json", tmp_path / "runs"
    user = command("sh", "-c", 'echo run >> "$0"; cat "$1"', str(runs), str(path))
    source = credentials.Kubeconfig(str(cluster.kubeconfig(user=user)), "")
    for expiry in (2000, 2999, 2999):
        write(expiry)
        async with client.Client(source) as api:
            assert (await api.call("GET", "/api/v1/namespaces"))["items"]
    assert runs.read_text().split() == ["run"] * 2
