"""A picker behind a real Envoy, set up as the Go picker was when its behaviour was recorded."""

import base64
import contextlib
import json
import signal

import httpx
from aiohttp import web
from google.protobuf import json_format, struct_pb2

from tests.harness.backend import Backend
from tests.harness.envoy import Envoy, typed
from tests.harness.picker import Picker
from tests.harness.processes import eventually, free_port

SCORERS = {"queue-scorer": 2, "kv-cache-utilization-scorer": 2, "prefix-cache-scorer": 3}
OBJECTIVES = [
    *(
        {"kind": "InferenceObjective", "metadata": {"name": name}, "spec": {"priority": priority}}
        for name, priority in (("batch", -1), ("gold", 10))
    ),
]
SUBSET_HINT = typed(
    "envoy.filters.http.header_to_metadata",
    "filters.http.header_to_metadata.v3.Config",
    request_rules=[
        {
            "header": "x-subset",
            "remove": True,
            "on_header_present": {
                "metadata_namespace": "envoy.lb.subset_hint",
                "key": "x-gateway-destination-endpoint-subset",
                "type": "PROTOBUF_VALUE",
                "encode": "BASE64",
            },
        }
    ],
)


def subset_header(hint):
    return "x-subset", base64.b64encode(json_format.ParseDict(hint, struct_pb2.Value()).SerializeToString()).decode()


def chart_config(*plugins, members=(), **sections):
    """The default of llm-d's chart, with more `plugins`, of which `members` join the profile."""
    weighted = [{"pluginRef": name, "weight": weight} for name, weight in SCORERS.items()]
    return {
        "plugins": [*({"type": name} for name in SCORERS), *plugins],
        "schedulingProfiles": [{"name": "default", "plugins": [*({"pluginRef": name} for name in members), *weighted]}],
        **sections,
    }


def page(waiting=0, running=0, kv=0):
    figures = {"num_requests_waiting": waiting, "num_requests_running": running, "kv_cache_usage_perc": kv}
    return "".join(f"vllm:{name} {figure}\n" for name, figure in figures.items())


async def broken_page(_):
    return web.Response(status=500)


class Rig:
    """One picker serves every set-up: its config is reloaded, and its endpoints are in a file that it follows."""

    def __init__(self, folder):
        self.folder, self.exits = folder, contextlib.AsyncExitStack()
        self.config = chart_config()

    async def start(self, rewrites):
        folder, enter = self.folder, self.exits.enter_context
        rules = [
            {"matches": [{"model": {"value": name}}], "targets": [{"modelRewrite": target}]}
            for name, target in rewrites.items()
        ]
        objects = [
            *OBJECTIVES,
            {"kind": "InferenceModelRewrite", "metadata": {"name": "alias"}, "spec": {"rules": rules}},
        ]
        items = [{"apiVersion": "llm-d.ai/v1alpha2", **each} for each in objects]
        self._write("objectives", {"kind": "List", "items": items})
        self._write("config", self.config)
        self._write("endpoints", {"endpoints": []})
        files = [f"--{name}-file={folder / name}.json" for name in ("objectives", "config", "endpoints")]
        self.picker = enter(Picker(folder, *files, "--drain-timeout=1s", transport="direct"))
        self.client = await self.gateway()

    async def gateway(self, wiring=None):
        envoy = self.exits.enter_context(Envoy.before(self.folder, self.picker, wiring=wiring, filters=[SUBSET_HINT]))
        return await self.exits.enter_async_context(httpx.AsyncClient(base_url=envoy.url, timeout=60, verify=False))

    async def backends(self, hosts, port=None):
        port = port or free_port(*hosts)
        return [await self.exits.enter_async_context(Backend(host, port)) for host in hosts]

    async def configure(self, config):
        if config != self.config:
            self.config, before = config, self.picker.metric("epp_config_reloads_total")
            self._write("config", config)
            self.picker.popen.send_signal(signal.SIGHUP)
            await eventually(lambda: self.picker.metric("epp_config_reloads_total") > before)
            assert self.picker.metric("epp_config_last_reload_successful") == 1, self.picker.log

    async def have(self, pods, pages):
        """Makes `pods` the pool, by name, and waits until the picker has read their `pages`."""
        entries = [{"name": name, "address": pod.host, "port": pod.port} for name, pod in pods.items()]
        self._write("endpoints", {"endpoints": entries})
        expected = {}
        for pod, figures in zip(pods.values(), pages, strict=False):
            pod.metrics = page(*figures) if figures else broken_page
            expected[pod.address] = figures or (None,) * 3

        def read():
            fields = ("waiting", "running", "kv_cache_usage")
            return {each["address"]: tuple(each[name] for name in fields) for each in self.read("/status")["endpoints"]}

        await eventually(lambda: read() == expected, f"the pages {expected}")

    def read(self, path):
        return httpx.get(self.picker.metrics_url + path, timeout=60, verify=False).json()

    def _write(self, name, content):
        (fresh := self.folder / "fresh").write_text(json.dumps(content))
        fresh.replace(self.folder / f"{name}.json")
