import pytest

from benchmarks import routing


def test_a_row_compares_with_the_best_baseline_for_each_figure_and_marks_misses():
    figures = {"round-robin": (20, 1), "least-requests": (10, 4), "llm-d-chart": (12, 2), "llm-d-sticky": (30, 9)}
    figures |= {"lmetric": (11, 3), "dynamo": (15, 5)}
    runs = {name: [{"e2e_mean": e2e, "ttft_p99": ttft}] for name, (e2e, ttft) in figures.items()}
    runs["default"] = [{"e2e_mean": 8, "ttft_p99": 1.1}, {"e2e_mean": 9, "ttft_p99": 1.3}]
    row, misses = routing.table_row("name", runs, 0.9)
    assert row.endswith("| 8.50 / 1.2 | 0.850 (0.90) | 1.200 (1.15) **missed** |")
    assert misses == 1


@pytest.mark.parametrize("setting", routing.SETTINGS)
def test_every_setting_runs(setting):
    command = routing.command(routing.Workload("no-prefix", limit=20), routing.SETTINGS[setting], "default", 0, None)
    assert routing.run(command)["served"] == 20
