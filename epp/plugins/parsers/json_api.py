"""The base of parsers for JSON APIs that name the model in the body."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar
from urllib.parse import unquote

import epp
from epp.experimental import Parser, ResponseFilter
from epp.plugins.parsers import compression, rawjson
from epp.plugins.parsers.prompts import read_prompt
from epp.plugins.parsers.responses import NameRestorer, UsageReader

MAX_SETTING_BYTES = 65_536
"""A longer model name or setting is no real one, and is refused."""

_LEGIBLE_CODINGS = ("", "identity", *compression.CODINGS)
_GENERATING = ("completion", "chat", "response", "generate")


@dataclass(frozen=True, slots=True)
class Route:
    operation: str
    prompt_fields: tuple[str, ...]
    needs_one_of: tuple[str, ...] = ()
    """Only what no server could do without: the rest is the server's to judge."""
    limit_fields: tuple[str, ...] = ("max_tokens",)
    """The first that is set limits the output. A server ignores another route's."""
    does_inference: bool = True


class JsonApiParser(Parser):
    protocol: ClassVar[str]
    routes: ClassVar[Mapping[str, Route]]
    """By path suffix, longest first."""

    def setup(self) -> None:
        self._suffix = lru_cache(maxsize=64)(self._find_suffix)

    def claim(self, request: epp.Request) -> int:
        return len(self._suffix(request.path)) if request.method == "POST" else 0

    def parse(self, request: epp.Request) -> None:
        route = self.routes[self._suffix(request.path)]
        request.protocol, request.operation = self.protocol, route.operation
        request.does_inference = route.does_inference
        request.generates_text = route.does_inference and route.operation in _GENERATING
        if not request.body and not route.needs_one_of:
            return
        try:
            fields = request.raw_fields = rawjson.read_object(self._plain(request), self.context.limits.json_depth)
        except rawjson.NotJson:
            # Python servers ignore these headers, and read JSON in UTF-16 and UTF-32 too.
            coded = request.headers.get("content-encoding", "").strip().lower() not in _LEGIBLE_CODINGS
            form = request.headers.get("content-type", "").startswith("multipart/")
            if (coded or form) and not _is_wide_json(request.body):
                return  # Some servers take forms and encodings that we cannot read.
            raise
        if route.needs_one_of and not any(name in fields for name in route.needs_one_of):
            raise epp.Reject(f"a {route.operation} request must have the field {route.needs_one_of[0]!r}")
        request.model = _text(request, "model")
        if "cache_salt" in fields:
            request.cache_salt = _text(request, "cache_salt")
        request.stream = _scalar(request, "stream") is True
        for name in route.limit_fields:
            if name in fields and (limit := token_limit(_scalar(request, name))) is not None:
                request.max_tokens = limit
                break
        read_prompt(request, *route.prompt_fields)

    def rewrite_model(self, request: epp.Request, name: str) -> None:
        if request.raw_fields:
            self.set_field(request, "model", name)

    def set_field(self, request: epp.Request, name: str, value: Any) -> None:
        if not request.raw_fields:
            raise ValueError("the body is not JSON that the picker can read, so it has no fields to set")
        plain = self._plain(request)
        spliced = rawjson.set_field(plain, name, value)
        request.body = spliced if plain is request.body else compression.compress_like(request.body, spliced)

    def response_filter(self, request: epp.Request, response: epp.Response) -> ResponseFilter | None:
        usage = UsageReader(response)
        return NameRestorer(request, "model", usage) if request.model not in ("", request.target_model) else usage

    def _plain(self, request: epp.Request) -> bytes:
        if compression.is_compressed(request.body, request.headers.get("content-encoding", "")):
            return compression.inflate(request.body, self.context.limits.inflated_bytes)
        return request.body

    def _find_suffix(self, path: str) -> str:
        """Python's `$` matches before a last newline, so FastAPI serves `/v1/completions%0A`."""
        return next(filter(unquote(path).rstrip("/\n").endswith, self.routes), "")


def token_limit(value: object) -> int | None:
    """Servers built on pydantic read `"16"` and `16.0` as 16."""
    if type(value) is int and 0 <= value < 2**31:
        return value
    try:
        limit = int(float(value)) if isinstance(value, int | float | str) else -1
    except (ValueError, OverflowError):
        return None
    return min(limit, 2**31) if limit >= 0 else None


def _is_wide_json(body: bytes) -> bool:
    encoding = json.detect_encoding(body)
    return not encoding.startswith("utf-8") and body[:4096].decode(encoding, "replace").lstrip()[:1] in ("{", "")


def _scalar(request: epp.Request, name: str) -> object:
    raw = request.raw_fields.get(name)
    if raw is not None and len(raw) > MAX_SETTING_BYTES:
        raise epp.Reject(f"the field {name!r} is longer than {MAX_SETTING_BYTES} bytes")
    return None if raw is None else rawjson.scalar(bytes(raw))


def _text(request: epp.Request, name: str) -> str:
    value = _scalar(request, name)
    return value if isinstance(value, str) else ""
