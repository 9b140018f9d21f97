"""A picker and an Envoy in front of real model servers, and the clients that call through them."""

import contextlib
import json
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import httpx

from tests.harness.envoy import Envoy
from tests.harness.picker import Picker
from tests.harness.processes import wait_for
from tests.harness.tools import python_environment

NOT_LOADED = "is not loaded on any endpoint"


def tensor(name, datatype, shape, data):
    return {"name": name, "datatype": datatype, "shape": shape, "data": data}


def call(model, *inputs, **options):
    """`options` are those of tritonclient's `infer`."""
    return {"model": model, "inputs": inputs, "options": options}


def ask(method, *arguments, **options):
    """Any other method of the client."""
    return {"method": method, "arguments": arguments, "options": options}


class Gateway(contextlib.ExitStack):
    """A pool has one target port, so a gateway carries REST or gRPC. No pod is labelled with its engine."""

    def __init__(self, folder, servers, *flags, grpc=False, lists_are_readable=True, **picker):
        super().__init__()
        self.grpc = grpc
        self._file = folder / f"endpoints-{uuid.uuid4().hex}.json"
        self.set_servers(servers)
        with contextlib.ExitStack() as started:
            flags = (f"--endpoints-file={self._file}", "--drain-timeout=0s", *flags)
            self.picker = started.enter_context(Picker(folder, *flags, **picker))
            self.envoy = started.enter_context(Envoy.before(folder, self.picker))
            limits = httpx.Limits(max_connections=None)
            self.http = started.enter_context(httpx.Client(base_url=self.envoy.url, timeout=120, limits=limits))
            if lists_are_readable:
                self.wait_for_model_lists()
            self.push(started.pop_all())

    def set_servers(self, servers):
        draft = self._file.with_suffix(".draft")
        draft.write_text(json.dumps({"endpoints": [server.endpoint(self.grpc) for server in servers]}))
        draft.replace(self._file)

    def wait_for_model_lists(self):
        """The picker refuses an unknown model itself only once it has read every list."""
        wait_for(lambda: NOT_LOADED in self._ask_about("no-such-model"), f"model lists ({self.picker.log_path})")

    def _ask_about(self, model):
        if not self.grpc:
            return self.http.get(f"/v2/models/{model}").text
        with grpc.insecure_channel(self.envoy.address) as channel:
            try:
                method = channel.unary_unary("/inference.GRPCInferenceService/ModelMetadata")
                return repr(method(b"\n%c%b" % (len(model), model.encode()), timeout=60))
            except grpc.RpcError as error:
                return error.details()

    def send(self, client, calls, at_once=1):
        """Answers come in the order of `calls`, as clients.py describes them."""
        if client == "json":
            with ThreadPoolExecutor(at_once) as threads:
                return list(threads.map(self._post, calls))
        environment, script = ("kserve", "kserve_clients.py") if "kserve" in client else ("triton", "clients.py")
        python, script = python_environment(environment) / "bin" / "python", Path(__file__).with_name(script)
        command = [python, script, client, self.envoy.address, str(at_once)]
        return json.loads(subprocess.check_output(command, input=json.dumps(calls), text=True, timeout=200))

    def _post(self, call):
        body = {"inputs": call["inputs"], **({"parameters": call["options"]} if call["options"] else {})}
        response = self.http.post(f"/v2/models/{call['model']}/infer", json=body)
        if not response.is_success:
            return {"code": str(response.status_code), "error": response.json().get("error", response.text)}
        return {output["name"]: output["data"] for output in response.json()["outputs"]}
