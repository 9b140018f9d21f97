"""The real `epp` command, on loopback."""

import sys

import grpc
import httpx
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from tests.harness.processes import Process, free_port, listening
from tests.harness.tools import ROOT

TRANSPORTS = ["grpcio", "direct"]


def health(port, service=""):
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service), timeout=30)
    return health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status)


class Picker(Process):
    """Plain text, with an open metrics port, unless `flags` say otherwise: the last occurrence of a flag wins."""

    def __init__(self, folder, *flags, config=None, transport="direct", ports=None, env=None, wait=True, prefix=()):
        self.port, self.health_port, self.metrics_port = ports or (free_port(), free_port(), free_port())
        self.metrics_url = f"http://127.0.0.1:{self.metrics_port}"
        command = [
            *prefix,
            *(sys.executable, "-m", "epp", "--bind-address=127.0.0.1", f"--transport={transport}"),
            *(f"--grpc-port={self.port}", f"--grpc-health-port={self.health_port}"),
            *(f"--metrics-port={self.metrics_port}", "--secure-serving=false", "--metrics-endpoint-auth=false"),
            *(["--config-text", config] if config else []),
            *flags,
        ]
        # The checkout is on the path so that a config can name a plugin from the tests.
        super().__init__(command, folder / f"epp-{self.port}.log", env={"PYTHONPATH": str(ROOT), **(env or {})})
        if wait:
            self.wait_until(lambda: listening(self.health_port) and self.health() == "SERVING", "the picker")

    def health(self, service=""):
        return health(self.health_port, service)

    def samples(self):
        page = httpx.get(f"{self.metrics_url}/metrics", timeout=30, verify=False).raise_for_status().text
        return [sample for family in text_string_to_metric_families(page) for sample in family.samples]

    def metric(self, name, /, **labels):
        """The sum of the matching series."""
        return sum(s.value for s in self.samples() if s.name == name and labels.items() <= s.labels.items())
