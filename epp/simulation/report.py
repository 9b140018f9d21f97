"""Words the results of simulations, as JSON rows and as a table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from epp.simulation.capacity import Capacity
from epp.simulation.results import Outcome
from epp.simulation.scenario import NO_SLO, Scenario

_LATENCIES = {
    "ttft_mean": ("TTFT mean", "{:.3f} s"),
    "ttft_p99": ("TTFT p99", "{:.3f} s"),
    "e2e_mean": ("E2E mean", "{:.2f} s"),
    "e2e_p99": ("E2E p99", "{:.2f} s"),
    "cache_hit_rate": ("Cache hits", "{:.1%}"),
    "refused": ("Refused", "{}"),
}
_THROUGHPUT = {"throughput": ("Requests/s", "{:.2f}")}
_SLO = {"tpot_p99": ("TPOT p99", "{:.3f} s"), "slo_met": ("SLO met", "{:.1%}"), "goodput": ("Goodput", "{:.2f}/s")}
_CAPACITY = {"capacity": ("Capacity", "{:.2f}/s"), "speed": ("Speed", "{:.3g}"), "users": ("Users", "{}")}
_GROUPS = ("priority", "tenant")
_MOST_GROUPS_SHOWN = 10


@dataclass(frozen=True, slots=True)
class Result:
    """How one policy did on one fleet."""

    policy: str
    scenario: Scenario
    speed: float
    outcome: Outcome
    capacity: Capacity | None = None

    @property
    def fleet(self) -> str:
        pods, prefill_pods = len(self.scenario.pods), self.scenario.prefill_pods
        return f"{prefill_pods}p{pods - prefill_pods}d" if prefill_pods else str(pods)

    def row(self) -> dict[str, Any]:
        scenario, outcome, capacity = self.scenario, self.outcome, self.capacity
        row = {"policy": self.policy, "pods": outcome.pods, "prefill_pods": scenario.prefill_pods, **outcome.summary()}
        if capacity is not None:
            row["capacity"] = round(capacity.requests_a_second, 6)
            row |= {"users": int(capacity.load)} if scenario.users else {"speed": round(capacity.load * self.speed, 6)}
        for attribute in _GROUPS:
            if len(groups := outcome.split_by(attribute)) > 1:
                row[f"by_{attribute}"] = {str(value): group.summary() for value, group in groups.items()}
        return row | {"plugin_errors": outcome.plugin_errors, "not_modelled": list(outcome.not_modelled)}


def title(results: Sequence[Result], trace: str) -> str:
    scenario, fleets = results[0].scenario, ", ".join(dict.fromkeys(result.fleet for result in results))
    users = f" from {scenario.users:,} users" if scenario.users and not results[0].capacity else ""
    return f"Simulated: {scenario.requests:,} requests of {trace}{users} on {fleets} pods"


def _labels(results: Sequence[Result]) -> list[str]:
    """Each policy's name, with its fleet where there are several."""
    return [f"{result.policy} on {result.fleet}" if is_sweep(results) else result.policy for result in results]


def caveats(results: Sequence[Result]) -> list[str]:
    lines = []
    for label, result in zip(_labels(results), results, strict=True):
        lines += [f"{result.policy}: the figures do not model {gap}" for gap in result.outcome.not_modelled]
        if result.capacity and not result.capacity.load:
            lines.append(f"{label}: the SLO is missed even at the least load, which the figures are for")
        elif result.capacity and not result.capacity.is_bounded:
            lines.append(f"{label}: the SLO holds at any load, since there are too few requests to fill the fleet")
    return list(dict.fromkeys(lines))


def text(results: Sequence[Result]) -> str:
    parts = [_table(results), "\n".join(_fewest_pods(results)), "\n".join(f"* {line}" for line in caveats(results))]
    return "\n\n".join(filter(None, parts))


def is_sweep(results: Sequence[Result]) -> bool:
    return any(result.fleet != results[0].fleet for result in results)


def _fewest_pods(results: Sequence[Result]) -> Iterator[str]:
    if results[0].scenario.slo == NO_SLO or not is_sweep(results):
        return
    for policy in dict.fromkeys(result.policy for result in results):
        enough = [result for result in results if result.policy == policy and _carries_the_load(result)]
        if enough:
            yield f"{policy} holds the SLO on {min(enough, key=lambda result: result.outcome.pods).fleet} pods."
        else:
            yield f"{policy} holds the SLO on none of these fleets."


def _carries_the_load(result: Result) -> bool:
    return result.capacity.load >= (result.scenario.users or 1) if result.capacity else result.outcome.holds_slo()


def _table(results: Sequence[Result]) -> str:
    named_rows: list[tuple[str, dict[str, Any]]] = []
    for label, result in zip(_labels(results), results, strict=True):
        named_rows.append((label + " *" * bool(caveats([result])), row := result.row()))
        for attribute in _GROUPS:
            if len(groups := row.get(f"by_{attribute}", {})) <= _MOST_GROUPS_SHOWN:
                named_rows += [(f"  {attribute} {value or '(none)'}", figures) for value, figures in groups.items()]
    columns = _CAPACITY | _LATENCIES | (_THROUGHPUT if results[0].scenario.slo == NO_SLO else _SLO)
    columns = {key: column for key, column in columns.items() if key in named_rows[0][1]}
    rows = [["Policy", *(heading for heading, _ in columns.values())]]
    for name, figures in named_rows:
        cells = ["-" if figures.get(key) is None else form.format(figures[key]) for key, (_, form) in columns.items()]
        rows.append([name, *cells])
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("   ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in rows)
