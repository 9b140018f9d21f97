"""The chart on a real API server, with the picker and Envoy run as it renders them."""

import asyncio
import base64
import contextlib
import hashlib
import json
import re
import resource
import sys

import grpc
import httpx
import pytest
import yaml

from tests.harness import gateways
from tests.harness.backend import Backend
from tests.harness.chart import CHART, MODES, REQUIRED, Pod, Release, helm, merged, render
from tests.harness.envoy import Envoy
from tests.harness.installation import HOSTS
from tests.harness.kube import manifest, rule
from tests.harness.processes import Process, eventually, free_port, listening, wait_for
from tests.harness.tools import ROOT, system_program
from tests.harness.valkey import Valkey, write_certificate

PLUGIN = """
import epp

class NamedPod(epp.Scorer):
    def score(self, request, endpoints):
        return [float(e.pod == request.headers.get("x-pod")) for e in endpoints]

class Report(epp.ResponseHeaders):
    def on_headers(self, request, response):
        response.set_header("x-priority", str(request.priority))
"""
CUSTOM = {
    "pluginFiles": {"my_plugins.py": PLUGIN},
    "config": {
        "plugins": [
            {"type": "my_plugins:NamedPod", "name": "named"},
            {"type": "my_plugins:Report"},
            {"type": "max-score-picker"},
        ],
        "schedulingProfiles": [
            {"name": "default", "plugins": [{"pluginRef": "named"}, {"pluginRef": "max-score-picker"}]}
        ],
    },
    "objectives": [{"name": "urgent", "priority": 7}],
}
EVERYTHING = merged(
    CUSTOM,
    {
        "image": {"pullSecrets": [{"name": "registry"}]},
        "modelServers": {"targetPorts": [{"number": 8000}, {"number": 8001}], "metricsPort": 8002},
        "gateway": {
            "sectionName": "http",
            "hostnames": ["*.example.com"],
            "matches": [{"headers": [{"name": "x-a", "value": "b"}]}],
            "allowUnderscoresInHeaders": True,
            "allowEscapedSlashes": True,
            "placeholderAddress": "192.0.2.1",  # Reserved for documentation. A dry run stores nothing.
        },
        "inferencePool": {"create": True},
        "replicas": 3,
        "state": {"tlsSecret": "store", "valkey": {"enabled": True}},
        "metrics": {
            "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
            "dashboard": {"enabled": True},
        },
        "networkPolicy": {"enabled": True, "metricsFrom": [{"namespaceSelector": {}}]},
        "kvEvents": {"enabled": True},
        "env": [{"name": "A", "value": "b"}],
        "podLabels": {"a": "b"},
        "podAnnotations": {"a": "b"},
        "priorityClassName": "high",
        "nodeSelector": {"a": "b"},
        "tolerations": [{"operator": "Exists"}],
        "affinity": {"podAffinity": {}},
        "volumes": [{"name": "more", "emptyDir": {}}],
        "volumeMounts": [{"name": "more", "mountPath": "/more"}],
    },
)


@pytest.fixture
async def exits():
    async with contextlib.AsyncExitStack() as exits:
        yield exits


def check_on_the_server(namespace, objects):
    """Pod templates must also meet the restricted Pod Security Standard."""
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    namespace.cluster.patch(manifest("v1", "Namespace", namespace.name), {"metadata": {"labels": labels}})
    for item in objects:
        namespace.apply(item, dry_run=True)
        if item["kind"] == "Deployment":
            spec = {key: v for key, v in item["spec"]["template"]["spec"].items() if key != "priorityClassName"}
            namespace.apply(manifest("v1", "Pod", "probe", spec=spec), dry_run=True)
            containers = spec["containers"] + spec.get("initContainers", [])
            assert all(container["securityContext"]["readOnlyRootFilesystem"] for container in containers)


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_passes_a_strict_dry_run(gateway_crds, namespace, mode):
    grpc_pool = {"modelServers": {"protocol": "grpc"}, "leaderElection": True, "responseBodies": True}
    grpc_pool["kvEvents"] = {"listen": True}
    tls = {} if mode == "sidecar" else {"tls": {"secretName": "picker"}}
    for values in ({}, EVERYTHING, merged(EVERYTHING, grpc_pool, tls)):
        check_on_the_server(namespace, render(values, {"gateway": {"mode": mode}}, namespace=namespace.name).objects)


def test_the_kind_example_passes_a_strict_dry_run(gateway_crds, namespace):
    folder = ROOT / "examples" / "kind"
    for name in ("gateway.yaml", "model-servers.yaml"):
        for item in Release((folder / name).read_text()).objects:
            namespace.apply(item, dry_run=True)
    values = yaml.safe_load((folder / "values.yaml").read_text())
    # An EndpointSlice cannot hold a loopback address. This one is reserved for documentation, and is never stored.
    for more in ({}, {"externalPicker": "192.0.2.1", "state": {"valkey": {"enabled": False}}}):
        release = render(values, more, namespace=namespace.name)
        check_on_the_server(namespace, release.objects)
    assert "Deployment" not in release.kinds


def test_getting_started_installs_what_its_later_commands_name(namespace):
    page = (ROOT / "docs/getting-started.md").read_text().replace("\\\n", "")
    (servers,) = Release((ROOT / re.search(r"kubectl apply -f (\S+)", page)[1]).read_text()).objects
    namespace.apply(servers, dry_run=True)
    name, chart, *flags = re.search(r"helm install (.*)", page)[1].split()
    release = Release(helm("template", name, ROOT / chart, f"--namespace={namespace.name}", *flags))
    check_on_the_server(namespace, release.objects)

    ((key, value),) = servers["spec"]["template"]["metadata"]["labels"].items()
    assert any(f"--endpoint-selector={key}={value}" in each["args"] for each in release.pod["spec"]["containers"])
    service, port = re.search(r"port-forward service/(\S+) \d+:(\d+)", page).groups()
    assert release.find("Service", service)["spec"]["ports"][0]["port"] == int(port)
    release.find("Deployment", re.search(r"port-forward deployment/(\S+)", page)[1])
    release.find("ServiceAccount", re.search(r"create token ([\w-]+)", page)[1])


def test_an_upgrade_keeps_the_generated_password(namespace):
    values = merged(REQUIRED, {"gateway": {"mode": "sidecar"}, "state": {"valkey": {"enabled": True}}})
    secrets = []
    for replicas in (1, 2):
        arguments = (
            "upgrade",
            "--install",
            "my-pool",
            CHART,
            f"--namespace={namespace.name}",
            f"--set=replicas={replicas}",
        )
        notes = helm(*arguments, values=values, kubeconfig=namespace.cluster.kubeconfig())
        secrets.append(namespace.cluster.get(manifest("v1", "Secret", "my-pool-epp-valkey"), namespace.name)["data"])
    assert secrets[0] == secrets[1]
    assert f"http://my-pool-epp.{namespace.name}.svc" in notes


class Deployed:
    """A release whose picker runs under its ServiceAccount's token, in front of pods at `HOSTS`."""

    def __init__(self, namespace, folder, exits, mode, port, *values, secrets=()):
        self.namespace, self.exits, self.mode = namespace, exits, mode
        basics = {"gateway": {"mode": mode}, "modelServers": {"targetPorts": [{"number": port}]}, "drainSeconds": 1}
        self.release = render(basics, *values, namespace=namespace.name)
        for item in self.release.objects:
            if "gateway" not in item["apiVersion"]:
                namespace.apply(item)
        for number, host in enumerate(HOSTS):
            namespace.pod(f"pod-{number}", host)
        self.pod = Pod(self.release, folder, secrets)
        self.account = self.pod.spec["serviceAccountName"]
        wait_for(lambda: namespace.allows(self.account, rule("", "pods", "list")), "the role")
        wait_for(lambda: namespace.allows(self.account, rule("authentication.k8s.io", "tokenreviews", "create")))
        wait_for(lambda: namespace.allows("my-pool-epp-metrics", {"nonResourceURLs": ["/metrics"], "verbs": ["get"]}))
        self._reader = {"authorization": f"Bearer {namespace.token('my-pool-epp-metrics')}"}

    def start(self, **more):
        kubeconfig = self.namespace.cluster.kubeconfig(self.namespace.token(self.account))
        self.picker = self.exits.enter_context(self.pod.picker(kubeconfig, **more))
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            assert self.picker.health(self.pod.container[probe]["grpc"]["service"]) == "SERVING"
        port = free_port()
        if self.mode == "sidecar":
            self.envoy = self.pod.sidecar(self.picker)
        elif self.mode == "ai-gateway":
            self.envoy = Envoy(self.pod.folder, gateways.ai_gateway(self.release, port, [self.picker.port]), port)
        else:
            config = gateways.envoy_gateway(self.release, port, [self.picker.port], HOSTS)
            self.envoy = Envoy(self.pod.folder, config, port)
        self.exits.enter_context(self.envoy)
        self.client = httpx.AsyncClient(base_url=self.envoy.url, timeout=60, limits=httpx.Limits(max_connections=None))
        self.exits.push_async_callback(self.client.aclose)
        return self

    def metric(self, name):
        page = httpx.get(f"{self.picker.metrics_url}/metrics", headers=self._reader, timeout=60).raise_for_status()
        lines = [line for line in page.text.splitlines() if line.partition(" ")[0].partition("{")[0] == name]
        return sum(float(line.rpartition(" ")[2]) for line in lines)

    def complete(self, prompt="hello", **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return self.client.build_request(
            "POST", "/v1/completions", json={"model": "m", "prompt": prompt}, headers=headers
        )


@pytest.fixture
async def backends(exits):
    port = free_port(*HOSTS)
    return [await exits.enter_async_context(Backend(host, port)) for host in HOSTS]


@pytest.mark.parametrize("bodies", [False, True], ids=["bodies-off", "bodies-on"])
@pytest.mark.parametrize("mode", MODES)
async def test_each_mode_serves_traffic(namespace, tmp_path, exits, backends, mode, bodies):
    values = {"responseBodies": bodies, "transport": "grpcio" if bodies else "direct"}
    deployed = Deployed(namespace, tmp_path, exits, mode, backends[0].port, CUSTOM, values).start()
    client = deployed.client

    for number in (1, 1, 0, 0, 1):
        answer = await client.send(deployed.complete(x_pod=f"pod-{number}", x_llm_d_inference_objective="urgent"))
        assert answer.json()["served_by"] == backends[number].address
        assert answer.headers["x-priority"] == "7"
    await eventually(lambda: deployed.metric("llm_d_epp_extproc_streams_inflight") == 0)
    assert deployed.metric("llm_d_epp_request_output_tokens_count") == (5 if bodies else 0)

    large = deployed.complete("x" * 6_000_000)
    assert (await client.send(large)).json()["sha256"] == hashlib.sha256(large.content).hexdigest()
    assert (await client.get("/v1/models")).status_code == 200

    # The first event arrives while the server holds the rest, and the picker counts the request until its end.
    stream = await client.send(deployed.complete(x_hold="stream", x_pod="pod-0"), stream=True)
    lines = stream.aiter_lines()
    assert "served_by" in await anext(lines)
    await client.send(deployed.complete())
    await eventually(lambda: deployed.metric("llm_d_epp_extproc_streams_inflight") <= 1)
    assert deployed.metric("llm_d_epp_extproc_streams_inflight") == 1
    backends[0].release.set()
    assert "data: [DONE]" in [line async for line in lines]
    await eventually(lambda: deployed.metric("llm_d_epp_extproc_streams_inflight") == 0)

    assert (await client.get(f"{deployed.picker.metrics_url}/metrics")).status_code == 401
    assert '"warning"' not in deployed.picker.log
    for denied in (
        rule("", "secrets", "list"),
        rule("", "pods/proxy", "get"),
        rule("coordination.k8s.io", "leases", "create"),
    ):
        assert not namespace.allows(deployed.account, denied)


@pytest.mark.parametrize("mode", MODES)
async def test_a_grpc_pool_carries_two_way_streams(namespace, tmp_path, exits, mode):
    port, method = free_port(*HOSTS), "/inference.GRPCInferenceService/ModelStreamInfer"

    async def echo(requests, _):
        async for request in requests:
            yield request

    service = {"ModelStreamInfer": grpc.stream_stream_rpc_method_handler(echo)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler(method.split("/")[1], service)])
    for host in HOSTS:
        server.add_insecure_port(f"{host}:{port}")
    await server.start()
    exits.push_async_callback(server.stop, 0)
    deployed = Deployed(namespace, tmp_path, exits, mode, port, {"modelServers": {"protocol": "grpc"}}).start()

    async with grpc.aio.insecure_channel(deployed.envoy.address) as channel:
        call = channel.stream_stream(method)(timeout=60)
        for number in b"123":
            request = b"\x0a\x01m\x1a\x01%c" % number  # model_name and id
            await call.write(request)
            assert await call.read() == request
        assert deployed.metric("llm_d_epp_extproc_streams_inflight") == 1
        await call.done_writing()
        assert await call.code() == grpc.StatusCode.OK
    await eventually(lambda: deployed.metric("llm_d_epp_extproc_streams_inflight") == 0)


@pytest.mark.parametrize("mode", ["envoy-gateway", "sidecar"])
async def test_fallback_lists_and_more_streams_than_envoys_default(namespace, tmp_path, exits, backends, mode):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))
    two = [*CUSTOM["config"]["plugins"][:2], {"type": "max-score-picker", "parameters": {"maxNumOfEndpoints": 2}}]
    values = {"config": {"plugins": two}, "transport": "direct"}
    deployed = Deployed(namespace, tmp_path, exits, mode, backends[0].port, CUSTOM, values).start()
    answer = (await deployed.client.send(deployed.complete(x_pod="pod-1"))).json()
    assert answer["served_by"] == backends[1].address
    assert answer["headers"]["x-gateway-destination-endpoint"] == f"{backends[1].address},{backends[0].address}"

    body = tmp_path / "body.json"
    body.write_text(json.dumps({"model": "m", "prompt": "hello"}))
    command = [
        system_program("h2load"),
        "-n1100",
        "-c11",
        "-m100",
        "-d",
        body,
        "-Hx-hold: headers",
        f"{deployed.envoy.url}/v1/completions",
    ]
    with Process(command, tmp_path / "h2load.log") as load:
        await eventually(lambda: sum(backend.active for backend in backends) == 1100, "1,100 open requests")
        for backend in backends:
            backend.release.set()
        await eventually(lambda: load.popen.poll() is not None)
        assert "1100 2xx" in load.log

    if mode == "envoy-gateway":
        await backends[1].__aexit__()
        assert (await deployed.client.send(deployed.complete(x_pod="pod-1"))).json()["served_by"] == backends[0].address


async def test_election_tls_and_the_bundled_valkey(namespace, tmp_path, exits, backends):
    folder = write_certificate(tmp_path / "certificate")
    files = {file.name: base64.b64encode(file.read_bytes()).decode() for file in folder.iterdir()}
    values = {"leaderElection": True, "tls": {"secretName": "picker"}, "state": {"valkey": {"enabled": True}}}
    secrets = [manifest("v1", "Secret", "picker", data=files)]
    deployed = Deployed(namespace, tmp_path, exits, "envoy-gateway", backends[0].port, values, secrets=secrets)
    (tmp_path / "valkey.conf").write_text(deployed.pod.secret("my-pool-epp-valkey")["valkey.conf"])
    store = exits.enter_context(Valkey(tmp_path, config=tmp_path / "valkey.conf"))
    credentials, service = deployed.pod.env["EPP_STATE_URL"].split("@")
    assert service == f"my-pool-epp-valkey.{namespace.name}.svc:6379"
    deployed.start(env={"EPP_STATE_URL": f"{credentials}@127.0.0.1:{store.port}"})

    assert (await deployed.client.send(deployed.complete())).status_code == 200
    await eventually(lambda: deployed.metric("epp_state_store_up") == 1)
    with pytest.raises(Exception, match=r"(?i)authentication required"):
        store.client().ping()
    lease = manifest("coordination.k8s.io/v1", "Lease", f"epp-{namespace.name}-my-pool-epp.llm-d.ai")
    assert namespace.cluster.get(lease, namespace.name)["spec"]["holderIdentity"]
    deployed.picker.stop(60)
    assert not namespace.cluster.get(lease, namespace.name)["spec"].get("holderIdentity")
    assert credentials.rpartition(":")[2] not in deployed.picker.log


async def test_a_sidecar_finishes_its_streams_before_the_picker_is_stopped(namespace, tmp_path, exits, backends):
    deployed = Deployed(namespace, tmp_path, exits, "sidecar", backends[0].port, {"drainSeconds": 120}).start()
    streams = [await deployed.client.send(deployed.complete(x_hold="stream"), stream=True) for _ in range(5)]
    _, script, admin_port, pause, limit = deployed.pod.pre_stop
    assert float(pause) + float(limit) < deployed.pod.spec["terminationGracePeriodSeconds"]

    with Process([sys.executable, script, admin_port, 0, limit], tmp_path / "pre-stop.log") as hook:

        async def told_to_reconnect():
            answer = await deployed.client.send(deployed.complete())
            return answer.raise_for_status().headers.get("connection") == "close"

        await eventually(told_to_reconnect)
        await asyncio.sleep(0.3)  # Several of the hook's polls, in which it must not give up.
        assert hook.popen.poll() is None
        for backend in backends:
            backend.release.set()
        assert all([(await stream.aread()).endswith(b"data: [DONE]\n\n") for stream in streams])
        await eventually(lambda: hook.popen.poll() is not None and deployed.envoy.popen.poll() is not None)
        assert hook.popen.returncode == 0, hook.log
    assert not listening(deployed.envoy.port)
