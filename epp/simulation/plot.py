"""Draws results: on one fleet, latency distributions and each pod's load; on several, figures by fleet."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from epp.simulation.report import Result, is_sweep
from epp.simulation.results import Outcome
from epp.simulation.scenario import NO_SLO

_TIME_BINS = 200


def formats() -> list[str]:
    return list(Figure().canvas.get_supported_filetypes())


def draw(results: Sequence[Result], title: str, path: Path) -> None:
    figure = _by_fleet(results) if is_sweep(results) else _in_detail([(each.policy, each.outcome) for each in results])
    figure.suptitle(title)
    figure.savefig(path, dpi=110)


def _by_fleet(results: Sequence[Result]) -> Figure:
    figure, rows = Figure(figsize=(11, 3.4), layout="constrained"), [result.row() for result in results]
    if results[0].capacity:
        rate = {"capacity": "capacity (requests a second)"}
    elif results[0].scenario.slo == NO_SLO:
        rate = {"throughput": "requests served a second"}
    else:
        rate = {"goodput": "requests a second within the SLO"}
    labels = rate | {"e2e_mean": "mean end-to-end latency (s)", "ttft_p99": "p99 time to first token (s)"}
    panels = figure.subplots(1, len(labels))
    for axes, (key, label) in zip(panels, labels.items(), strict=True):
        for policy, marker in zip(dict.fromkeys(row["policy"] for row in rows), itertools.cycle("os^Dv<>")):
            points = {each.fleet: row[key] for each, row in zip(results, rows, strict=True) if each.policy == policy}
            axes.plot(list(points), list(points.values()), marker=marker, label=policy)
        axes.set(xlabel="pods", ylabel=label, ylim=(0, None))
        axes.grid(visible=True, alpha=0.3)
    panels[0].legend(loc="lower right")
    return figure


def _in_detail(outcomes: Sequence[tuple[str, Outcome]]) -> Figure:
    figure = Figure(figsize=(max(11, 2.8 * len(outcomes)), 8), layout="constrained")
    rows = figure.add_gridspec(2, 1)
    top, bottom = figure.add_subfigure(rows[0]), figure.add_subfigure(rows[1])

    ttft, latency = top.subplots(1, 2, sharey=True)
    for name, outcome in outcomes:
        _distribution(ttft, outcome.ttfts, name)
        _distribution(latency, outcome.latencies, name)
    ttft.set(xlabel="time to first token (s)", ylabel="share of requests")
    latency.set(xlabel="end-to-end latency (s)")
    latency.legend(loc="lower right")
    _log_seconds(ttft)
    _log_seconds(latency)

    end = max((request.ended_at for _, outcome in outcomes for request in outcome.served), default=1.0)
    loads = [_load_per_pod(outcome, end) for _, outcome in outcomes]
    peak = max(1, *(max(row) for load in loads for row in load))
    colours = PowerNorm(0.5, 0, peak)  # One swamped pod must not wash out the rest.
    panels = list(bottom.subplots(1, len(outcomes), sharey=True, squeeze=False)[0])
    for axes, (name, outcome), load in zip(panels, outcomes, loads, strict=True):
        extent = (0, end, outcome.pods - 0.5, -0.5)
        image = axes.imshow(load, aspect="auto", interpolation="nearest", extent=extent, norm=colours)
        axes.set(title=name, xlabel="time (s)")
    panels[0].set_ylabel("pod")
    panels[0].locator_params(axis="y", integer=True, min_n_ticks=1)
    bottom.colorbar(image, ax=panels, label="requests in flight")
    return figure


def _distribution(axes: Axes, ascending: Sequence[float], label: str) -> None:
    axes.plot(ascending, [rank / len(ascending) for rank in range(1, len(ascending) + 1)], label=label)


def _log_seconds(axes: Axes) -> None:
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 1000 * low else (1,)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(visible=True, alpha=0.3)


def _load_per_pod(outcome: Outcome, end: float) -> list[list[int]]:
    changes = [[0] * (_TIME_BINS + 1) for _ in range(outcome.pods)]
    for request in outcome.served:
        changes[request.pod][int(request.routed_at / end * _TIME_BINS)] += 1
        changes[request.pod][int(request.ended_at / end * _TIME_BINS)] -= 1
    return [list(itertools.accumulate(row[:-1])) for row in changes]
