"""Reads traces: Mooncake's JSON lines and Azure's CSV, told apart by their content."""

import codecs
import csv
import gzip
import io
import json
import logging
import math
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

from epp.api.errors import SetupError
from epp.simulation import trace_values
from epp.simulation.workloads import BLOCK_TOKENS, Arrival

log = logging.getLogger(__name__)

T = TypeVar("T")
Row = tuple[int, Mapping[str, object]]
"""A line number, and values by their column's `_key`."""

FORMAT, VERSION = "epp-trace", 1
"""What the first line of a recorded trace says. New fields need no new version; a changed meaning does."""
SMALLEST_BLOCK = 4

_AZURE = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_MOONCAKE = ("timestamp", "input_length", "output_length")
_SESSIONS = ("session_id", "input_length", "output_length")
_BETWEEN_OBJECTS = re.compile(r"(?:[\s,\[\]\ufeff\x1a]+|(?:#|//|```).*)*")
_COMMENT = re.compile(r"```|#(?!(?:DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!|#+)$)")
"""Starts a row that is no request. A spreadsheet's error, or its ### for a narrow cell, is a bad value instead."""
_JSON_START = re.compile(r"^[\s\[]*\{", re.MULTILINE)


class _BadLine(Exception):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"{line}: {cause}")


def read_trace(path: Path) -> list[Arrival]:
    """In order of time."""
    try:
        text = _decode(path.read_bytes())
        rows = list(_json_rows(text) if _JSON_START.search(text, 0, 4096) else _csv_rows(text))
        block_tokens = _block_tokens([row for row in rows if row[1].get("format") == FORMAT])
        rows = [row for row in rows if row[1].get("format") != FORMAT]
        if not rows:
            raise ValueError("it holds no requests")
        arrivals = _with_senders(_mooncake(rows, block_tokens) if "inputlength" in rows[0][1] else _azure(rows), rows)
    except _BadLine as error:
        raise SetupError(f"{path}:{error}") from None
    except (OSError, ValueError, EOFError, zlib.error, csv.Error) as error:
        raise SetupError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    return sorted(arrivals, key=lambda arrival: arrival.at)


def _decode(data: bytes) -> str:
    if data.startswith(b"\x1f\x8b"):
        data = gzip.decompress(data)
    if data.startswith(b"PK\x03\x04"):
        raise ValueError("it is a workbook or a zip archive; save the trace as CSV or JSON lines")
    encoding = json.detect_encoding(data[:4] if not data.startswith(codecs.BOM_UTF8) else data)
    return io.StringIO(data.decode(encoding, errors="replace"), newline=None).read()


def _key(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def _json_rows(text: str) -> Iterator[Row]:
    """Objects one after another, whether a line each, indented, or in an array."""
    decoder, position, line = json.JSONDecoder(), 0, 1
    keys: dict[str, str] = {}
    while (gap := _BETWEEN_OBJECTS.match(text, position)) and gap.end() < len(text):
        line += gap[0].count("\n")
        try:
            value, position = decoder.raw_decode(text, gap.end())
        except (ValueError, RecursionError) as error:
            raise _BadLine(line, f"not valid JSON: {getattr(error, 'msg', 'it is too deep or too long')}") from None
        if not isinstance(value, dict):
            raise _BadLine(line, "each request must be a JSON object")
        yield line, {keys.get(name) or keys.setdefault(name, _key(name)): item for name, item in value.items()}
        line += text.count("\n", gap.end(), position)


def _csv_rows(text: str) -> Iterator[Row]:
    """Passes over whatever stands above the header, and over empty rows, comments and repeats of the header."""
    lines = text.split("\n")
    start, delimiter, header = _find_header(lines)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        line = start + reader.line_num
        if not "".join(cells).strip(" \t\x1a-:#") or _COMMENT.match(cells[0]):
            continue
        if _key(cells[-1]) == header[-1] and [_key(cell) for cell in cells] == header:
            continue
        if any(cell.strip() for cell in cells[len(header) :]):
            raise _BadLine(line, f"{len(cells)} values under {len(header)} columns; quote any that holds {delimiter!r}")
        yield line, dict(zip(header, cells, strict=False))


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    for index, line in enumerate(lines[:50]):
        for delimiter in ",;\t|":
            header = [_key(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
            if any(all(header.count(_key(name)) == 1 for name in names) for names in (_AZURE, _MOONCAKE, _SESSIONS)):
                return index, delimiter, header
    raise ValueError(
        f"not a trace; expected JSON lines with {', '.join(_MOONCAKE)} and hash_ids,"
        f" or CSV with one column each of {', '.join(_AZURE)}"
    )


def _column(rows: list[Row], name: str, parse: Callable[[object], T], default: T | None = None) -> list[T]:
    """With no `default`, every row must have a value."""
    key, values = _key(name), []
    for line, row in rows:
        value = row.get(key)
        if value is None or value == "":
            if default is None:
                raise _BadLine(line, f"{name} is missing")
            values.append(default)
            continue
        try:
            values.append(parse(value))
        except ValueError as error:
            raise _BadLine(line, f"{name} is {str(value)[:40]!r}: {error}") from None
    return values


def _block_tokens(headers: list[Row]) -> int:
    if not headers:
        return BLOCK_TOKENS
    if len(headers) > 1:
        raise _BadLine(headers[1][0], "a second recording starts here; its times and ids do not go with the first's")
    if (version := _column(headers, "version", trace_values.number)[0]) != VERSION:
        raise _BadLine(headers[0][0], f"the trace has version {version:g}, and this epp reads {VERSION}; upgrade epp")
    if (size := _column(headers, "block_size", trace_values.count, BLOCK_TOKENS)[0]) < SMALLEST_BLOCK:
        raise _BadLine(headers[0][0], f"block_size must be at least {SMALLEST_BLOCK}")
    return size


def _azure(rows: list[Row]) -> list[Arrival]:
    day_first = trace_values.is_day_first(row.get("timestamp") for _, row in rows)
    prompts, outputs = (_column(rows, name, trace_values.count) for name in _AZURE[1:])
    times = _column(rows, _AZURE[0], lambda value: trace_values.moment(value, day_first))
    return list(map(Arrival, times, prompts, outputs))


def _mooncake(rows: list[Row], block_tokens: int) -> list[Arrival]:
    marks = trace_values.thousands_marks(row.get(key) for key in map(_key, _MOONCAKE[1:]) for _, row in rows)
    times = _column(rows, _MOONCAKE[0], lambda value: trace_values.milliseconds(value, marks), math.nan)
    prompts, outputs = (_column(rows, name, trace_values.count) for name in _MOONCAKE[1:])
    if len(rows) > 1 and str(rows[-1][1].get("sessionid")).lower() == "total" and prompts[-1] == sum(prompts[:-1]):
        raise _BadLine(rows[-1][0], "this row is the total of the others; remove it")
    known: dict[tuple[int, str], int] = {}
    arrivals = []
    for (line, row), at, prompt, output in zip(rows, times, prompts, outputs, strict=True):
        ids = row.get("hashids") or []
        if isinstance(ids, str):
            ids = re.findall(r"[-\w]+", ids)
        if not isinstance(ids, list) or len(ids) > prompt // block_tokens + 2:
            raise _BadLine(line, f"hash_ids must be a list with one id for each {block_tokens} tokens of the prompt")
        blocks = [-1]
        for name in ids:  # Renumbered, so that an id stands for its whole prefix even where the file's do not.
            blocks.append(known.setdefault((blocks[-1], str(name)), len(known)))
        arrivals.append(Arrival(at / 1000, prompt, output, blocks[1:], block_tokens=block_tokens))
    return arrivals


def _with_senders(arrivals: list[Arrival], rows: list[Row]) -> list[Arrival]:
    """Adds each request's session, priority and tenant. A turn with no time is put after the one before it."""
    all_timed = not any(math.isnan(arrival.at) for arrival in arrivals)

    def column(name: str, parse: Callable[[object], T], default: T) -> list[T]:
        """A trace that has every time can be played without the column, which may be another tool's of that name."""
        try:
            return _column(rows, name, parse, default)
        except _BadLine as error:
            if not all_timed:
                raise
            log.warning("the trace's %s column is ignored, because of line %s", name, error)
            return [default] * len(rows)

    sessions, tenants = (column(name, trace_values.name, "") for name in ("session_id", "tenant"))
    delays, priorities = column("delay", trace_values.delay, 0.0), column("priority", trace_values.priority, 0)
    latest: dict[str, float] = {}
    completed = []
    for n, arrival in enumerate(arrivals):
        session, timed = sessions[n], not math.isnan(arrival.at)
        if not timed and not session:
            raise _BadLine(rows[n][0], "timestamp is missing; only a turn with a session_id can do without")
        at = latest[session] = arrival.at if timed else latest.get(session, 0.0)
        completed.append(
            arrival._replace(
                at=at, session=session, pause=delays[n], timed=timed, priority=priorities[n], tenant=tenants[n]
            )
        )
    return completed
