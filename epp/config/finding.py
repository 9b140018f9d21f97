"""Finds the configs and plugin modules in a file that holds other things too, such as manifests or Helm values."""

import difflib
import re
from collections.abc import Iterator, Sequence

from epp.api.errors import SetupError
from epp.api.limits import Limits
from epp.config.schema import KIND, PickerConfig
from epp.yamlfiles.documents import Document, parse_documents
from epp.yamlfiles.tree import Node

_FIELDS = [field.alias or name for name, field in PickerConfig.model_fields.items()]
_FIELDS += ["metadata", "parser", "saturationDetector", "data"]
_OWN_FIELDS = ("flowControl", "requestHandler", "dataLayer")
_OPENING_LINE = re.compile(rf"""\{{?\s*["']?(?:plugins|featureGates|{"|".join(_OWN_FIELDS)})["']?:(?:$|\s*[\[{{#])""")
_TELLING_LINE = re.compile(rf"""plugins:(?:$|\s+[\[#])|kind:\s+["']?{KIND}""")


def find_configs(documents: Sequence[Document], source: str, limits: Limits) -> list[Document]:
    """Each config, at any depth, whether it is written as YAML or held as text. Raises SetupError if there is none."""
    unwrapped = [document for document in documents if document.root.at("kind").text != "ConfigMap"]
    found = [config for document in unwrapped for config in _within(document, document.root, limits)]
    found = found or [document for document in unwrapped if _is_misspelt_config(document.root)]
    if not found:
        raise SetupError(f"{source} holds no {KIND}" if documents else f"{source} is empty; it should hold an {KIND}")
    return found


def find_modules(documents: Sequence[Document]) -> dict[str, str]:
    """The source of each Python module in a ConfigMap or in the chart's `pluginFiles`, by the module's name."""
    return {
        name.removesuffix(".py"): file.text
        for document in documents
        for holder in ("data", "pluginFiles")
        for name, file in document.root.at(holder).entries.items()
        if name.endswith(".py") and name.removesuffix(".py").isidentifier()
    }


def _within(document: Document, node: Node, limits: Limits) -> Iterator[Document]:
    if _is_config(node):
        yield Document(document.source, node, document.name or next(map(str, node.path[-1:]), ""))
    elif _holds_config(node):
        text = node.text.removeprefix("--config-text=")
        name = str(node.path[-1]) if isinstance(node.path[-1], str) else "--config-text"
        for held in parse_documents(text, document.source, limits, node.first_line):
            if _is_config(held.root) or (held.root.at("kind").text and _is_misspelt_config(held.root)):
                yield Document(held.source, held.root, name)
    else:
        for child in (*node.entries.values(), *node.items):
            yield from _within(document, child, limits)


def _is_config(node: Node) -> bool:
    """`kind` may be left out, and other charts have values called `plugins` and `featureGates` too."""
    if kind := node.at("kind").text:
        return kind == KIND
    typed_plugins = any(plugin.at("type").text for plugin in node.at("plugins").items)
    if typed_plugins or "schedulingProfiles" in node.entries:
        return True
    queues = any(gate.text == "flowControl" for gate in node.at("featureGates").items)
    is_in_place = not node.path or node.path[-1] in ("config", "inline")
    has_own_field = is_in_place and not node.entries.keys().isdisjoint(_OWN_FIELDS)
    return node.entries.keys() <= set(_FIELDS) and (queues or has_own_field)


def _holds_config(node: Node) -> bool:
    """Prose, as in a CRD's descriptions, may name the kind as well."""
    text = node.text.strip().removeprefix("--config-text=")
    lines = [line for line in map(str.strip, text.splitlines()) if line and not line.startswith(("#", "---"))]
    if not (node.path and lines):
        return False
    is_json = lines[0].startswith("{") and f'"{KIND}"' in text
    return is_json or bool(_OPENING_LINE.match(lines[0])) or any(map(_TELLING_LINE.match, lines))


def _is_misspelt_config(root: Node) -> bool:
    if kind := root.at("kind").text:
        return bool(difflib.get_close_matches(kind, [KIND], cutoff=0.85))
    like_ours = [key for key in root.entries if difflib.get_close_matches(key, _FIELDS, cutoff=0.85)]
    return 2 * len(like_ours) >= len(root.entries)
