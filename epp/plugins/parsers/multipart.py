"""Finds a text field in a multipart form, without copying the files around it."""

import re
from email.message import Message

from epp.plugins.parsers import punctuation

_MAX_PARTS = 1024
_MAX_HEADER_BYTES = 8192
_SEARCHED_AT_ONCE = 1 << 18
_DISPOSITION = re.compile(rb"(?im)^content-disposition[ \t]*:(.*)$")


def is_form(content_type: str) -> bool:
    return content_type.lstrip().lower().startswith("multipart/form-data")


def find_field(body: bytes, content_type: str, name: str) -> list[slice]:
    """Where each value of the field is. A malformed form has none after its fault, and is for the server to refuse."""
    boundary = _header(content_type).get_boundary()
    if not boundary:
        return []
    delimiter, found = b"\r\n--" + boundary.encode(errors="replace"), []
    position = -2 if body.startswith(delimiter[2:]) else _find(body, delimiter, 0)  # The first needs no line break.
    for _ in range(_MAX_PARTS if position != -1 else 0):
        start = position + len(delimiter)
        blank_line = body.find(b"\r\n\r\n", start, start + _MAX_HEADER_BYTES)
        if body.startswith(b"--", start) or blank_line < 0 or (position := _find(body, delimiter, blank_line + 4)) < 0:
            break
        if disposition := _DISPOSITION.search(body[start:blank_line]):
            part = _header(disposition[1].decode("latin-1").strip())
            if part.get_param("name") == name and part.get_param("filename") is None:
                found.append(slice(blank_line + 4, position))
    return found


def _header(value: str) -> Message:
    message = Message()
    message["content-type"] = value[:1024]
    punctuation.passed_over(64 * len(value))
    return message


def _find(body: bytes, delimiter: bytes, start: int) -> int:
    for position in range(start, len(body), _SEARCHED_AT_ONCE):
        if (found := body.find(delimiter, position, position + _SEARCHED_AT_ONCE + len(delimiter))) >= 0:
            return found
        punctuation.passed_over(_SEARCHED_AT_ONCE)
    return -1
