"""Parses YAML, within limits, into a tree that remembers where and how each value was written.

Scalars follow YAML 1.2: `on`, `no` and `2024-01-01` are text, and `010` is ten.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import yaml

from epp.api.errors import SetupError
from epp.api.limits import Limits

Location = Sequence[str | int]

MAX_DEPTH = 64
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_WORDS = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_INTEGER = re.compile(r"[-+]?[0-9]{1,100}")
_FLOAT = re.compile(r"[-+]?([0-9]{1,100}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")
_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "map", "seq")}
_PASTED = {
    "^```": "this Markdown fence is not YAML; remove it",
    "^[\u201c\u201d\u2018\u2019]": "this value starts with a curly quote; use a straight one",
    "\xa0": "this line has a no-break space; use an ordinary one",
}


class OverLimit(SetupError):
    """A file that may be sound, but is larger than the limits allow."""


@dataclass(eq=False, slots=True)
class Node:
    value: Any
    """A dict of nodes, a list of nodes, or a scalar."""
    line: int
    path: tuple[str | int, ...] = ()
    """Where the file has it. A node that is moved keeps its line and path."""
    text: str = ""
    """A scalar, as written."""
    is_block: bool = False
    """Whether that text starts on the next line, after a `|`."""

    @property
    def first_line(self) -> int:
        """Where a file that this scalar holds begins."""
        return self.line + self.is_block

    @classmethod
    def of(cls, value: Any, line: int = 0, path: tuple[str | int, ...] = ()) -> Node:
        """A value that comes from code. Line 0 is in no file."""
        if isinstance(value, dict):
            return cls({key: cls.of(item, line, (*path, key)) for key, item in value.items()}, line, path)
        if isinstance(value, list):
            return cls([cls.of(item, line, (*path, n)) for n, item in enumerate(value)], line, path)
        return cls(value, line, path, str(value))

    @property
    def entries(self) -> dict[str, Node]:
        """Empty unless this is a mapping."""
        return self.value if isinstance(self.value, dict) else {}

    @property
    def items(self) -> list[Node]:
        """Empty unless this is a list."""
        return self.value if isinstance(self.value, list) else []

    def at(self, *location: str | int) -> Node:
        """An empty node, placed at its nearest ancestor, stands for one that is absent."""
        node = self
        for key in location:
            node = node.child(key) or Node(None, node.line, node.path)
        return node

    def walk(self) -> Iterator[Node]:
        yield self
        for child in (*self.entries.values(), *self.items):
            yield from child.walk()

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: child.plain() for key, child in self.value.items()}
        if isinstance(self.value, list):
            return [child.plain() for child in self.value]
        return self.value

    def child(self, key: str | int) -> Node | None:
        if isinstance(self.value, dict):
            return self.value.get(key)
        found = isinstance(self.value, list) and isinstance(key, int) and 0 <= key < len(self.value)
        return self.value[key] if found else None

    def closest(self, location: Location) -> Node:
        """Follows `location`, passing over steps that the tree lacks, such as pydantic's names for a union's arms."""
        node = self
        for key in location:
            node = node.child(key) or node
        return node

    def remove(self, unwanted: Iterable[Node]) -> bool:
        """Takes out the descendants that stand where these do, which may be copies. False if there are none."""
        places, removed = {(node.path, node.line) for node in unwanted}, False
        for parent in self.walk():
            for key, child in reversed([*parent.entries.items(), *enumerate(parent.items)]):
                if (child.path, child.line) in places:
                    del parent.value[key]
                    removed = True
        return removed

    def copy(self) -> Node:
        if isinstance(self.value, dict):
            return replace(self, value={key: child.copy() for key, child in self.value.items()})
        if isinstance(self.value, list):
            return replace(self, value=[child.copy() for child in self.value])
        return replace(self)


class _AsWritten:
    """A number that is wanted as text, such as the label value 1.10, gives back what the file said."""

    text: str

    def __str__(self) -> str:
        return self.text


class _Integer(_AsWritten, int): ...


class _Float(_AsWritten, float): ...


def _scalar(text: str) -> Any:
    if text in _WORDS:
        return _WORDS[text]
    for pattern, kind, keeping_text in ((_INTEGER, int, _Integer), (_FLOAT, float, _Float)):
        if pattern.fullmatch(text):
            if str(kind(text)) == text:
                return kind(text)
            number = keeping_text(text)
            number.text = text
            return number
    return text


def _pasting_fault(text: str) -> str:
    """Unquoted text that came from a web page or a word processor."""
    return next((cause for pattern, cause in _PASTED.items() if re.search(pattern, text)), "")


class TreeReader:
    """Reads one file. Its limits also cover the files embedded in it, and whatever its aliases expand to."""

    def __init__(self, source: str, limits: Limits) -> None:
        self._source = source
        self._limits = limits
        self._nodes = self._characters = 0
        self._first_line = 1
        self._events: Iterator[Any] = iter(())
        self._anchors: dict[str, Node] = {}

    def read(self, text: str, first_line: int = 1) -> list[Node]:
        """One node for each document that is not empty."""
        self._first_line, self._characters, self._anchors = first_line, 0, {}
        self._events = yaml.parse(text, _LOADER)
        try:
            starts = (event for event in self._events if isinstance(event, yaml.DocumentStartEvent))
            roots = [self._node(next(self._events), ()) for _ in starts]
        except yaml.MarkedYAMLError as error:
            raise self._syntax_fault(error, text.split("\n")) from None
        except UnicodeDecodeError:
            raise self._fault(first_line, "a tag in this file has a % escape that is not UTF-8") from None
        return [root for root in roots if root.value is not None]

    def _node(self, event: Any, path: tuple[str | int, ...]) -> Node:
        line = self._line(event)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._fault(line, f"the alias *{event.anchor} has no complete &{event.anchor} before it")
            return self._expand(self._anchors[event.anchor], path, line)
        if event.tag is not None and event.tag not in _TAGS:
            raise self._fault(line, f"the tag {event.tag} is not supported; quote a value that starts with !")
        node = Node(None, line, path, getattr(event, "value", ""))
        self._count(node, line)
        if isinstance(event, yaml.MappingStartEvent):
            node.value = self._mapping(path)
        elif isinstance(event, yaml.SequenceStartEvent):
            node.value = [self._node(item, (*path, n)) for n, item in enumerate(self._until(yaml.SequenceEndEvent))]
        else:
            node.is_block = event.style in ("|", ">")
            is_text = event.tag.endswith(":str") if event.tag else bool(event.style)
            node.value = node.text if is_text else _scalar(node.text)
            if not (event.style or node.text.isascii()) and (cause := _pasting_fault(node.text)):
                raise self._fault(line, cause)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _mapping(self, path: tuple[str | int, ...]) -> dict[str, Node]:
        entries: dict[str, Node] = {}
        for event in self._until(yaml.MappingEndEvent):
            # A collection is refused unread: keys add nothing to a path, so their nesting would have no bound.
            key = None if isinstance(event, yaml.CollectionStartEvent) else self._node(event, path)
            if key is None or isinstance(key.value, dict | list):
                cause = "a key must be plain text; is this a template that was not rendered?"
                raise self._fault(self._line(event), cause)
            if key.text in entries:
                raise self._fault(key.line, f"duplicate key {key.text!r}, first given on line {entries[key.text].line}")
            entries[key.text] = self._node(next(self._events), (*path, key.text))
            entries[key.text].line = key.line
        if merge := entries.pop("<<", None):
            for base in merge.value if isinstance(merge.value, list) else [merge]:
                if not isinstance(base.value, dict):
                    raise self._fault(merge.line, "<< merges only mappings")
                entries = base.value | entries
        return entries

    def _until(self, end: type) -> Iterator[Any]:
        while not isinstance(event := next(self._events), end):
            yield event

    def _expand(self, original: Node, path: tuple[str | int, ...], alias_line: int) -> Node:
        node = replace(original, path=path)
        self._count(node, alias_line)
        if isinstance(node.value, dict):
            node.value = {key: self._expand(child, (*path, key), alias_line) for key, child in node.value.items()}
        elif isinstance(node.value, list):
            node.value = [self._expand(child, (*path, n), alias_line) for n, child in enumerate(node.value)]
        return node

    def _count(self, node: Node, line: int) -> None:
        self._nodes += 1
        self._characters += len(node.text)
        most_nodes, most_bytes = self._limits.yaml_nodes, self._limits.file_bytes
        if self._nodes > most_nodes:
            raise self._fault(
                line, f"more than {most_nodes} values, with aliases expanded (--max-yaml-nodes)", OverLimit
            )
        if self._characters > most_bytes:
            raise self._fault(
                line, f"more than {most_bytes} bytes, with aliases expanded (--max-config-size)", OverLimit
            )
        if len(node.path) > MAX_DEPTH:
            raise self._fault(line, f"nested more than {MAX_DEPTH} deep")

    def _line(self, event: Any) -> int:
        return int(event.start_mark.line) + self._first_line

    def _syntax_fault(self, error: yaml.MarkedYAMLError, lines: list[str]) -> SetupError:
        index = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
        cause = f"not valid YAML: {error.problem}"
        if error.context_mark and error.context_mark.line != index:
            cause += f" ({error.context} that starts on line {error.context_mark.line + self._first_line})"
        if re.match(r"[ -]*\t", lines[index]):
            cause = "this line is indented with a tab; YAML needs spaces"
        for near in range(max(0, index - 1), index + 1):  # The parser may only notice on the next line.
            if pasted := _pasting_fault(lines[near].partition("#")[0]):
                return self._fault(near + self._first_line, pasted)
        for earlier in range(index, -1, -1):  # YAML takes it for text, which may run on for some lines.
            if lines[earlier].lstrip().startswith("// "):
                return self._fault(earlier + self._first_line, "a comment starts with #, and not with //")
            if earlier < index - 1 and ":" in lines[earlier]:
                break
        return self._fault(index + self._first_line, cause)

    def _fault(self, line: int, cause: str, kind: type[SetupError] = SetupError) -> SetupError:
        return kind(f"{self._source}:{line}: {cause}")
