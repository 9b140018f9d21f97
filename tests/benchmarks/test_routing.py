from dataclasses import replace

import pytest

from benchmarks import routing


@pytest.mark.parametrize(("figure", "missed"), [("e2e_mean", False), ("throughput", True)])
def test_a_row_marks_a_miss_in_the_figures_own_direction(figure, missed):
    ours = [{figure: 8, "ttft_p99": 1.1}, {figure: 9, "ttft_p99": 1.3}]
    row = routing.table_row("name", 0.9, figure, ours, "rival", [{figure: 10, "ttft_p99": 1}])
    assert row == (f"| name | {figure} | 8.50 | 10.00 rival | 0.850 (0.90){' **missed**' * missed} | 1.2, 1 |", missed)


def test_the_best_rival_is_judged_on_every_seed():
    latencies = {"early": (10, 14), "steady": (10.2, 10), "far": (20,)}

    def runs(_, rival, seed):
        return {"e2e_mean": latencies[rival][seed]}

    runs.seeds = range(2)
    assert routing.best_of(runs, None, latencies, "e2e_mean")[0] == "steady"


@pytest.mark.parametrize("policy", ["default", "adaptive", *routing.CONFIGS])
def test_every_policy_runs_and_is_kept(policy, tmp_path):
    workload = replace(routing.Workload("no-prefix", 20), pods="1p2d", flags=routing.SLO)
    figures = routing.Runs(None, tmp_path / "kept")(workload, policy, 0)
    assert figures["served"] == 20
    assert routing.Runs(None, tmp_path / "kept")(workload, policy, 0) == figures
    assert len((tmp_path / "kept").read_text().splitlines()) == 1
