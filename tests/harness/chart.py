"""The real Helm, and a stand-in for the kubelet that runs what it renders."""

import base64
import json
import subprocess
import sys

import yaml

from tests.harness.envoy import Envoy
from tests.harness.picker import Picker
from tests.harness.processes import free_port
from tests.harness.tools import ROOT, program

CHART = ROOT / "charts" / "epp"
MODES = ["envoy-gateway", "ai-gateway", "sidecar"]
REQUIRED = {"image": {"repository": "epp"}, "modelServers": {"matchLabels": {"app": "model"}}}


class HelmError(Exception):
    pass


def merged(*layers):
    result = {}
    for layer in layers:
        for key, value in layer.items():
            result[key] = merged(result.get(key) or {}, value) if isinstance(value, dict) else value
    return result


def helm(*arguments, values=None, kubeconfig="/dev/null"):
    command = [program("helm"), *arguments, f"--kubeconfig={kubeconfig}", *(["--values=-"] if values else [])]
    done = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True, timeout=240)
    if done.returncode:
        raise HelmError(done.stdout + done.stderr)
    return done.stdout


def render(*layers, name="my-pool", namespace="default", chart=CHART):
    return Release(helm("template", name, chart, f"--namespace={namespace}", values=merged(REQUIRED, *layers)))


class Release:
    def __init__(self, manifest):
        self.objects = [item for item in yaml.load_all(manifest, yaml.CSafeLoader) if item]
        self.kinds = {item["kind"] for item in self.objects}

    def beside(self, *others):
        """With other objects or releases, which were in the cluster first."""
        objects = [item for other in others for item in (other.objects if isinstance(other, Release) else [other])]
        return Release(yaml.safe_dump_all([*objects, *self.objects]))

    def find(self, kind, suffix=""):
        (item,) = [i for i in self.objects if i["kind"] == kind and i["metadata"]["name"].endswith(suffix)]
        return item

    @property
    def pod(self):
        return self.find("Deployment", "-epp")["spec"]["template"]


class Pod:
    """The picker's pod, with its volumes under `folder`. Only paths, ports and listening addresses are changed."""

    def __init__(self, release, folder, secrets=()):
        self.release, self.folder = release, folder
        self.spec = release.pod["spec"]
        (self.container,) = self.spec["containers"]
        self.admin_port = free_port()
        self._secrets = {
            item["metadata"]["name"]: item for item in (*release.objects, *secrets) if item["kind"] == "Secret"
        }
        volumes = {volume["name"]: volume for volume in self.spec["volumes"]}
        for mount in self.container["volumeMounts"]:
            target = folder / mount["mountPath"].lstrip("/")
            target.mkdir(parents=True)
            for name, content in self._files(volumes[mount["name"]]).items():
                (target / name).write_text(content)

    def _files(self, volume):
        if "configMap" in volume:
            return self.release.find("ConfigMap", volume["configMap"]["name"])["data"]
        return self.secret(volume["secret"]["secretName"]) if "secret" in volume else {}

    def secret(self, name):
        return {key: base64.b64decode(value).decode() for key, value in self._secrets[name]["data"].items()}

    def _local(self, text):
        return text.replace("/etc/epp/", f"{self.folder}/etc/epp/")

    @property
    def env(self):
        def value(variable):
            source = variable.get("valueFrom", {})
            if source.get("fieldRef") == {"fieldPath": "metadata.name"}:
                return f"{self.release.find('Deployment', '-epp')['metadata']['name']}-5d8f7c9b6d-x7k2p"
            if "secretKeyRef" in source:
                return self.secret(source["secretKeyRef"]["name"])[source["secretKeyRef"]["key"]]
            return variable["value"]

        return {variable["name"]: self._local(value(variable)) for variable in self.container["env"]}

    def picker(self, kubeconfig=None, env=None, **more):
        """With no kubeconfig, the flags that find pods are left out, and the config must find them."""
        env = self.env | (env or {})
        env["PYTHONPATH"] = ":".join(filter(None, [env.get("PYTHONPATH"), str(ROOT)]))
        arguments = list(map(self._local, self.container["args"]))
        if kubeconfig:
            arguments.append(f"--kubeconfig={kubeconfig}")
        else:
            arguments = [word for word in arguments if not word.startswith(("--pool=", "--endpoint-", "--namespace="))]
        return Picker(self.folder, *arguments, env=env, **more)

    def check_config(self):
        command = [sys.executable, "-m", "epp", "check", self.folder / "etc/epp/config/config.yaml"]
        subprocess.run(command, env=self.env, cwd=ROOT, check=True)

    def sidecar(self, picker):
        (container,) = self.spec["initContainers"]
        path = container["args"][container["args"].index("--config-path") + 1]
        config = yaml.safe_load((self.folder / path.lstrip("/")).read_text())
        port = free_port()
        ports = {container["ports"][0]["containerPort"]: port, 9002: picker.port, 9901: self.admin_port}

        def rebind(node):
            if "port_value" in node:
                node |= {"address": "127.0.0.1", "port_value": ports[node["port_value"]]}
            return node

        return Envoy(self.folder, json.loads(json.dumps(config), object_hook=rebind), port)

    @property
    def pre_stop(self):
        command = self.container["lifecycle"]["preStop"]["exec"]["command"]
        return [str(self.admin_port) if word == "9901" else self._local(word) for word in command]
