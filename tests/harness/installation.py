"""A release of the chart at work, with no cluster: its picker, and Envoy as its gateway would configure it."""

import contextlib
import json

import httpx

from tests.harness import gateways
from tests.harness.backend import Backend
from tests.harness.chart import Pod, merged, render
from tests.harness.envoy import Envoy
from tests.harness.processes import eventually, free_port

HOSTS = ["127.0.0.2", "127.0.0.3"]


class Installation:
    """The picker finds its pods in a file, at first `HOSTS`. Tests may share one, and each bring their own Envoy."""

    def __init__(self, folder, values):
        self.folder, self.port, self.mode = folder, free_port(*HOSTS), values["gateway"]["mode"]
        self._endpoints = folder / "endpoints.json"
        self._write(HOSTS)
        source = {"type": "file-discovery", "parameters": {"path": str(self._endpoints), "watchFile": True}}
        config = {
            "plugins": [*values.get("config", {}).get("plugins", [{"type": "marginal-cost-scorer"}]), source],
            "dataLayer": {"discovery": {"pluginRef": "file-discovery"}},
        }
        local = {"modelServers": {"targetPorts": [{"number": self.port}]}, "metrics": {"auth": False}, "config": config}
        self.values = merged(values, local)
        self.release = render(self.values)
        self.pod = Pod(self.release, folder)

    def __enter__(self):
        self.picker = self.pod.picker()
        return self

    def __exit__(self, *_):
        self.picker.kill()

    def _write(self, hosts):
        draft = self._endpoints.with_suffix(".new")
        draft.write_text(json.dumps({"endpoints": [{"address": host, "port": self.port} for host in hosts]}))
        draft.rename(self._endpoints)

    async def scale(self, hosts):
        self._write(hosts)
        await eventually(lambda: len(self.in_flight()) == len(hosts))

    def in_flight(self):
        """The picker's count for each address."""
        status = httpx.get(f"{self.picker.metrics_url}/status", timeout=60, verify=False).raise_for_status().json()
        return {endpoint["address"]: endpoint["in_flight"] for endpoint in status["endpoints"]}

    @contextlib.asynccontextmanager
    async def backends(self):
        async with contextlib.AsyncExitStack() as exits:
            yield [await exits.enter_async_context(Backend(host, self.port)) for host in HOSTS]

    @contextlib.asynccontextmanager
    async def gateway(self, values=None, beside=(), hosts=HOSTS, edit=lambda config: config, processors=None):
        """Yields a client of an Envoy.

        `values` change only what the gateway sees, and `beside` is what else it has. `processors` gives the ports
        behind the Services of external processors, by name. `edit` takes Envoy's config and returns the one to use.
        """
        if self.mode == "sidecar":
            envoy = self.pod.sidecar(self.picker)
        else:
            release = (render(self.values, values) if values else self.release).beside(*beside)
            ports = {"my-pool-epp": [self.picker.port]} | (processors or {})
            config = gateways.envoy_gateway(release, port := free_port(), ports, hosts)
            envoy = Envoy(self.folder, edit(config), port)
        limits = httpx.Limits(max_connections=None)
        with envoy:
            async with httpx.AsyncClient(base_url=envoy.url, timeout=60, limits=limits, verify=False) as client:
                yield client
