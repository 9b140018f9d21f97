import tomllib

import pytest

from epp.api.units import parse_duration, parse_quantity
from epp.cli import flags
from epp.cli.app import App
from epp.cli.main import COMMANDS, main
from tests.harness.tools import ROOT

GO_FLAGS = """
--grpc-port 1 --grpc-health-port=2 --metrics-port 3 --pool-name p --pool-namespace n --pool-group g --config-text x
--endpoint-selector a=b --endpoint-target-ports 1,2 --endpoint-target-ports=3 --secure-serving --cert-path /c
--enable-cert-reload --health-checking --ha-enable-leader-election=true --disable-endpoint-subset-filter
--metrics-endpoint-auth=false --enable-pprof=false --tracing=false --refresh-metrics-interval 1m30s
--refresh-prometheus-metrics-interval=5s --metrics-staleness-threshold 200ms -v 4 --v=5 --zap-log-level debug
--zap-encoder json --zap-devel --zap-stacktrace-level error --zap-time-encoding epoch
--model-server-metrics-scheme https
--model-server-metrics-path /m --model-server-metrics-port 4 --model-server-metrics-https-insecure-skip-verify=false
--drain-timeout 0 --allow-experimental-plugins --emit-endpoint-scores --enable-grpc-stream-metrics
--grpc-max-recv-msg-size 10MiB --grpc-max-send-msg-size=1k --tls-min-version VersionTLS12 --tls-cipher-suites A,B
--metrics-cert-dir /d --metrics-client-ca-file /e
--feature-gates flowControl,a=false --feature-gates=b --ha-lease-name l --ha-lease-duration 30s --ha-renew-deadline 20s
--ha-retry-period 5s --max-request-body-size 3Mi --client-ca-file /f --plugin-state-staleness-threshold 5m
--fairness-id-metric-label-limit 0 --enable-tool-calling-telemetry
"""


def test_every_flag_of_the_go_picker_is_taken():
    parsed = flags.parse(GO_FLAGS.split())
    assert (parsed.pool, parsed.namespace, parsed.endpoint_target_ports, parsed.v) == ("p", "n", [1, 2, 3], 5)
    assert (parsed.refresh_metrics_interval, parsed.drain_timeout, parsed.grpc_max_recv_msg_size) == (90, 0, 10 << 20)
    assert (parsed.metrics_endpoint_auth, parsed.health_checking, parsed.log_format) == (False, True, "json")
    assert (parsed.feature_gates, parsed.max_body_size) == (["flowControl", "a=false", "b"], 3 << 20)
    assert sorted(parsed.notices) == sorted(f"{name} has no effect here" for name in flags.WITHOUT_EFFECT)


def test_defaults_are_the_go_pickers():
    parsed = flags.parse([])
    assert (parsed.grpc_port, parsed.grpc_health_port, parsed.metrics_port) == (9002, 9003, 9090)
    assert (parsed.secure_serving, parsed.drain_timeout, parsed.refresh_metrics_interval) == (True, 30, 0.05)
    assert parsed.notices == []


def test_a_boolean_takes_a_value_only_after_an_equals_sign():
    parsed = flags.parse(["--secure-serving=0", "--secure-serving", "false", "-v=3"])
    assert (parsed.secure_serving, parsed.v) == (True, 3)
    assert "after =" in parsed.notices[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--pool-nmae=x", "did you mean --pool-name?"),
        ("--secure-serving=maybe", "not true or false"),
        ("--drain-timeout 30", "give a unit"),
        ("--grpc-port 70000", "not a port"),
        ("--max-streams 0", "above 0"),
        ("--max-body-size 0", "above 0"),
        ("--lora-info-metric x", "engineConfigs"),
        ("--config-file a --config-text b", "not both"),
        ("--client-ca-file a --secure-serving=false", "needs TLS"),
        ("--fairness-id-metric-label-limit=-1", "above 0"),
    ],
)
def test_mistakes_are_named_in_a_line(arguments, message, capsys):
    assert main(arguments.split()) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_an_empty_body_size_leaves_only_the_memory_budget():
    assert flags.parse(["--max-request-body-size=", "--max-buffered-size=300Mi"]).max_body_size == 300 << 20


def test_empty_words_are_passed_over_but_an_empty_value_is_kept():
    parsed = flags.parse(["", "--secure-serving", "", "--pool", "p", "", "--config-text", "", "--context=c"])
    assert (parsed.pool, parsed.config_text, parsed.context, parsed.notices) == ("p", "", "c", [])


@pytest.mark.parametrize(("limit", "labels"), [("0", ["other"] * 3), ("2", ["a", "b", "other"])])
def test_the_number_of_tenants_in_metrics_can_be_set(limit, labels):
    metrics = App(flags.parse([f"--fairness-id-metric-label-limit={limit}"])).context.metrics
    assert [metrics.capped("tenant", tenant) for tenant in "abc"] == labels


@pytest.mark.parametrize(
    ("arguments", "queues"),
    [
        (["--feature-gates=flowControl"], True),
        (["--config-text={featureGates: [flowControl=false]}", "--feature-gates=flowControl=true"], True),
        (["--config-text={featureGates: [flowControl]}", "--feature-gates=flowControl=false"], False),
        (["--config-text={featureGates: [flowControl]}", "--feature-gates="], True),
    ],
)
def test_gates_on_the_command_line_beat_the_file(arguments, queues):
    assert (App(flags.parse(arguments)).director.queue is not None) == queues


def test_help_opens_with_what_the_program_is_and_its_commands(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    opening = capsys.readouterr().out.partition("usage:")[0]
    assert opening.startswith("epp is an endpoint picker")
    assert all(f"  {command} " in opening for command in COMMANDS)


def test_the_version_is_the_packages(capsys):
    with pytest.raises(SystemExit) as exit_:
        main(["--version"])
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert (exit_.value.code, capsys.readouterr().out) == (0, f"epp {project['version']}\n")


def test_an_unknown_command_gets_the_nearest(capsys):
    assert main(["simulat"]) == 1
    assert "'simulate'" in capsys.readouterr().err


def test_units():
    assert [parse_duration(text) for text in ("50ms", "1h1m1.5s", ".5s", "0", "2µs")] == [0.05, 3661.5, 0.5, 0, 2e-6]
    assert [parse_quantity(v) for v in (7, "1k", "10Gi", "1.5Mi", "1e3", "2MB")] == [
        7,
        1000,
        10 << 30,
        3 << 19,
        1000,
        2e6,
    ]
    for parse, text in ((parse_duration, "-1s"), (parse_duration, ""), (parse_quantity, "-1"), (parse_quantity, "1x")):
        with pytest.raises(ValueError, match="is not a"):
            parse(text)
