"""The picker's flags, in the Go picker's names and syntax."""

import argparse
import difflib
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from epp.api.errors import SetupError
from epp.api.limits import Limits
from epp.api.units import parse_duration, parse_quantity
from epp.cli.memory import container_limit
from epp.requestcontrol.trust import parse_gateway_headers

TRANSPORTS = ("direct", "grpcio")
_TRUE, _FALSE = ("1", "t", "true"), ("0", "f", "false")


def _checked(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """Lets argparse show the parser's own message."""

    def convert(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def boolean(text: str) -> bool:
    if text.lower() not in _TRUE + _FALSE:
        raise argparse.ArgumentTypeError(f"{text!r} is not true or false")
    return text.lower() in _TRUE


def port(text: str) -> int:
    if not text.strip().isdecimal() or not 0 < int(text) < 65536:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port")
    return int(text)


def ports(text: str) -> list[int]:
    return [port(part) for part in text.split(",")]


def words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",") if word.strip()]


def path(text: str) -> Path | None:
    return Path(text) if text else None


duration = _checked(parse_duration)
size = _checked(parse_quantity)
gateway_headers = _checked(parse_gateway_headers)


def _above_zero(parse: Callable[[str], float]) -> Callable[[str], Any]:
    def convert(text: str) -> float:
        if not (value := parse(text)) > 0:
            raise ValueError("it must be above 0")
        return value

    return _checked(convert)


count, share = _above_zero(int), _above_zero(float)
size_limit, time_limit = _above_zero(parse_quantity), _above_zero(parse_duration)


def size_or_nothing(text: str) -> int:
    return int(size(text)) if text else 0


def count_or_zero(text: str) -> int:
    return 0 if text == "0" else int(count(text))


class _Parser(argparse.ArgumentParser):
    introduction = ""

    def error(self, message: str) -> NoReturn:
        raise SetupError(message)

    def format_help(self) -> str:
        """Opens with what the program is, where argparse would open with the usage line."""
        return f"{self.introduction}\n\n{super().format_help()}"


def build_parser(introduction: str = "") -> argparse.ArgumentParser:
    parser = _Parser(prog="epp", allow_abbrev=False, usage="epp [flags] | epp COMMAND ...")
    parser.introduction = introduction
    parser.add_argument("--version", action="version", version=f"epp {version('inference-epp')}")

    def group(title: str) -> Callable[..., None]:
        arguments = parser.add_argument_group(title)

        def add(names: str, kind: Callable[[str], Any], default: Any, help: str, **more: Any) -> None:
            shown = str(default).lower() if kind is boolean else default
            help += f" (default: {shown})" if shown else ""
            metavar = "{" + ",".join(more["choices"]) + "}" if "choices" in more else _METAVARS.get(kind, "TEXT")
            arguments.add_argument(*names.split(), type=kind, default=default, help=help, metavar=metavar, **more)

        return add

    add = group("discovery (choose one of --pool, --endpoint-selector, --endpoints, --endpoints-file)")
    add("--pool --pool-name", str, "", "the InferencePool to serve")
    add("--namespace --pool-namespace", str, "", "its namespace; otherwise $NAMESPACE, the context's, or default")
    add("--pool-group", str, "inference.networking.k8s.io", "its API group")
    add("--endpoint-selector", str, "", "a pod label selector, which needs no CRDs")
    add("--endpoint-target-ports", ports, [], "the pods' ports, with --endpoint-selector", action="extend")
    add("--kubeconfig", str, "", "otherwise $KUBECONFIG, in-cluster credentials, or ~/.kube/config")
    add("--context", str, "", "the kubeconfig context")
    add("--endpoints", str, "", "HOST:PORT,... to serve, with no Kubernetes")
    add("--endpoints-file", path, None, "a file of endpoints, reloaded when it changes")
    add("--objectives-file", path, None, "InferenceObjectives and InferenceModelRewrites, with no Kubernetes")

    add = group("configuration")
    add("--config-file", path, None, "an EndpointPickerConfig")
    add("--config-text", str, "", "the same, inline")
    add("--watch-config", boolean, False, "reload the config files when they change; SIGHUP always does")
    add("--shadow-config-file", path, None, "a second config that plans live requests and sends none of them")
    add("--shadow-sample", share, 1.0, "the share of requests that the shadow config plans")
    add("--feature-gates", words, [], "NAME or NAME=BOOL, comma-separated; wins over the config", action="extend")
    add("--response-bodies", boolean, True, "false asks the gateway to leave them out unless a request needs them")
    add("--disable-endpoint-subset-filter", boolean, False, "ignore the gateway's subset hint")
    add("--emit-endpoint-scores", boolean, False, "put each candidate's score in the envoy.lb metadata")

    add = group("serving")
    add("--bind-address", str, "", "the address of all three ports; otherwise every address")
    add("--grpc-port", port, 9002, "ext-proc")
    add("--grpc-health-port", port, 9003, "gRPC health, in plain text")
    add("--metrics-port", port, 9090, "/metrics, and what epp status and epp explain read")
    add("--transport", str, TRANSPORTS[0], "the gRPC server", choices=TRANSPORTS)
    add("--health-checking", boolean, False, "also serve gRPC health on the ext-proc port")
    add("--drain-timeout", duration, "30s", "how long open requests may take after SIGTERM")
    add("--ha-enable-leader-election", boolean, False, "active-passive: only the leader is ready")
    add("--ha-lease-name", str, "", "the election's Lease; otherwise epp-NAMESPACE-POOL.llm-d.ai")
    add("--ha-lease-duration", time_limit, "15s", "how long standbys wait for a silent leader")
    add("--ha-renew-deadline", time_limit, None, "a leader that cannot renew for this long steps down; otherwise never")
    add("--ha-retry-period", time_limit, None, "between tries; otherwise 2s for the leader and 1s for a standby")
    add("--state-url", str, "", "active-active: a Valkey or Redis URL; otherwise $EPP_STATE_URL")

    add = group("security")
    add("--model-management", boolean, True, "false refuses calls that load or unload a model or an adapter")
    add("--secure-serving", boolean, True, "TLS on the ext-proc port")
    add("--trust-client-headers", boolean, True, "false ignores a client's priority, tenant, SLO, rewrite and probe")
    add("--gateway-headers", gateway_headers, {}, "SETTING=HEADER,... that the gateway sets, as in tenant=x-client-id")
    add("--cert-path", path, None, "a folder with tls.crt and tls.key; otherwise a self-signed certificate")
    add("--client-ca-file", path, None, "require client certificates from this CA on the ext-proc port")
    add("--enable-cert-reload", boolean, False, "follow changes to --cert-path and --client-ca-file")
    add("--tls-min-version", str, "", "VersionTLS12 or VersionTLS13")
    add("--tls-cipher-suites", str, "", "TLS 1.2 cipher suites, by IANA name, comma-separated")
    add(
        "--metrics-endpoint-auth", boolean, None, "check bearer tokens on the metrics port; on by default on Kubernetes"
    )
    add("--metrics-cert-dir", path, None, "a folder with tls.crt and tls.key, to serve the metrics port over TLS")
    add("--metrics-client-ca-file", path, None, "require client certificates from this CA on the metrics port")

    add = group("scraping")
    add("--refresh-metrics-interval", duration, "50ms", "between scrapes; unless given, a quiet endpoint gets longer")
    add("--metrics-staleness-threshold", time_limit, "2s", "older metrics give way to the picker's own counts")
    add("--scrape-cpu-budget", share, 0.1, "the share of a core that scraping may use")
    add("--model-server-metrics-scheme", str, None, "overrides the metrics source", choices=("http", "https"))
    add("--model-server-metrics-path", str, None, "overrides the metrics source")
    add("--model-server-metrics-port", int, 0, "overrides the metrics source")
    add("--model-server-metrics-https-insecure-skip-verify", boolean, None, "overrides the metrics source")

    add, limits = group("limits"), Limits()
    add("--max-body-size", size_limit, f"{limits.body_bytes >> 20}Mi", "one request body, or one gRPC message")
    add("--max-request-body-size", size_or_nothing, None, "the same; empty allows up to --max-buffered-size")
    add("--max-inflated-size", size_limit, f"{limits.inflated_bytes >> 20}Mi", "a compressed body, once inflated")
    add("--max-json-depth", count, limits.json_depth, "nesting in a JSON body")
    add(
        "--max-buffered-size",
        size_limit,
        f"{limits.buffered_bytes >> 20}Mi",
        "all bodies and unsent replies held at one time; unless given, a quarter of any container memory limit",
    )
    add("--max-pick-delay", duration, "250ms", "the wait for an overloaded picker, past which it refuses; 0 never does")
    add("--body-timeout", time_limit, f"{limits.body_seconds:g}s", "the time to send a request body")
    add("--max-streams", count, limits.streams, "concurrent requests")
    add(
        "--max-metrics-page-size",
        size_limit,
        f"{limits.metrics_page_bytes >> 20}Mi",
        "a model server's metrics page or model list",
    )
    add("--max-config-size", size_limit, f"{limits.file_bytes >> 20}Mi", "a config, endpoints or objectives file")
    add("--max-yaml-nodes", count, limits.yaml_nodes, "values in such a file, with aliases expanded")
    add("--grpc-max-recv-msg-size", size, 0, "one ext-proc message in; otherwise 256Mi, or enough for --max-body-size")
    add("--grpc-max-send-msg-size", size, 0, "one ext-proc message out; otherwise no limit")

    add = group("telemetry")
    add("-v --v", int, 2, "log verbosity; 4 and above logs each request")
    add("--log-format --zap-encoder", str, None, "otherwise console on a terminal", choices=("json", "console"))
    add("--zap-log-level", str, "", "debug, info, error or a verbosity; wins over -v")
    add("--fairness-id-metric-label-limit", count_or_zero, 1000, "tenants that metrics name; the rest count as other")
    add("--tracing", boolean, True, "export traces when OTEL_* variables ask for them")

    for name, kind in (WITHOUT_EFFECT | dict.fromkeys(REMOVED, str)).items():
        parser.add_argument(name, type=kind, help=argparse.SUPPRESS)
    return parser


_METAVARS: dict[Callable[[str], Any], str] = {
    boolean: "BOOL",
    port: "PORT",
    ports: "PORTS",
    path: "PATH",
    words: "LIST",
    size_or_nothing: "SIZE",
    count_or_zero: "N",
    duration: "DURATION",
    size: "SIZE",
    int: "N",
    count: "N",
    share: "SHARE",
    size_limit: "SIZE",
    time_limit: "DURATION",
}

WITHOUT_EFFECT: dict[str, Callable[[str], Any]] = {
    "--zap-devel": boolean,
    "--zap-stacktrace-level": str,
    "--zap-time-encoding": str,
    "--enable-pprof": boolean,
    "--refresh-prometheus-metrics-interval": duration,
    "--allow-experimental-plugins": boolean,
    "--enable-grpc-stream-metrics": boolean,
    "--enable-tool-calling-telemetry": boolean,
    "--plugin-state-staleness-threshold": duration,
}
"""The Go picker's flags that mean nothing here. Each is accepted with a notice."""

REMOVED = (
    "--total-queued-requests-metric",
    "--total-running-requests-metric",
    "--kv-cache-usage-percentage-metric",
    "--lora-info-metric",
    "--cache-info-metric",
)
"""Setting one is an error in the Go picker too."""


def parse(arguments: Sequence[str], introduction: str = "") -> argparse.Namespace:
    """As pflag does: a boolean takes a value only after `=`, and stray words are passed over."""
    parser = build_parser(introduction)
    switches = {name for action in parser._actions if action.type is boolean for name in action.option_strings}
    flags, strays = parser.parse_known_args([f"{word}=true" if word in switches else word for word in arguments])
    if unknown := [word for word in strays if word.startswith("-")]:
        name = unknown[0].partition("=")[0]
        nearest = difflib.get_close_matches(name, parser._option_string_actions, n=1)
        parser.error(f"unknown flag {name}; " + (f"did you mean {nearest[0]}?" if nearest else "see epp --help"))
    for name in REMOVED:
        if _value(flags, name) is not None:
            parser.error(f"{name} is gone; name the metric in the engineConfigs of core-metrics-extractor")
    if flags.config_file and flags.config_text:
        parser.error("give --config-file or --config-text, not both")
    if flags.watch_config and not (flags.config_file or flags.shadow_config_file):
        parser.error("--watch-config needs a file to watch; add --config-file")
    if flags.shadow_sample > 1:
        parser.error("--shadow-sample is a share from 0 to 1, such as 0.1 for a tenth of the requests")
    if flags.client_ca_file and not flags.secure_serving:
        parser.error("--client-ca-file needs TLS, which --secure-serving turns off")
    flags.given = {word.partition("=")[0] for word in arguments}
    if "--max-buffered-size" not in flags.given and (memory_limit := container_limit()):
        flags.max_buffered_size = memory_limit // 4  # A body is copied several times while it is parsed.
    if flags.max_request_body_size is not None:
        flags.max_body_size = flags.max_request_body_size or flags.max_buffered_size
    flags.notices = [f"{name} has no effect here" for name in WITHOUT_EFFECT if _value(flags, name) is not None]
    # A template leaves an empty word where it leaves a flag out.
    flags.notices += [f"{word!r} is ignored; a boolean flag takes its value after =" for word in strays if word]
    return flags


def limits_from(flags: argparse.Namespace) -> Limits:
    return Limits(
        body_bytes=flags.max_body_size,
        inflated_bytes=flags.max_inflated_size,
        json_depth=flags.max_json_depth,
        buffered_bytes=flags.max_buffered_size,
        body_seconds=flags.body_timeout,
        streams=flags.max_streams,
        metrics_page_bytes=flags.max_metrics_page_size,
        file_bytes=flags.max_config_size,
        yaml_nodes=flags.max_yaml_nodes,
        model_management=flags.model_management,
    )


def _value(flags: argparse.Namespace, name: str) -> Any:
    return getattr(flags, name.removeprefix("--").replace("-", "_"))
