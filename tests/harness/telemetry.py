"""An in-process Director's metrics and metrics port."""

import asyncio
import contextlib

import httpx
from prometheus_client.parser import text_string_to_metric_families

from epp.cli.main import main
from epp.telemetry import port
from epp.telemetry.exposition import Exposition
from epp.telemetry.observers import observe
from tests.harness.processes import free_port


class Page:
    """A metrics page as Prometheus's own parser reads it. Calling it sums the matching series, which must exist."""

    def __init__(self, text):
        self.samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    @classmethod
    def of(cls, metrics):
        return cls(b"".join(Exposition(metrics).pieces()).decode())

    def series(self, name, /, **labels):
        return [sample for sample in self.samples if sample.name == name and labels.items() <= sample.labels.items()]

    def __call__(self, name, /, **labels):
        series = self.series(name, **labels)
        assert series, f"no {name} with {labels}"
        return sum(sample.value for sample in series)


@contextlib.asynccontextmanager
async def metrics_port(director, tracing=False, **settings):
    """Yields a client of the port."""
    number = free_port()
    async with (
        observe(director, tracing=tracing) as telemetry,
        port.serve(telemetry, port.Settings(host="127.0.0.1", port=number, **settings)),
        httpx.AsyncClient(base_url=f"http://127.0.0.1:{number}", timeout=60, verify=False) as client,
    ):
        yield client


async def run_command(capsys, *arguments):
    """Runs `epp` beside the event loop that serves it. Returns the exit status, and all that it printed."""
    status = await asyncio.to_thread(main, [str(word) for word in arguments])
    printed = capsys.readouterr()
    return status, printed.out + printed.err
