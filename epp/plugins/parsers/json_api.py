"""The base of parsers for JSON APIs that name the model in the body."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, ClassVar
from urllib.parse import unquote

import epp
from epp.experimental import Limits, Parser, ResponseFilter
from epp.plugins.parsers import compression, rawjson, values
from epp.plugins.parsers.prompts import Layout, read_prompt
from epp.plugins.parsers.responses import ON_ID, IdReader, NameRestorer, UsageReader

MAX_SETTING_BYTES = 65_536
"""A longer model name or setting is no real one, and is refused."""

_LEGIBLE_CODINGS = ("", "identity", *compression.CODINGS)
_TRUE = ("true", "1", "1.0", "yes", "on", "t", "y")
_MAX_CHOICES = 1024
GENERATING = ("completion", "chat", "response", "generate")


@dataclass(frozen=True, slots=True)
class Route:
    operation: str
    layout: Layout
    needs_one_of: tuple[str, ...] = ()
    """Only what no server could do without: the rest is the server's to judge."""
    limit_fields: tuple[str, ...] = ("max_tokens",)
    """The first that is not 0 limits the output. A server ignores another route's."""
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
        self._parse(request, self.routes[self._suffix(request.path)])

    def _parse(self, request: epp.Request, route: Route) -> None:
        request.protocol, request.operation = self.protocol, route.operation
        request.does_inference = route.does_inference
        request.generates_text = route.does_inference and route.operation in GENERATING
        if not request.body and not route.needs_one_of:
            return
        try:
            built = self._read_fields(request, route)
        except rawjson.NotJson:
            # Python servers ignore these headers, and read JSON in UTF-16 and UTF-32 too.
            coded = request.headers.get("content-encoding", "").strip().lower() not in _LEGIBLE_CODINGS
            form = request.headers.get("content-type", "").startswith("multipart/")
            if (coded or form) and not is_wide_json(request.body):
                return  # Some servers take forms and encodings that we cannot read.
            raise
        fields = request.raw_fields
        if route.needs_one_of and fields.keys().isdisjoint(route.needs_one_of):
            raise epp.Reject(f"a {route.operation} request must have the field {route.needs_one_of[0]!r}")
        request.model = _text(request, "model")
        if "cache_salt" in fields:
            request.cache_salt = _text(request, "cache_salt")
        request.stream = "stream" in fields and is_true(_scalar(request, "stream"))
        for name in route.limit_fields:
            if name in fields and not request.max_tokens and (limit := token_limit(_scalar(request, name))) is not None:
                request.max_tokens = limit
        # llama.cpp's own name wins there and is ignored elsewhere, so either may be the real limit.
        if "n_predict" in fields and (limit := token_limit(_scalar(request, "n_predict"))) is not None:
            request.max_tokens = max(limit, request.max_tokens or 0)
        read_prompt(request, route.layout, built)
        if request.generates_text and ("n" in fields or request.token_counts):
            each = token_limit(_scalar(request, "n")) or 1
            request.choices = min(each * len(request.token_counts or (0,)), _MAX_CHOICES)

    def rewrite_model(self, request: epp.Request, name: str) -> None:
        if request.raw_fields:
            self.set_field(request, "model", name)

    def set_field(self, request: epp.Request, name: str, value: Any) -> None:
        request.body = body_with_field(request, name, value, self.context.limits)

    def response_filter(self, request: epp.Request, response: epp.Response) -> ResponseFilter | None:
        usage = UsageReader(response)
        reader = NameRestorer(request, "model", usage) if request.model not in ("", request.target_model) else usage
        listener = ON_ID.get(request)
        return IdReader(partial(listener, response), reader) if listener else reader

    def _read_fields(self, request: epp.Request, route: Route) -> dict[str, Any]:
        """Fills in `raw_fields`, and returns the conversation's fields that could be decoded on the way."""
        limits = self.context.limits
        body, max_depth = plain_body(request, limits.inflated_bytes), limits.json_depth
        fields = rawjson.read_fields(body, max_depth)
        conversation = [name for name, lay_out in route.layout.items() if lay_out and max_depth > values.SHALLOW_LEVELS]
        built = values.build_shallow(body, fields, conversation) if conversation else {}
        rawjson.check_depth(body, [raw for name, raw in fields.items() if name not in built], max_depth)
        request.raw_fields = fields
        return built

    def _find_suffix(self, path: str) -> str:
        """Python's `$` matches before a last newline, so FastAPI serves `/v1/completions%0A`."""
        return next(filter(unquote(path).rstrip("/\n").endswith, self.routes), "")


def plain_body(request: epp.Request, limit: int) -> bytes:
    """The very same object, unless it is compressed."""
    if (coding := request.headers.get("content-encoding")) and compression.is_compressed(request.body, coding):
        return compression.inflate(request.body, limit)
    return request.body


def body_with_field(request: epp.Request, name: str, value: Any, limits: Limits) -> bytes:
    """Unlike `Request.set_field` it gives way, and so does the parsing of a body that an early hook has replaced."""
    if not request.raw_fields:
        raise ValueError("the body is not JSON that the picker can read, so it has no fields to set")
    plain = plain_body(request, limits.inflated_bytes)
    spliced = rawjson.set_field(plain, name, value)
    return spliced if plain is request.body else compression.compress_like(request.body, spliced)


def is_true(value: object) -> bool:
    """As servers built on pydantic read it."""
    return value if isinstance(value, bool) else str(value).lower() in _TRUE


def token_limit(value: object) -> int | None:
    """Servers built on pydantic read `"16"` and `16.0` as 16."""
    if type(value) is int and 0 <= value < 2**31:
        return value
    try:
        limit = int(float(value)) if isinstance(value, int | float | str) else -1
    except (ValueError, OverflowError):
        return None
    return min(limit, 2**31) if limit >= 0 else None


def is_wide_json(body: bytes) -> bool:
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
