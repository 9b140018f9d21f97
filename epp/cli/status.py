"""`epp status`: a running picker's pool."""

import argparse
import json
import sys
import time
from typing import Any

from epp.api.errors import SetupError
from epp.cli.columns import printable, short_list, short_time, table
from epp.cli.remote import Remote, add_connection_flags

WATCH_SECONDS = 1.0
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="epp status", description="Show a running picker's endpoints and queues.")
    parser.add_argument("-w", "--watch", action="store_true", help="refresh every second, until Ctrl-C")
    parser.add_argument("--json", action="store_true", help="print JSON; with --watch, one object a line")
    add_connection_flags(parser)
    flags = parser.parse_args(arguments)
    remote = Remote(flags)

    def read() -> str:
        status = remote.call("/status")
        return json.dumps(status, indent=None if flags.watch else 2) if flags.json else render(status)

    text = read()
    if not flags.watch:
        print(text)
        return 0
    before, after = ("", "") if flags.json else (_CLEAR_SCREEN, "") if sys.stdout.isatty() else ("", "\n")
    while True:
        print(before + text + after, flush=True)
        time.sleep(WATCH_SECONDS)
        try:
            text = read()
        except SetupError as error:  # A restart is just what someone may be watching for.
            text = json.dumps({"error": str(error)}) if flags.json else str(error)


def render(status: dict[str, Any]) -> str:
    lines = [_headline(status)]
    if status["endpoints"]:
        numeric: tuple[str, ...] = ("IN FLIGHT", "RUNNING", "WAITING", "KV CACHE", "METRICS")
        numeric += ("LATENCY", "TTFT", "ERRORS", "CACHE HITS", "PREDICTED", "SPEED")
        headings = ("ENDPOINT", "ADDRESS", "ROLE", "ENGINE", *numeric, "MODELS", "NOTES")
        lines += ["", *table(headings, [_endpoint_row(endpoint) for endpoint in status["endpoints"]], numeric)]
    if status["queues"]:
        numeric = ("PRIORITY", "QUEUED", "BYTES", "TENANTS", "LONGEST WAIT")
        lines += ["", *table(numeric, [_queue_row(band) for band in status["queues"]], numeric)]
    if "findings" in status:  # An older picker has none.
        messages = [f"  {printable(finding['message'])}" for finding in status["findings"]]
        lines += ["", *(["Findings", *messages] if messages else ["No findings."])]
    return "\n".join(lines)


def _headline(status: dict[str, Any]) -> str:
    name = f"Pool {status['namespace']}/{status['pool']}" if status["pool"] else "Pool"
    if not status["ready"]:
        return f"{name}: not loaded"
    endpoints = status["endpoints"]
    facts = [f"{len(endpoints)} endpoint{'' if len(endpoints) == 1 else 's'}"]
    if ejected := sum(endpoint["ejected"] for endpoint in endpoints):
        facts.append(f"{ejected} ejected")
    facts.append(f"{sum(endpoint['in_flight'] for endpoint in endpoints)} in flight")
    if status["queues"] is not None:
        facts.append(f"{sum(band['requests'] for band in status['queues'])} queued")
    return f"{name}: {', '.join(facts)}, saturation {status['saturation']:.2f}"


def _endpoint_row(endpoint: dict[str, Any]) -> list[str]:
    def figure(name: str, style: str) -> str:
        return "" if endpoint.get(name) is None else format(endpoint[name], style)

    def seconds(name: str) -> str:
        return "" if endpoint.get(name) is None else short_time(endpoint[name])

    age, speed = endpoint["metrics_age_seconds"], endpoint.get("speed")
    silent = ["no KV events"] if endpoint.get("kv_events_live") is False else []
    return [
        endpoint["name"],
        "" if endpoint["address"] == endpoint["name"] else endpoint["address"],
        endpoint["role"],
        endpoint["engine"],
        figure("in_flight", "d"),
        figure("running", ".0f"),
        figure("waiting", ".0f"),
        figure("kv_cache_usage", ".0%"),
        "none" if age is None else f"{'' if endpoint['metrics_fresh'] else 'stale, '}{short_time(age)} old",
        seconds("latency_seconds"),
        seconds("first_token_seconds"),
        figure("error_share", ".0%"),
        figure("cache_hit_share", ".0%"),
        figure("predicted_hit_share", ".0%"),
        f"{speed['relative']:.2f}" if speed else "",
        short_list(endpoint["models"] or [], 3),
        "; ".join([*_health(endpoint), *endpoint["notes"], *silent]),
    ]


def _health(endpoint: dict[str, Any]) -> list[str]:
    health = endpoint.get("health", "ejected" if endpoint["ejected"] else "healthy")
    reporters = ", ".join(endpoint.get("health_reporters", ()))
    is_told = health == "healthy" or any(health in note for note in endpoint["notes"])
    return [] if is_told else [f"{health} ({reporters})" if reporters else health]


def _queue_row(band: dict[str, Any]) -> list[str]:
    wait = short_time(band["longest_wait_seconds"]) if band["requests"] else ""
    return [str(band["priority"]), str(band["requests"]), f"{band['bytes']:,}", str(band["flows"]), wait]
