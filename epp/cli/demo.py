"""`epp demo`."""

import argparse
import asyncio
import contextlib
import signal
import sys
import tempfile
from pathlib import Path

from epp.cli.flags import TRANSPORTS, port
from epp.simulation.demo import envoy
from epp.simulation.demo.children import child, free_ports
from epp.simulation.demo.pool import start_pool
from epp.simulation.demo.tour import take_tour


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("epp demo", description="Run Envoy, the picker and model servers on loopback.")
    parser.add_argument("--once", action="store_true", help="exit after the sample requests")
    parser.add_argument("--endpoints", metavar="HOST:PORT,...", help="your own servers, in place of simulated ones")
    parser.add_argument("--config-file", metavar="PATH", help="the picker's config")
    parser.add_argument("--transport", choices=TRANSPORTS, default=TRANSPORTS[0], help="the picker's ext-proc server")
    parser.add_argument("--port", type=port, default=8080, help="Envoy's port, if it is free (default: 8080)")
    return parser


def main(arguments: list[str]) -> int:
    options = build_parser().parse_args(arguments)
    with tempfile.TemporaryDirectory(prefix="epp-demo-") as folder, contextlib.suppress(asyncio.CancelledError):
        asyncio.run(_run(options, Path(folder)))
    return 0


async def _run(options: argparse.Namespace, folder: Path) -> None:
    _cancel_on_signals()
    gateway_port, picker_port, health_port, metrics_port = free_ports(options.port, 0, 0, 0)
    envoy_config = folder / "envoy.pb"
    envoy_command = [envoy.find_binary(), "-c", str(envoy_config), "--concurrency", "1", "--disable-hot-restart"]
    envoy_config.write_bytes(envoy.bootstrap(gateway_port, picker_port))
    async with contextlib.AsyncExitStack() as running:
        simulated = None if options.endpoints else await start_pool(running, folder, options.config_file)
        endpoints = ",".join(simulated.servers) if simulated else options.endpoints
        own_flags = [f"--endpoints={endpoints}", f"--config-file={options.config_file or ''}"]
        picker_command = [
            *(sys.executable, "-m", "epp", *(simulated.picker_flags if simulated else own_flags)),
            *("--bind-address=127.0.0.1", f"--grpc-port={picker_port}", f"--grpc-health-port={health_port}"),
            *(f"--metrics-port={metrics_port}", "--drain-timeout=0", "--log-format=console"),
            f"--transport={options.transport}",
        ]
        picker = await running.enter_async_context(child("the picker", picker_command, folder / "epp.log"))
        gateway = await running.enter_async_context(child("Envoy", envoy_command, folder / "envoy.log"))
        await picker.says(" serving ")
        await gateway.says("starting workers")
        await _until_listening(gateway_port)

        url = f"http://127.0.0.1:{gateway_port}"
        print(f"Envoy    {url}\npicker   127.0.0.1:{picker_port}\nservers  {endpoints.replace(',', ', ')}")
        if simulated:
            print(
                f"prefill  {simulated.prefiller}\n" * bool(simulated.prefiller) + f"OIP      {simulated.tensor_server}"
            )
        print("         SIMULATED: they run no model, and their text and timing are made up\n" if simulated else "")
        curl = await take_tour(url, simulated)
        if options.once:
            return
        status = f"{_own_command()} status --url http://127.0.0.1:{metrics_port}"
        print(f"\nTry it:\n\n  {curl}\n  {status}\n\nCtrl-C stops everything.", flush=True)
        await asyncio.gather(picker.watch(), gateway.watch())


def _own_command() -> str:
    """Under `make demo`, `epp` is not on the user's PATH."""
    return sys.argv[0] if Path(sys.argv[0]).name == "epp" else f"{sys.executable} -m epp"


def _cancel_on_signals() -> None:
    task = asyncio.current_task()
    assert task is not None

    def cancel_once() -> None:
        if not task.cancelling():  # A second Ctrl-C must not cut the clean-up short.
            task.cancel()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, cancel_once)


async def _until_listening(number: int) -> None:
    for _ in range(100):
        with contextlib.suppress(OSError):
            (await asyncio.open_connection("127.0.0.1", number))[1].close()
            return
        await asyncio.sleep(0.05)
