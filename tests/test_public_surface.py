"""What programs may rely on, one fact a line in public_surface.txt.

A line may be added, with `python -m tests.test_public_surface`. One that has been released may never be removed.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import inspect
import io
import json
import re
from pathlib import Path
from unittest import mock

import epp
import epp.testing
from epp.cli import main
from epp.config import catalog, registry
from epp.config.schema import PickerConfig
from epp.extproc.processor import Processor
from tests.harness.inprocess import make_director, make_endpoints, open_exchange, route
from tests.harness.telemetry import metrics_port

SNAPSHOT = Path(__file__).with_name("public_surface.txt")
EXPERIMENTAL = {"limits", "raw_fields", "loading_models", "suspect", "protocols", "implicit", "type_name"}
EVERYTHING_ON = """
featureGates: [flowControl]
plugins:
- {type: decode-filter}
- {type: token-load-scorer}
- {type: disagg-profile-handler}
- {type: concurrency-detector, parameters: {maxConcurrency: 1}}
flowControl: {saturationDetector: {pluginRef: concurrency-detector}}
"""


def _signature(function):
    """Names, order and defaults: what a caller depends on."""
    signature = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def _python_api():
    for name in epp.testing.__all__:
        yield f"python epp.testing.{name}{_signature(getattr(epp.testing, name))}"
    for name in epp.__all__:
        kind = getattr(epp, name)
        yield f"python epp.{name} needs {sorted(getattr(kind, '__abstractmethods__', ()))}"
        fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
        ours = [base for base in kind.__mro__ if base.__module__.startswith("epp.")] if kind is not epp.Params else []
        for member in {*fields, *(member for base in ours for member in vars(base))}:
            value = getattr(kind, member, None)
            public = not member.startswith("_") or (member == "__init__" and not fields)
            if public and member not in EXPERIMENTAL and (name, member) != ("Context", "metrics"):
                is_method = inspect.isfunction(value) and member not in fields
                yield f"python epp.{name}.{member}{_signature(value) if is_method else ''}"


def _flags():
    class Caught(Exception):
        pass

    def catch(parser, *_):
        raise Caught(parser)

    for command in ("", *main.COMMANDS):
        try:
            with mock.patch.object(argparse.ArgumentParser, "parse_known_args", catch):
                main.main(command.split())
        except Caught as caught:
            for action in caught.args[0]._actions:
                for name in action.option_strings or [action.dest]:
                    yield f"flag epp {command} {name} default={action.default!r}".replace("  ", " ")
                    yield from (
                        f"flag epp {command} {name}={choice}".replace("  ", " ") for choice in action.choices or ()
                    )


def _config():
    owners = {"": list(catalog.parameters_of(PickerConfig))}
    for name, kind in registry.built_ins().items():
        described = catalog.describe(name, kind)
        owners[f"{name} "] = described.parameters
        yield from (f"plugin {spelling}" for spelling in (name, *described.aliases))
    for owner, parameters in owners.items():
        for each in parameters:
            default = "required" if each.required else f"default={each.default!r}"
            yield f"config {owner}{each.name}: {each.type} {default}"


def _fields(label, value):
    """Maps that are keyed by data, such as header names, are not followed."""
    if isinstance(value, list):
        for item in value:
            yield from _fields(f"{label}[]", item)
    elif isinstance(value, dict):
        for key, item in value.items():
            if re.fullmatch(r"[a-z_0-9]+", key):
                yield f"json {label}.{key}"
                yield from _fields(f"{label}.{key}", item) if key != "default" else ()


def _printed(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main.main([*arguments, "--json"]) == 0
    return json.loads(output.getvalue())


async def _outputs():
    endpoints = make_endpoints(2)
    endpoints[1].labels = {"llm-d.ai/role": "prefill"}
    director = make_director(EVERYTHING_ON, endpoints)
    director.pool.record_metrics(endpoints[0], epp.ServerMetrics(waiting=0, running=0, kv_cache_usage=0), 0)
    Processor(director)
    async with metrics_port(director) as client:
        route(director, headers={"x-request-id": "known"})
        queued, _ = open_exchange(director)
        await asyncio.sleep(0)
        url = f"--url={client.base_url}"
        commands = {
            "status": ("status", url),
            "explain": ("explain", url),
            "explain-id": ("explain", "known", url),
            "explain-refused": ("explain", '--body={"prompt": ', "--path=/v1/completions", url),
            "plugins": ("plugins",),
            "simulate": ("simulate", "hot-prefix", "--limit=10", "--policy=default"),
        }
        lines = [
            line
            for label, command in commands.items()
            for line in _fields(label, await asyncio.to_thread(_printed, *command))
        ]
        director.close(queued)
    metrics = director.context.metrics
    for kind in ("counters", "histograms", "gauges"):
        for family in getattr(metrics, kind).values():
            for each in filter(None, (family, family.legacy)):
                lines += [f"metric {each.name} in {kind}", *(f"metric {each.name} by {label}" for label in each.labels)]
    return lines


def surface():
    return {*_python_api(), *_flags(), *_config(), *asyncio.run(_outputs())}


def test_the_public_surface_is_kept():
    current, recorded = surface(), set(SNAPSHOT.read_text().splitlines())
    before_a_new_choice = {re.sub(r" or \w+ default=", " default=", line) for line in current}
    lost = recorded - current - before_a_new_choice
    assert not sorted(lost), "these were removed or changed, which breaks programs that use them"
    assert not sorted(current - recorded), "these are new: record them with `python -m tests.test_public_surface`"


if __name__ == "__main__":
    known = SNAPSHOT.read_text().splitlines() if SNAPSHOT.exists() else ()
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted({*known, *surface()})))
