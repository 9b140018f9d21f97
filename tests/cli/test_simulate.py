import json
import re
import shlex

import pytest

from epp.cli.main import main
from epp.simulation.baselines import POLICIES
from tests.harness.tools import ROOT


@pytest.fixture
def simulate(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("epp.telemetry.logs.configure", lambda *_: None)

    def run(*arguments):
        try:
            status = main(["simulate", *arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def test_every_named_policy_is_compared_by_default(simulate):
    status, table, progress = simulate("hot-prefix", "--limit=30")
    assert status == 0
    assert table.startswith("Simulated: 30 requests of hot-prefix on 8 pods")
    assert [line.split()[0] for line in table.splitlines()[3:]] == list(POLICIES)
    assert "llm-d-sticky: 30 requests" in progress


def test_json_has_the_figures_that_the_engine_model_gives(simulate, tmp_path):
    rows = [{"timestamp": at, "input_length": 1024, "output_length": 1, "hash_ids": [1, 2]} for at in (0, 5000)]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "mine.yaml").write_text("plugins: [{type: prefix-cache-scorer}]")
    _, output, _ = simulate("trace.jsonl", "--policy=mine.yaml", "--policy=round-robin", "--json")
    mine, round_robin = json.loads(output)
    miss, hit = 0.013 + 1024 * 63e-6, 0.013 + 63e-6
    assert (mine["policy"], round_robin["cache_hit_rate"]) == ("mine.yaml", 0)
    figures = [mine[key] for key in ("ttft_mean", "ttft_p99", "e2e_mean", "cache_hit_rate")]
    assert figures == pytest.approx([(miss + hit) / 2, miss, (miss + hit) / 2, 1023 / 2048], abs=1e-6)


def test_each_flag_moves_the_result_its_way(simulate, tmp_path):
    rows = [{"timestamp": n // 10 * 3000, "input_length": 2000, "output_length": 20} for n in range(30)]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def ttft(*flags):
        return json.loads(simulate("trace.jsonl", "--policy=default", "--pods=2", "--json", *flags)[1])[0]["ttft_mean"]

    usual = ttft()
    assert usual == ttft() != ttft("--seed=1")
    assert all(ttft(flag) > usual for flag in ("--raw-arrivals", "--speed=10", "--pods=1", "--engine=qwen3-32b@0.5"))
    assert ttft("--engine=qwen3-14b") < usual


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["hot-prefx"], "is not a file, nor one of 150-prefixes"),
        (["."], "Is a directory"),
        (["no-prefix", "--policy=best"], "is not a file, nor one of default"),
        (["no-prefix", "--pods=0"], "not a whole number above 0"),
        (["no-prefix", "--pods=3p0d"], "as in 3p5d"),
        (["no-prefix", "--slo-ttft=5"], "give a unit"),
        (["no-prefix", "--slo-ttft-per-token=1ms"], "needs --slo-ttft"),
        (["no-prefix", "--capacity"], "needs an SLO"),
        (["no-prefix", "--speed=nan"], "not a number"),
        (["no-prefix", "--engine=h100"], "not one of qwen3-32b, qwen3-14b"),
        (["no-prefix", "--plot=chart.txt"], "must end in .png"),
        (["no-prefix", "--plot=missing/chart.png"], "no folder missing"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(simulate, arguments, message):
    status, output, errors = simulate(*arguments)
    assert status and not output and message in errors


def test_the_manuals_commands_run(simulate, tmp_path):
    page = (ROOT / "docs/simulating.md").read_text()
    (tmp_path / "mine.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    (tmp_path / "engine.yaml").write_text(re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    for name, text in zip(("trace", "sessions"), re.findall(r"```jsonl\n(.*?)```", page, re.DOTALL), strict=False):
        (tmp_path / f"{name}.jsonl").write_text(text)
    (tmp_path / "config").symlink_to(ROOT / "config")
    (tmp_path / "trace.csv").write_text(re.search(r"```csv\n(.*?)```", page, re.DOTALL)[1])
    commands = re.findall(r"^epp simulate (.*)", page, re.MULTILINE)
    assert [simulate(*shlex.split(command), "--limit=20")[0] for command in commands] == [0] * len(commands)
    assert (tmp_path / "compare.png").read_bytes().startswith(b"\x89PNG")


def test_an_engine_file_sets_the_times(simulate, tmp_path):
    (tmp_path / "trace.jsonl").write_text('{"timestamp": 0, "input_length": 1000, "output_length": 3}')
    (tmp_path / "Mine.yaml").write_text("step: 10ms\nprefillToken: 100us\nattention: 20ns\nkvTokens: 50k\n")
    [row] = json.loads(simulate("trace.jsonl", "--engine=Mine.yaml@2", "--policy=default", "--json")[1])
    assert (row["ttft_mean"], row["tpot_p99"]) == ((0.01 + 0.1 + 0.01) / 2, 0.005)
    (tmp_path / "Mine.yaml").write_text("step: 10ms\nprefillToken: 100\nkvTokens: 50k\n")
    status, _, errors = simulate("trace.jsonl", "--engine=Mine.yaml")
    assert status and "Mine.yaml:2: prefillToken: '100' is not a duration" in errors


def test_a_sweep_says_how_many_pods_hold_the_slo(simulate, tmp_path):
    flags = ("no-prefix", "--limit=60", "--policy=least-requests", "--pods=1,16,8", "--slo-ttft=1s")
    assert "least-requests holds the SLO on 8 pods." in simulate(*flags, "--plot=pods.svg")[1]
    assert "requests a second within the SLO" in (tmp_path / "pods.svg").read_text()
    rows = json.loads(simulate(*flags, "--pods=1,2", "--capacity", "--json")[1])
    assert [row["pods"] for row in rows] == [1, 2]
    assert 1.5 * rows[0]["capacity"] < rows[1]["capacity"] and min(row["slo_met"] for row in rows) >= 0.9


def test_each_priority_has_its_own_figures(simulate, tmp_path):
    rows = [{"timestamp": n, "input_length": 10 + n * 10**6, "output_length": 1, "priority": n} for n in (0, 1)]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    [row] = json.loads(simulate("trace.jsonl", "--policy=default", "--json")[1])
    assert {priority: figures["refused"] for priority, figures in row["by_priority"].items()} == {"0": 0, "1": 1}
    assert "  priority 1 " in simulate("trace.jsonl", "--policy=default")[1]


@pytest.mark.parametrize(
    ("flags", "gap"),
    [
        ([f"--policy={ROOT}/config/prefill-decode.yaml"], "there are no prefill pods"),
        ([f"--policy={ROOT}/config/session-affinity.yaml"], "the traffic has no sessions"),
        ([f"--policy={ROOT}/config/oip.yaml"], "there are no tensor requests"),
        (["--policy=gpu.yaml"], "dcgm-data-source, since pods have no GPU or custom metrics"),
        (["--policy=default", "--pods=1p1d"], "never splits a request"),
    ],
)
def test_what_is_not_modelled_is_said_beside_the_figures(simulate, tmp_path, flags, gap):
    (tmp_path / "gpu.yaml").write_text("plugins: [{type: dcgm-data-source}, {type: dcgm-extractor}]")
    table = simulate("no-prefix", "--limit=5", *flags)[1]
    assert " * " in table.splitlines()[3] and gap in table
    _, output, errors = simulate("no-prefix", "--limit=5", "--json", *flags)
    assert gap in errors and gap in "".join(json.loads(output)[0]["not_modelled"])


def test_the_named_policies_are_modelled_in_full(simulate):
    assert not [
        gap for row in json.loads(simulate("no-prefix", "--limit=2", "--json")[1]) for gap in row["not_modelled"]
    ]
