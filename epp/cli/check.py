"""`epp check`: builds a config as start-up would, with no cluster and no network, and shows what would run."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from epp.api.context import Context
from epp.api.errors import SetupError
from epp.api.limits import Limits
from epp.cli import flags
from epp.config import load
from epp.config.build import build_director
from epp.config.schema import PickerConfig
from epp.requestcontrol.director import Director
from epp.state.pool import Pool
from epp.yamlfiles.documents import decode_documents


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("epp check", description="Validates configs. Exits with 1 if any has a fault.")
    parser.add_argument("files", nargs="+", metavar="FILE", help="a config, or its ConfigMap; - reads standard input")
    parser.add_argument("--max-config-size", type=flags.size, default=Limits().file_bytes, metavar="SIZE")
    parser.add_argument("--max-yaml-nodes", type=int, default=Limits().yaml_nodes, metavar="N")
    parsed = parser.parse_args(arguments)
    limits = Limits(file_bytes=parsed.max_config_size, yaml_nodes=parsed.max_yaml_nodes)

    status = 0
    for name in parsed.files:
        try:
            config, pool = _load(name, limits), Pool()
            director = build_director(config, pool, Context(pool, limits=limits))
        except SetupError as error:
            print(error, file=sys.stderr)
            status = 1
            continue
        for notice in config.notices:
            print(f"warning: {notice}", file=sys.stderr)
        print(f"{config.document.source}: ok", *_summary(director), sep="\n  ")
    return status


def _load(name: str, limits: Limits) -> PickerConfig:
    if name != "-":
        return load.load_file(Path(name), limits)
    data = sys.stdin.buffer.read(limits.file_bytes + 1)
    return load.load_documents(decode_documents(data, "standard input", limits), "standard input")


def _summary(director: Director) -> Iterator[str]:
    scheduler = director.scheduler
    shown = {scheduler.handler.name}
    yield f"handler: {scheduler.handler.name}"
    for profile in scheduler.profiles.values():
        filters = [filter_.name for filter_ in profile.filters]
        scorers = " + ".join(f"{scorer.name} x{weight:g}" for scorer, weight in profile.scorers)
        yield f"profile {profile.name}: {' -> '.join(filter(None, [*filters, scorers, profile.picker.name]))}"
        shown.update(filters, (scorer.name for scorer, _ in profile.scorers), [profile.picker.name])
    yield f"flow control: {'off' if director.queue is None else 'on'}"
    yield f"parsers: {', '.join(parser.name for parser in director.plugins.parsers)}"
    shown.update(parser.name for parser in director.plugins.parsers)
    yield f"others: {', '.join(plugin.name for plugin in director.plugins.all if plugin.name not in shown)}"
