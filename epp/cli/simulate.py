"""`epp simulate`: compares routing policies on a trace, against a modelled fleet."""

import argparse
import itertools
import json
import logging
import math
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import NamedTuple

from epp.api.errors import SetupError
from epp.cli.flags import boolean
from epp.cli.values import count, duration
from epp.config import load
from epp.config.schema import PickerConfig
from epp.simulation import report, workloads
from epp.simulation.baselines import POLICIES, is_named, named_config
from epp.simulation.capacity import find_capacity
from epp.simulation.clients import needs_users
from epp.simulation.engine import DEFAULT_ENGINE, ENGINES, EngineSpec
from epp.simulation.engine_files import read_engines
from epp.simulation.replay import replay
from epp.simulation.report import Result
from epp.simulation.scenario import NO_SLO, Scenario, Slo
from epp.simulation.traces import read_trace
from epp.telemetry import logs

_USERS = 32
_MOST_PODS = 10_000


class _Fleet(NamedTuple):
    pods: int
    prefill_pods: int


def main(arguments: Sequence[str]) -> int:
    flags = build_parser().parse_args(arguments)
    logs.configure(logging.WARNING, False)
    if flags.plot:
        _check_plot(flags.plot)
    results = list(results_from(flags, _progress))
    for result in results:
        if result.outcome.plugin_errors:
            print(f"epp: plugins failed {result.outcome.plugin_errors} times under {result.policy}", file=sys.stderr)

    title = report.title(results, Path(flags.trace).name)
    if flags.json:
        print(json.dumps([result.row() for result in results], indent=2))
        for caveat in report.caveats(results):
            print(f"epp: {caveat}", file=sys.stderr)
    else:
        print(title, report.text(results), sep="\n\n")
    if flags.plot:
        from epp.simulation import plot

        try:
            plot.draw(results, title, flags.plot)
        except (OSError, RuntimeError) as error:
            raise SetupError(f"cannot write {flags.plot}: {error}") from None
    return 0


def results_from(
    flags: argparse.Namespace, progress: Callable[[str, bool], None] = lambda *_: None
) -> Iterator[Result]:
    """One for each policy on each fleet. `progress` is given a line, and whether it is there to stay."""
    configs = [(name, _config(name)) for name in flags.policy or POLICIES]
    first = scenario_from(flags)
    if flags.capacity and first.slo == NO_SLO:
        raise SetupError("--capacity needs an SLO to hold, such as --slo-ttft 5s --slo-tpot 50ms")
    for fleet, (name, config) in itertools.product(_fleets(flags), configs):
        scenario = replace(first, pods=_pods(flags, fleet), prefill_pods=fleet.prefill_pods)
        if flags.capacity:
            yield _search(name, config, scenario, flags.speed, progress)
        else:
            yield _play(name, config, scenario, flags.speed, progress)


def _play(
    name: str, config: PickerConfig, scenario: Scenario, speed: float, say: Callable[[str, bool], None]
) -> Result:
    total, stride = scenario.requests, max(1, scenario.requests // 100)

    def show(ended: int) -> None:
        if ended % stride == 0:
            say(f"{name}: {ended:,} of {total:,} requests", False)

    outcome = replay(scenario, config, show)
    say(f"{name}: {total:,} requests done", True)
    return Result(name, scenario, speed, outcome)


def _search(
    name: str, config: PickerConfig, scenario: Scenario, speed: float, say: Callable[[str, bool], None]
) -> Result:
    def tried(load: float, holds: bool) -> None:
        tried_at = f"{load:g} users" if scenario.users else f"--speed {load * speed:.3g}"
        say(f"{name}: the SLO {'holds' if holds else 'is missed'} at {tried_at}", True)

    capacity = find_capacity(scenario, config, tried)
    return Result(name, scenario, speed, capacity.outcome, capacity)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="epp simulate", description="Replays a trace through the picker, in virtual time.", allow_abbrev=False
    )
    add = parser.add_argument
    add("trace", metavar="TRACE", help=f"Mooncake JSONL, Azure CSV, or one of {', '.join(workloads.SYNTHETIC)}")
    add(
        "--policy",
        action="append",
        help=f"a config file, cap-N or one of {', '.join(POLICIES)}; repeatable (default: all of those)",
    )
    add("--pods", default=8, metavar="N", help="the size of the fleet (default: 8); 3p5d splits it; 4,8,16 tries each")
    add(
        "--engine",
        type=_engines,
        default=DEFAULT_ENGINE,
        help=f"a file or one of {', '.join(ENGINES)} (default: {DEFAULT_ENGINE}); NAME@0.5 is half as fast;"
        " pods take turns in a list",
    )
    add(
        "--speed", type=_factor, default=1.0, metavar="X", help="divides gaps between arrivals, and pauses (default: 1)"
    )
    add(
        "--users",
        type=count,
        metavar="N",
        help=f"N users each play one session after another (default: {_USERS}, if the sessions have no times)",
    )
    add("--limit", type=count, metavar="N", help="play only the first N requests")
    add("--slo-ttft", type=duration, metavar="DURATION", help="the limit on the time to the first token, such as 5s")
    add(
        "--slo-ttft-per-token",
        type=duration,
        metavar="DURATION",
        help="raises that limit for a long prompt to this much for each of its tokens, such as 0.2ms",
    )
    add("--slo-tpot", type=duration, metavar="DURATION", help="the limit on a request's mean time per token after that")
    add("--capacity", action="store_true", help="search for the highest --speed or --users that holds the SLO")
    add("--replicas", type=count, default=1, metavar="N", help="pickers that take requests at random (default: 1)")
    add(
        "--shared-state",
        type=boolean,
        default=True,
        metavar="BOOL",
        help="false runs the replicas with no state store (default: true)",
    )
    add("--seed", type=int, default=0, metavar="N", help="the same seed gives the same result (default: 0)")
    add("--raw-arrivals", action="store_true", help="do not spread out arrivals that share a timestamp")
    add(
        "--response-bodies",
        type=boolean,
        default=True,
        metavar="BOOL",
        help="false hides first tokens and usage from the picker (default: true)",
    )
    add("--json", action="store_true", help="print JSON in place of the table")
    add("--plot", type=Path, metavar="FILE", help="draw the results to a .png, .svg or .pdf")
    return parser


def scenario_from(flags: argparse.Namespace) -> Scenario:
    """On the first of the fleets that --pods lists."""
    random, limit = Random(flags.seed), flags.limit
    if flags.trace in workloads.SYNTHETIC:
        limit = limit or workloads.SYNTHETIC_REQUESTS
        arrivals = workloads.SYNTHETIC[flags.trace].generate(limit, random)
    elif not Path(flags.trace).exists():
        raise SetupError(f"{flags.trace} is not a file, nor one of {', '.join(workloads.SYNTHETIC)}")
    else:
        arrivals = read_trace(Path(flags.trace))
        if not flags.raw_arrivals:
            arrivals = workloads.spread(arrivals, random)
    if flags.slo_ttft_per_token and not flags.slo_ttft:
        raise SetupError("--slo-ttft-per-token needs --slo-ttft, the limit for short prompts")
    users, fleet = flags.users or (_USERS if needs_users(arrivals) else 0), _fleets(flags)[0]
    return Scenario(
        arrivals=workloads.at_speed(arrivals if users else arrivals[: flags.limit], flags.speed),
        users=users,
        limit=limit or 0,
        pods=_pods(flags, fleet),
        prefill_pods=fleet.prefill_pods,
        replicas=flags.replicas,
        shared_state=flags.shared_state,
        slo=Slo(
            ttft=flags.slo_ttft or math.inf,
            ttft_per_token=flags.slo_ttft_per_token or 0.0,
            tpot=flags.slo_tpot or math.inf,
        ),
        seed=flags.seed,
        response_bodies=flags.response_bodies,
    )


def _fleets(flags: argparse.Namespace) -> list[_Fleet]:
    fleets = []
    for text in str(flags.pods).split(","):
        match = re.fullmatch(r"0*([1-9]\d*)(?:p\W?0*([1-9]\d*)d)?", text.strip().lower())
        if not match:
            raise SetupError(f"--pods: {text!r} is not a whole number above 0, nor prefill and decode pods as in 3p5d")
        first, decode_pods = int(match[1]), int(match[2] or 0)
        if first + decode_pods > _MOST_PODS:
            raise SetupError(f"--pods: {text!r} is more than the {_MOST_PODS:,} pods that can be simulated")
        fleets.append(_Fleet(first + decode_pods, first if decode_pods else 0))
    return fleets


def _pods(flags: argparse.Namespace, fleet: _Fleet) -> list[EngineSpec]:
    return list(itertools.islice(itertools.cycle(flags.engine), fleet.pods))


def _factor(text: str) -> float:
    try:
        factor = float(text)
    except ValueError:
        factor = math.nan
    if not 1e-3 <= factor <= 1e6:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0.001 to 1000000")
    return factor


def _engines(text: str) -> list[EngineSpec]:
    specs = []
    for part in map(str.strip, text.split(",")):
        name, _, speed = (part, "", "") if Path(part).is_file() or "@" not in part else part.rpartition("@")
        if name.lower() in ENGINES:
            found = [ENGINES[name.lower()]]
        elif name and Path(name).exists():
            found = read_engines(Path(name))
        else:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(ENGINES)}, nor a file")
        specs += [spec.at_speed(_factor(speed or "1")) for spec in found]
    return specs


def _config(policy: str) -> PickerConfig:
    if is_named(policy):
        return named_config(policy)
    if not Path(policy).exists():
        raise SetupError(f"--policy {policy} is not a file, nor one of {', '.join(POLICIES)} or cap-N")
    return load.load_file(Path(policy))


def _check_plot(path: Path) -> None:
    """Before the run, so that a slip costs no wait."""
    try:
        from epp.simulation import plot
    except ImportError:
        raise SetupError("--plot needs matplotlib: pip install 'inference-epp[plot]'") from None
    if path.suffix[1:].lower() not in plot.formats():
        raise SetupError(f"--plot {path} must end in .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise SetupError(f"--plot {path}: there is no folder {path.parent}")


def _progress(line: str, stays: bool) -> None:
    """A terminal shows each line in place of the last. Elsewhere, only those that stay are written."""
    if sys.stderr.isatty():
        print(f"\r\x1b[K{line}", end="\n" * stays, file=sys.stderr, flush=True)
    elif stays:
        print(line, file=sys.stderr, flush=True)
