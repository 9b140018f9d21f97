"""Reads the YAML that people write: configs, endpoint files and objectives."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from epp.api.errors import SetupError
from epp.api.limits import Limits
from epp.yamlfiles import validation
from epp.yamlfiles.tree import Location, Node, OverLimit, TreeReader

M = TypeVar("M", bound=BaseModel)

# YAML refuses a tab even on a blank line or before a comment, where it can mean nothing.
_IDLE_TABS = re.compile(r"^ *\t[ \t]*+(?=#|$)", re.MULTILINE)
_MANIFEST = re.compile(r"^(apiVersion|kind|plugins|endpoints):", re.MULTILINE)
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x84\x86-\x9f\ud800-\udfff\ufffe\uffff]")


@dataclass(frozen=True)
class Document:
    source: str
    root: Node
    name: str = ""
    """The key that it stands under, if it is a part of something else."""

    @cached_property
    def value(self) -> Any:
        return self.root.plain()

    def fault(self, location: Location, cause: str) -> SetupError:
        """An error that names the file, the line and the place, such as `("plugins", 2, "type")`."""
        return SetupError(self.describe(self.root.at(*location), cause))

    def describe(self, node: Node, cause: str) -> str:
        place = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in node.path).removeprefix(".")
        place = place if place.isprintable() else repr(place)
        origin = f"{self.source}:{node.line}" if node.line else self.source
        return ": ".join(part for part in (origin, place, cause) if part)

    def validate(self, model: type[M], location: Location = ()) -> M:
        """Reads the document, or a part, as `model`. Where that wants text, `true` and `1.10` are taken as written."""
        try:
            return validation.validate(model, self.root.at(*location))
        except validation.Invalid as invalid:
            raise SetupError(self.describe(invalid.node, invalid.cause)) from None


def parse_documents(
    text: str, source: str, limits: Limits, first_line: int = 1, *, with_config_maps: bool = False
) -> list[Document]:
    """Every document that is not empty. A ConfigMap gives the files in it, and a List its items, if it has any.

    `with_config_maps` also gives each such ConfigMap itself, for the files in it that are not YAML.
    """
    if len(text) > limits.file_bytes:
        raise _too_large(source, limits)
    reader = TreeReader(source, limits)

    def read(text: str, first_line: int) -> list[Node]:
        text = re.sub("^\ufeff", "", re.sub("\r\n?", "\n", text), flags=re.MULTILINE)
        text = _IDLE_TABS.sub(lambda blank: " " * len(blank[0]), text)
        if found := _UNPRINTABLE.search(text):
            line = first_line + text.count("\n", 0, found.start())
            raise SetupError(f"{source}:{line}: the character {found[0]!r} is not allowed in YAML")
        return reader.read(text, first_line)

    def unwrap(node: Node) -> Iterator[Document]:
        files = node.at("data").entries
        if node.at("kind").text != "ConfigMap" or not files:
            yield Document(source, node)
            return
        if with_config_maps:
            yield Document(source, node)
        named_as_yaml = [name for name in files if name.endswith((".yaml", ".yml", ".json"))]
        for name in named_as_yaml or files:
            try:
                roots = read(files[name].text, files[name].first_line)
            except SetupError as fault:
                if named_as_yaml or isinstance(fault, OverLimit) or _MANIFEST.search(files[name].text):
                    raise
                continue  # A script, or some other program's settings.
            for root in _listed(root for root in roots if root.entries or root.items):
                yield Document(source, root, name)

    return [document for root in _listed(read(text, first_line)) for document in unwrap(root)]


def _listed(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        if node.at("kind").text.endswith("List") and node.at("items").items:
            yield from _listed(node.at("items").items)
        else:
            yield node


def read_documents(path: Path, limits: Limits, *, with_config_maps: bool = False) -> list[Document]:
    try:
        with path.open("rb") as file:
            data = file.read(limits.file_bytes + 1)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    return decode_documents(data, str(path), limits, with_config_maps=with_config_maps)


def decode_documents(data: bytes, source: str, limits: Limits, *, with_config_maps: bool = False) -> list[Document]:
    """From UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    if len(data) > limits.file_bytes:
        raise _too_large(source, limits)
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{source}:{line}: not valid {error.encoding.upper()}; save the file as UTF-8") from None
    return parse_documents(text, source, limits, with_config_maps=with_config_maps)


def _too_large(source: str, limits: Limits) -> SetupError:
    return SetupError(f"{source} is larger than {limits.file_bytes} bytes (--max-config-size)")
