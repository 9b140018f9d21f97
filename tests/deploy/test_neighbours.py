"""Helm on a real API server, installing onto a Gateway that has policies and other releases."""

import re

import pytest
import yaml

from tests.harness.chart import CHART, REQUIRED, HelmError, Release, helm, merged
from tests.harness.kube import manifest

GATEWAY = {"group": "gateway.networking.k8s.io", "kind": "Gateway"}
ENOUGH = {"connection": {"bufferLimit": "1Gi"}, "http2": {"initialStreamWindowSize": 1 << 26}}


@pytest.fixture
def install(gateway_crds, namespace):
    """Returns the notes and the release."""
    kubeconfig = namespace.cluster.kubeconfig()

    def install(values=None, name="my-pool"):
        arguments = "upgrade", "--install", name, CHART, f"--namespace={namespace.name}", "--output=yaml"
        report = yaml.safe_load(helm(*arguments, values=merged(REQUIRED, values or {}), kubeconfig=kubeconfig))
        return report["info"]["notes"], Release(report["manifest"])

    return install


def policy(kind, name="theirs", gateway="inference-gateway", **spec):
    targets = {} if "targetSelectors" in spec else {"targetRefs": [GATEWAY | {"name": gateway}]}
    return manifest("gateway.envoyproxy.io/v1alpha1", kind, name, spec=targets | spec)


def test_the_chart_makes_way_for_the_gateways_own_client_policy(install, namespace):
    namespace.apply(policy("ClientTrafficPolicy", "unrelated", "another-gateway"))
    namespace.apply(policy("ClientTrafficPolicy", connection={"bufferLimit": "100M"}, targetSelectors=[GATEWAY]))
    with pytest.raises(HelmError, match=r"theirs takes precedence .* lacks http2\.initialStreamWindowSize 64Mi\. Add"):
        install()

    namespace.apply(policy("ClientTrafficPolicy", **ENOUGH))
    notes, release = install()
    assert "WARNING" not in notes
    assert "ClientTrafficPolicy" not in release.kinds

    notes, _ = install({"gateway": {"allowEscapedSlashes": True}})
    assert "lacks path.escapedSlashesAction KeepUnchanged" in notes, "a release that runs can always be upgraded"


def test_a_second_release_needs_the_first_ones_policy_to_suffice(install):
    _, first = install(name="first")
    with pytest.raises(HelmError, match=r"first-epp takes precedence .* lacks connection\.bufferLimit 128Mi"):
        install({"maxBodySize": "128Mi"}, "second")
    notes, second = install(name="second")
    assert "WARNING" not in notes
    # It takes over, with no change to the listener, if the first is uninstalled.
    assert second.find("ClientTrafficPolicy")["spec"] == first.find("ClientTrafficPolicy")["spec"]


def test_the_gateways_external_processors_are_not_dropped_unasked(install, namespace):
    guard = {"backendRefs": [{"name": "guard", "port": 9000}], "processingMode": {"response": {}}}
    namespace.apply(policy("EnvoyExtensionPolicy", extProc=[guard]))
    with pytest.raises(HelmError, match=r"set gateway\.extProc to") as refusal:
        install()

    suggested = yaml.safe_load(re.search(r"extProc to (\[.*\])\. To do", str(refusal.value))[1])
    notes, release = install({"gateway": {"extProc": suggested}, "responseBodies": True})
    processors = release.find("EnvoyExtensionPolicy")["spec"]["extProc"]
    assert [entry["backendRefs"][0]["name"] for entry in processors] == ["guard", "my-pool-epp"]
    assert "cut responses short" in notes
    assert "WARNING" not in install({"gateway": {"extProc": []}})[0]


def test_an_upgrade_keeps_the_replicas_key(install):
    first, again, other = (install({"gateway": {"mode": "ai-gateway"}}, name)[1] for name in ("a", "a", "b"))
    assert first.find("Secret")["data"] == again.find("Secret")["data"] != other.find("Secret")["data"]


def test_tls_is_not_switched_under_running_pickers_unasked(install):
    tls = {"tls": {"secretName": "picker"}}
    install()
    with pytest.raises(HelmError, match="install a second release"):
        install(tls)
    install(merged(tls, {"tls": {"allowInterruption": True}}))
    install(tls)
    with pytest.raises(HelmError, match="turning TLS on or off"):
        install()
