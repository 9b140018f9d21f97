"""Writes the reference page from the code: `python -m epp.config.reference > docs/plugin-reference.md`."""

from collections.abc import Iterable, Iterator

from epp.config import catalog, registry
from epp.config.schema import PickerConfig
from epp.config.unsupported import NEAREST_TYPE

_INTRODUCTION = """\
# Config and plugin reference

Generated from the code by `python -m epp.config.reference > docs/plugin-reference.md`. `epp plugins TYPE` prints the
same for one type. [Configuration](configuration.md) explains how the parts fit together.

A duration is written `50ms`, `2s` or `1m30s`, and a quantity `500`, `1k` or `10Gi`.
"""

# A type is listed under the first section that has one of its roles.
_SECTIONS = {
    "Profile handlers and deciders": {"ProfileHandler", "Decider"},
    "Admission and flow control": {
        "SaturationDetector",
        "Admitter",
        "FairnessPolicy",
        "OrderingPolicy",
        "UsageLimitPolicy",
    },
    "Scorers": {"Scorer"},
    "Filters": {"Filter", "Screener", "Steerer"},
    "Pickers": {"Picker"},
    "Parsers and validators": {"Parser", "Validator"},
    "Data layer": {"DataLayer", "DataSource"},
}
_OTHERS = "Producers and other hooks"


def render() -> str:
    return "\n".join(_lines())


def _lines() -> Iterator[str]:
    sections: dict[str, list[catalog.PluginType]] = {title: [] for title in (*_SECTIONS, _OTHERS)}
    for name, kind in registry.built_ins().items():
        plugin = catalog.describe(name, kind)
        sections[next((t for t, roles in _SECTIONS.items() if roles & set(plugin.roles)), _OTHERS)].append(plugin)

    yield _INTRODUCTION
    index = [(title, ", ".join(f"[{p.type}](#{p.type})" for p in plugins)) for title, plugins in sections.items()]
    yield from table(("Kind", "Types"), index)
    yield "## Config fields\n"
    yield from _parameter_table("Field", catalog.parameters_of(PickerConfig))
    for title, plugins in sections.items():
        yield f"## {title}\n"
        for plugin in plugins:
            yield from _plugin(plugin)
    yield "## Not supported\n"
    yield "The Go picker has or had these types. `epp check` and start-up refuse them by name.\n"
    yield from table(("Type", "Nearest"), [(f"`{name}`", f"`{nearest}`") for name, nearest in NEAREST_TYPE.items()])


def _plugin(plugin: catalog.PluginType) -> Iterator[str]:
    yield f"### {plugin.type}\n"
    yield f"{plugin.description}\n"
    facts = [f"Roles: {', '.join(plugin.roles)}."]
    facts += ["On by default."] * plugin.implicit + [f"Also called `{alias}`." for alias in plugin.aliases]
    yield f"{' '.join(facts)}\n"
    if plugin.parameters:
        yield from _parameter_table("Parameter", plugin.parameters)


def _parameter_table(heading: str, parameters: Iterable[catalog.Parameter]) -> Iterator[str]:
    rows = []
    for parameter in parameters:
        default = f"`{shown}`" if (shown := catalog.shown_default(parameter)) else "required" * parameter.required
        rows.append((f"`{parameter.name}`", parameter.type, default, parameter.description))
    return table((heading, "Type", "Default", "Meaning"), rows)


def table(heading: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> Iterator[str]:
    for row in (heading, ("---",) * len(heading), *rows):
        yield "| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |"
    yield ""


if __name__ == "__main__":
    print(render(), end="")
