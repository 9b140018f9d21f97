"""Our policies against the best baseline on each workload, simulated: python benchmarks/routing.py

Prints a Markdown row for each cell, and exits with 1 if a target is missed. The figures do not depend on the machine.
"""

import argparse
import fnmatch
import functools
import hashlib
import json
import math
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from epp.cli import simulate  # noqa: E402
from epp.config import load  # noqa: E402
from epp.simulation.baselines import ADAPTIVE, BASELINES, named_config  # noqa: E402
from epp.simulation.capacity import find_capacity  # noqa: E402
from epp.simulation.replay import replay  # noqa: E402
from epp.simulation.results import SHARE_WITHIN_SLO  # noqa: E402
from epp.simulation.workloads import SYNTHETIC  # noqa: E402

SLO = ("--slo-ttft=5s", "--slo-ttft-per-token=0.2ms", "--slo-tpot=50ms")
VARIANTS = {"plain": (), "bodies-off": ("--response-bodies=false",), "replicas": ("--replicas=3",)}
"""They apply to our policy alone. Baselines keep one replica and their response bodies."""
CONTENDER = 1.03
"""A baseline is run on further seeds only if it comes this close to the best on the first, and is one of two."""

_SPLIT = """
plugins:
- type: prefill-filter
- type: decode-filter
- type: marginal-cost-scorer
- {name: decider, %s}
- {type: disagg-profile-handler, parameters: {deciders: {prefill: decider}}}
schedulingProfiles:
- {name: prefill, plugins: [{pluginRef: prefill-filter}, {pluginRef: marginal-cost-scorer}]}
- {name: decode, plugins: [{pluginRef: decode-filter}, {pluginRef: marginal-cost-scorer}]}
"""
THRESHOLDS = {
    f"threshold-{n}": _SPLIT % f"type: prefix-based-pd-decider, parameters: {{nonCachedTokens: {n}}}"
    for n in (4096, 16384, 1024, 16)
}
CONFIGS = {
    "refusing": ADAPTIVE % "true",
    "by-cost": _SPLIT % "type: cost-based-pd-decider",
    # A second scorer turns the short list off.
    "every-pod": """
plugins: [{type: marginal-cost-scorer}, {type: active-request-scorer}]
schedulingProfiles:
- {name: all, plugins: [{pluginRef: marginal-cost-scorer}, {pluginRef: active-request-scorer, weight: 0}]}
""",
    **THRESHOLDS,
}


@dataclass(frozen=True)
class Workload:
    trace: str
    limit: int
    speed: float = 1
    users: int = 0
    pods: str = "8"
    engine: str = "linear"
    flags: tuple[str, ...] = ()

    def times(self, factor):
        """With this many times the load."""
        if self.users:
            return replace(self, users=math.ceil(self.users * factor))
        return replace(self, speed=round(self.speed * factor, 4))

    def arguments(self, seed):
        users = [f"--users={self.users}"] if self.users else []
        sizes = [f"--limit={self.limit}", f"--speed={self.speed:g}", f"--pods={self.pods}", *users]
        return (self.trace, *sizes, f"--engine={self.engine}", f"--seed={seed}", *self.flags)


class Runs:
    """Runs simulations, each once. `kept` is a file of results to use and to add to."""

    def __init__(self, traces, kept=None, seeds=1):
        self.seeds = range(seeds)
        self._traces, self._kept = traces, kept
        lines = kept.read_text().splitlines() if kept and kept.exists() else []
        self._results = {tuple(key): figures for key, figures in map(json.loads, lines)}
        sources = sorted((ROOT / "epp/plugins/policy").glob("*.py"))
        self._version = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:12]

    def __call__(self, workload, policy, seed, mode="play"):
        """`mode` is `play`, `capacity`, or `trial`, which stops as soon as the SLO is missed."""
        arguments = workload.arguments(seed)
        key = (*arguments, mode, policy, "" if policy in BASELINES else self._version)
        if key not in self._results:
            figures = self._results[key] = self._run(arguments, policy, mode)
            if self._kept:
                with self._kept.open("a") as file:
                    print(json.dumps([key, figures]), file=file)
        return self._results[key]

    def _run(self, arguments, policy, mode):
        trace = arguments[0] if arguments[0] in SYNTHETIC else str(self._traces / arguments[0])
        scenario = simulate.scenario_from(simulate.build_parser().parse_args([trace, *arguments[1:]]))
        config = load.load_text(CONFIGS[policy]) if policy in CONFIGS else named_config(policy)
        if mode == "capacity":
            found = find_capacity(scenario, config)
            outcome = found.outcome
            figures = {"capacity": found.requests_a_second, "factor": found.load / (scenario.users or 1)}
        else:
            most_misses = scenario.requests * (1 - SHARE_WITHIN_SLO) if mode == "trial" else math.inf
            outcome = replay(scenario, config, most_misses=most_misses)
            figures = {"holds": outcome.holds_slo()}
        if outcome.plugin_errors:
            raise RuntimeError(f"{outcome.plugin_errors} plugin errors under {policy} in {arguments}")
        return outcome.summary() | figures


def best_of(runs, workload, rivals, figure):
    """The rival that does best on a figure, and its results for each seed."""
    sign = 1 if figure == "e2e_mean" else -1
    first = {rival: runs(workload, rival, 0)[figure] ** sign for rival in rivals}
    contenders = [
        rival for rival in sorted(first, key=first.get)[:2] if first[rival] <= CONTENDER * min(first.values())
    ]
    results = {rival: [runs(workload, rival, seed) for seed in runs.seeds] for rival in contenders}
    return min(results.items(), key=lambda item: sign * mean(item[1], figure))


def highest_capacity(runs, workload, rivals):
    """The same for capacity. A rival is searched only if it holds the SLO at more than the best load so far."""
    best, found = rivals[0], runs(workload, rivals[0], 0, "capacity")
    for rival in rivals[1:]:
        higher = workload.times(found["factor"] * 1.02)
        if runs(higher, rival, 0, "trial")["holds"]:
            best, workload, found = rival, higher, runs(higher, rival, 0, "capacity")
    return best, [runs(workload, best, seed, "capacity") for seed in runs.seeds], workload.times(found["factor"])


def mean(results, figure):
    return fmean(result[figure] for result in results)


def compare(figure, rivals=tuple(BASELINES)):
    def measure(runs, workload, policy, flags):
        ours = [runs(replace(workload, flags=workload.flags + flags), policy, seed) for seed in runs.seeds]
        return figure, ours, *best_of(runs, workload, rivals, figure)

    return measure


def compare_capacity(rivals, guess):
    def measure(runs, workload, policy, flags):
        rival, theirs, at_capacity = highest_capacity(runs, workload, rivals)
        start = replace(at_capacity.times(guess), flags=workload.flags + flags)
        return "capacity", [runs(start, policy, seed, "capacity") for seed in runs.seeds], rival, theirs

    return measure


def compare_overloaded(caps):
    def measure(runs, workload, policy, flags):
        overload = highest_capacity(runs, workload, BY_CAPACITY)[2].times(1.5)
        return compare("goodput", [f"cap-{cap}" for cap in caps])(runs, overload, policy, flags)

    return measure


@dataclass(frozen=True)
class Cell:
    measure: Callable
    workload: Workload
    policy: str
    target: float


CONVERSATION = Workload("mooncake-conversation.jsonl", 2000, speed=1.7)
AZURE = Workload("azure-conversation.csv", 3000, speed=11)
AGENTS = Workload("agent-sessions.jsonl", 1500, users=36)
MADE_UP = Workload("agents", 3000, users=100)
LATENCY = {  # The workload, its target, and the share of its load that suits the `slots` engine.
    "conversation": (CONVERSATION, 0.92, 1.5),
    "agents": (AGENTS, 0.98, 1),
    "agents-open": (Workload("agent-open-loop.jsonl", 1500, speed=1.3), 0.98, 1),
    "made-up-agents": (MADE_UP, 1.02, 0.8),
    "150-prefixes": (Workload("150-prefixes", 1500), 1.02, 0.25),
    "hot-prefix": (Workload("hot-prefix", 1000), 1.02, 0.7),
    "no-prefix": (Workload("no-prefix", 1500), 1.02, 0.3),
    "azure-conversation": (replace(AZURE, limit=2000), 1.02, 0.25),
    "azure-code": (Workload("azure-code.csv", 2000, speed=8), 1.02, 1),
}
BY_CAPACITY = ("lmetric", "llm-d-chart", "llm-d-sticky", "dynamo", "least-requests", "round-robin")


def _cells():
    latency, throughput = compare("e2e_mean"), compare("throughput")
    for name, (workload, target, slots_share) in LATENCY.items():
        yield f"default/{name}/slots", Cell(latency, replace(workload.times(slots_share), engine="slots"), "default", 1)
        for engine in ("linear", "rough"):
            on_engine = replace(workload, engine=engine)
            yield f"default/{name}/{engine}", Cell(latency, on_engine, "default", target)
            yield f"adaptive/{name}/{engine}", Cell(latency, on_engine, "adaptive", 1.02)
    for engine in ("linear", "rough"):
        for name, workload, target in (
            ("made-up-agents", replace(MADE_UP, users=135, limit=5000), 1.5),
            ("agents", replace(AGENTS, users=48, speed=5, limit=2000), 1.2),
        ):
            yield f"thrashing/{name}/{engine}", Cell(throughput, replace(workload, engine=engine), "adaptive", target)
        for name, workload, caps in (
            ("conversation", CONVERSATION, (5, 7, 9, 12)),
            ("azure-conversation", replace(AZURE, speed=13), (36, 48, 64, 80)),
            ("made-up-agents", replace(MADE_UP, limit=4000), ()),
        ):
            with_slo = replace(workload, engine=engine, flags=SLO)
            yield f"capacity/{name}/{engine}", Cell(compare_capacity(BY_CAPACITY, 1.1), with_slo, "adaptive", 1.12)
            if caps:
                yield f"refusing/{name}/{engine}", Cell(compare_overloaded(caps), with_slo, "refusing", 1.3)
        for pods in ("3p5d", "4p4d", "5p3d"):
            split = replace(CONVERSATION, limit=1500, pods=pods, engine=engine, flags=SLO)
            yield f"split/{pods}/{engine}", Cell(compare_capacity(tuple(THRESHOLDS), 1), split, "by-cost", 0.95)
    for fleet, engine, share in (("even", "linear", 1), ("uneven", "linear,linear@0.5", 0.75)):
        for name, workload in (("conversation", CONVERSATION), ("made-up-agents", replace(MADE_UP, users=80))):
            large = replace(workload.times(12 * share), pods="96", limit=6000, engine=engine)
            yield f"short-list/{name}/{fleet}", Cell(compare("e2e_mean", ["every-pod"]), large, "default", 1.02)
    uneven = replace(CONVERSATION.times(0.75), engine="linear,linear@0.5")
    yield "default/conversation/uneven", Cell(latency, uneven, "default", 0.92)


CELLS = dict(_cells())
HEADINGS = ("Cell", "Figure", "Ours", "Best rival", "Ratio (target)", "p99 first token: ours, theirs")


def table_row(name, target, figure, ours, rival, theirs):
    """`ours` and `theirs` have the figures for each seed. Returns the row, and whether the target is missed."""
    ratio = mean(ours, figure) / mean(theirs, figure)
    missed = round(ratio, 3) > target if figure == "e2e_mean" else round(ratio, 3) < target
    cells = [name, figure, f"{mean(ours, figure):.2f}", f"{mean(theirs, figure):.2f} {rival}"]
    cells.append(f"{ratio:.3f} ({target:.2f})" + " **missed**" * missed)
    cells.append(f"{mean(ours, 'ttft_p99'):.3g}, {mean(theirs, 'ttft_p99'):.3g}")
    return "| " + " | ".join(cells) + " |", missed


def run_cell(flags, name, variant):
    cell = CELLS[name]
    measured = cell.measure(Runs(flags.traces, flags.keep, flags.seeds), cell.workload, cell.policy, VARIANTS[variant])
    return table_row(name if variant == "plain" else f"{name}, {variant}", cell.target, *measured)


def read_each_trace_once():
    simulate.read_trace = functools.cache(simulate.read_trace)


def main():
    data = Path(os.environ.get("EPP_TEST_DATA", ROOT.parent / "shared"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cells", nargs="*", default=["*"], help="patterns such as 'default/*/rough' (default: all)")
    parser.add_argument("--variant", action="append", choices=VARIANTS, help="repeatable (default: plain)")
    parser.add_argument("--traces", type=Path, default=data / "traces", help="the folder of the public traces")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--keep", type=Path, metavar="FILE", help="keeps results; ours count until the policy changes")
    flags = parser.parse_args()
    names = list(dict.fromkeys(name for pattern in flags.cells for name in fnmatch.filter(CELLS, pattern)))
    if not names:
        parser.error(f"no cell matches; there are {', '.join(CELLS)}")
    for trace in {CELLS[name].workload.trace for name in names} - set(SYNTHETIC):
        if not (flags.traces / trace).exists():
            parser.error(f"{flags.traces / trace} is missing; docs/routing.md says where to get it")

    plan = [(name, variant) for variant in flags.variant or ["plain"] for name in names]
    print(f"| {' | '.join(HEADINGS)} |\n|{'---|' * len(HEADINGS)}")
    misses = 0
    with ProcessPoolExecutor(flags.jobs, initializer=read_each_trace_once) as pool:
        for row, missed in pool.map(functools.partial(run_cell, flags), *zip(*plan, strict=True)):
            print(row, flush=True)
            misses += missed
    print(f"\nSimulated, over {flags.seeds} seeds: {misses} of {len(plan)} targets missed.")
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())
