"""Header changes that plugins ask for."""

import re

_NAME = re.compile(r":?[a-z0-9!#$%&'*+.^_`|~-]+")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")


class HeaderEditing:
    """Keeps `headers` current, and records each change for the proxy: a value, or None for a removal."""

    __slots__ = ()
    headers: dict[str, str]
    _header_changes: dict[str, str | None]

    def set_header(self, name: str, value: str) -> None:
        """Adds or replaces a header."""
        name = name.lower()
        if not _NAME.fullmatch(name) or _CONTROL_CHARACTER.search(value):
            raise ValueError(f"header {name!r} has a character that HTTP forbids")
        self.headers[name] = self._header_changes[name] = value

    def remove_header(self, name: str) -> None:
        """Removes a header, if it is there."""
        name = name.lower()
        if self.headers.pop(name, None) is not None:
            self._header_changes[name] = None
