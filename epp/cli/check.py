"""`epp check`: builds a config as start-up would, with no cluster and no network, and shows what would run."""

import argparse
import contextlib
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from epp.api.context import Context
from epp.api.errors import SetupError
from epp.api.limits import Limits
from epp.cli import flags
from epp.config.build import build_director
from epp.config.finding import find_configs, find_modules
from epp.config.load import load_sound_part
from epp.requestcontrol.director import Director
from epp.state.pool import Pool
from epp.yamlfiles.documents import Document, decode_documents, read_documents

_DESCRIPTION = "Checks every config in each file, and lists every fault. Exits with 1 if there is one."
_FILES = "a config, a ConfigMap, rendered manifests or Helm values; - reads standard input"


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("epp check", description=_DESCRIPTION)
    parser.add_argument("files", nargs="+", metavar="FILE", help=_FILES)
    parser.add_argument("--max-config-size", type=flags.size, default=Limits().file_bytes, metavar="SIZE")
    parser.add_argument("--max-yaml-nodes", type=int, default=Limits().yaml_nodes, metavar="N")
    parser.add_argument("--feature-gates", type=flags.words, default=[], action="extend", metavar="GATES")
    parsed = parser.parse_args(arguments)
    limits = Limits(file_bytes=parsed.max_config_size, yaml_nodes=parsed.max_yaml_nodes)

    status = 0
    for name in parsed.files:
        try:
            source = "standard input" if name == "-" else name
            documents = _read(name, source, limits)
            configs = find_configs(documents, source, limits)
        except SetupError as error:
            print(error, file=sys.stderr)
            status = 1
            continue
        folder = Path(name).absolute().parent
        with _importable(find_modules(documents)):
            for config in configs:
                place = f":{config.root.line} {config.name}".rstrip() if len(configs) > 1 else ""
                if not _check(config, config.source + place, folder, limits, parsed.feature_gates):
                    status = 1
    return status


def _read(name: str, source: str, limits: Limits) -> list[Document]:
    if name != "-":
        return read_documents(Path(name), limits, with_config_maps=True)
    return decode_documents(sys.stdin.buffer.read(limits.file_bytes + 1), source, limits, with_config_maps=True)


@contextlib.contextmanager
def _importable(modules: Mapping[str, str]) -> Iterator[None]:
    """Lets a config name the modules that its pod would mount. They are forgotten before the next file is checked."""
    if not modules:
        yield
        return
    with tempfile.TemporaryDirectory(prefix="epp-check-") as folder:
        for name, text in modules.items():
            Path(folder, f"{name}.py").write_text(text, encoding="utf-8")
        not_yet_imported = modules.keys() - sys.modules.keys()
        sys.path.append(folder)
        try:
            yield
        finally:
            sys.path.remove(folder)
            for name in not_yet_imported:
                sys.modules.pop(name, None)


def _check(written: Document, title: str, folder: Path, limits: Limits, gates: Sequence[str]) -> bool:
    config, faults = load_sound_part(written, folder, gates)
    pool = Pool()
    try:
        director = build_director(config, pool, Context(pool, limits=limits))
    except SetupError as error:
        faults += str(error).splitlines()
    if faults:
        print(*sorted(faults, key=_line_of), sep="\n", file=sys.stderr)
        return False
    for notice in config.notices:
        print(f"warning: {notice}", file=sys.stderr)
    print(f"{title}: ok", *_summary(director), sep="\n  ")
    return True


def _line_of(fault: str) -> int:
    return int(found[1]) if (found := re.search(r":(\d+): ", fault)) else 0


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
