"""The demo's pool of simulated servers, and the picker's files for it."""

import json
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

from epp.requestcontrol.admission import ROLE_LABEL
from epp.simulation.demo.server import SimulatedServer
from epp.simulation.demo.tensor_server import SimulatedTensorServer

ADAPTER = "simulated-lora"
SPLIT_TOKENS = 4096

_SERVERS = 3
_CONFIG = f"""
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
- type: marginal-cost-scorer
- type: prefill-filter
- type: decode-filter
- type: prefix-based-pd-decider
  parameters: {{nonCachedTokens: {SPLIT_TOKENS}}}
- type: disagg-profile-handler
  parameters: {{deciders: {{prefill: prefix-based-pd-decider}}}}
schedulingProfiles:
- name: prefill
  plugins: [{{pluginRef: prefill-filter}}, {{pluginRef: marginal-cost-scorer}}]
- name: decode
  plugins: [{{pluginRef: decode-filter}}, {{pluginRef: marginal-cost-scorer}}]
"""


@dataclass(frozen=True, slots=True)
class SimulatedPool:
    servers: list[str]
    """The addresses of the language-model servers. The last has the adapter."""
    prefiller: str
    """Empty under the user's own config, which may have no use for one."""
    tensor_server: str
    picker_flags: list[str]


async def start_pool(running: AsyncExitStack, folder: Path, config_file: str | None) -> SimulatedPool:
    prefillers = {}
    if not config_file:
        prefiller = SimulatedServer()
        prefillers[await running.enter_async_context(prefiller)] = prefiller
        config_file = str(folder / "config.yaml")
        (folder / "config.yaml").write_text(_CONFIG)
    servers = [
        await running.enter_async_context(SimulatedServer(adapters=[ADAPTER] * (n == _SERVERS), prefillers=prefillers))
        for n in range(1, _SERVERS + 1)
    ]
    tensor_server = await running.enter_async_context(SimulatedTensorServer())
    entries = [
        *(_entry(f"llm-{n}", address, {}) for n, address in enumerate(servers, 1)),
        *(_entry("prefill", address, {ROLE_LABEL: "prefill"}) for address in prefillers),
        _entry("oip", tensor_server, {"llm-d.ai/engine-type": "mlserver"}),
    ]
    (endpoints_file := folder / "endpoints.json").write_text(json.dumps({"endpoints": entries}))
    flags = [f"--endpoints-file={endpoints_file}", f"--config-file={config_file}"]
    return SimulatedPool(servers, next(iter(prefillers), ""), tensor_server, flags)


def _entry(name: str, address: str, labels: dict[str, str]) -> dict[str, object]:
    host, _, port = address.rpartition(":")
    return {"name": name, "address": host, "port": port, "labels": labels}
