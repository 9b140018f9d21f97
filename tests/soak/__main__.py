import argparse
import asyncio
import sys
import tempfile
from pathlib import Path

from tests.harness.kube import Cluster
from tests.harness.picker import TRANSPORTS
from tests.soak.run import Soak

MOST_GROWTH = 1.05


def main():
    parser = argparse.ArgumentParser("make soak")
    parser.add_argument("--requests", type=int, default=200_000, help="on each transport")
    parser.add_argument("--transport", choices=TRANSPORTS, action="append")
    parser.add_argument("--seed", type=int, default=1)
    flags = parser.parse_args()
    flat = True
    with tempfile.TemporaryDirectory() as folder, Cluster(folder) as cluster:
        for transport in flags.transport or TRANSPORTS:
            soak = Soak(Path(folder), cluster, transport, flags.requests, rounds=3, seed=flags.seed)
            report = asyncio.run(asyncio.wait_for(soak.run(), 600 + flags.requests / 50))
            growth = report.memory_mib[-1] / report.memory_mib[2]  # Caches and histories fill at first.
            flat &= growth <= MOST_GROWTH
            print(f"{transport}: {report.requests.total():,} requests, each with its own answer or its own fault")
            print(f"  requests by fault: {dict(report.requests)}\n  other faults: {dict(report.faults)}")
            print(f"  casualties: {dict(report.casualties)}")
            print(f"  MiB after each tenth: {report.memory_mib}")
            print(f"  last over third: {growth:.3f} (at most {MOST_GROWTH})", flush=True)
    return 0 if flat else 1


sys.exit(main())
