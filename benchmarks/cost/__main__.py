"""python -m benchmarks.cost [ROW ...]. It needs Linux, and a machine with nothing else to do."""

import argparse
import os
import platform
import resource
import sys
import tempfile
from pathlib import Path

import uvloop

from benchmarks.cost import peers, report, rows, stress
from benchmarks.cost.rows import Settings
from tests.harness.data import FOLDER

ROWS = rows.ROWS | stress.ROWS
TRANSPORTS = ["direct", "grpcio"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.cost",
        epilog="rows:\n" + "\n".join(f"  {name:<9}{row.__doc__}" for name, row in ROWS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help="the rows to run; otherwise all")
    parser.add_argument("--seconds", type=float, default=4, help="the length of one measurement (default: 4)")
    parser.add_argument("--transport", choices=TRANSPORTS, help="measure only this one")
    parser.add_argument(
        "--page",
        type=Path,
        default=FOLDER / "captures" / "vllm-load.prom",
        help="a real vLLM metrics page, for the idle row; if it is absent, a made-up one of the same size",
    )
    parser.add_argument(
        "--go-picker",
        type=Path,
        help="an llm-d endpoint picker's binary, to measure too; the run then takes a network namespace of its own",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"no row {unknown.pop()!r}; choose from {', '.join(ROWS)}")
    return arguments


async def run(arguments: argparse.Namespace, folder: Path) -> list[report.Result]:
    transports = [arguments.transport] if arguments.transport else TRANSPORTS
    page = arguments.page if arguments.page.exists() else None
    settings = Settings(folder, arguments.seconds, transports, page, arguments.go_picker)
    results = []
    for name in arguments.rows or ROWS:
        print(f"\n{name}: {ROWS[name].__doc__}", flush=True)
        results += await ROWS[name](settings)
    return results


def main() -> int:
    arguments = parse_arguments()
    if arguments.go_picker:
        peers.move_to_own_network()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # A thousand pods need a few thousand.
    cores, busy = len(os.sched_getaffinity(0)), os.getloadavg()[0]
    print(f"{cores} cores of {platform.machine()}, Python {platform.python_version()}, load average {busy:.1f}")
    with tempfile.TemporaryDirectory(prefix="epp-cost-") as folder:
        results = uvloop.run(run(arguments, Path(folder)))
    report.print_results(results)
    return 0


if __name__ == "__main__":
    sys.exit(main())
