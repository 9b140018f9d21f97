"""Which call a path means, however it is spelled."""

import re
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import lru_cache
from urllib.parse import quote, unquote, unquote_plus

STANDARD_SERVICE = "/inference.GRPCInferenceService/"
TORCHSERVE_SERVICE = "/org.pytorch.serve.grpc.openinference.GRPCInferenceService/"
_TORCHSERVE_OWN_SERVICE = "/org.pytorch.serve.grpc.inference.InferenceAPIsService/"
VERSIONS = "/versions/"
"""What stands between a model's name and its version, in a path or in the target of a rewrite."""


class Body(Enum):
    UNREAD = auto()
    TENSORS = auto()
    JSON = auto()
    """Tensors, or Triton's flat form."""
    ANYTHING = auto()
    """The model's handler decides the format, which may be tensors."""
    NAME = auto()
    """A gRPC message that starts with a model's name and version."""


@dataclass(frozen=True, slots=True)
class Route:
    operation: str
    body: Body = Body.UNREAD
    stream: bool = False
    grpc: bool = False
    torchserve_only: bool = False
    model: str = ""
    version: str = ""
    model_span: tuple[int, int] = (0, 0)
    """Where the model's name is in the path, as the client spelled it."""
    version_stop: int = 0


_INFER = Route("infer", Body.TENSORS)
_PREDICT = Route("predict", Body.ANYTHING)
_EXPLAIN = Route("explain", Body.ANYTHING)

_GRPC_METHODS = {
    "ModelInfer": _INFER,
    "ModelStreamInfer": replace(_INFER, stream=True),
    "ModelMetadata": Route("model-metadata", Body.NAME),
    "ModelReady": Route("model-ready", Body.NAME),
    "ModelConfig": Route("model-config", Body.NAME),
    "ModelStatistics": Route("model-stats", Body.NAME),
    "ServerLive": Route("server-live"),
    "ServerReady": Route("server-ready"),
    "ServerMetadata": Route("server-metadata"),
    "RepositoryIndex": Route("repository-index"),
    "RepositoryModelLoad": Route("repository-load"),
    "RepositoryModelUnload": Route("repository-unload"),
}
_GRPC_ROUTES = {
    service + method: replace(route, grpc=True)
    for service in (STANDARD_SERVICE, TORCHSERVE_SERVICE)
    for method, route in _GRPC_METHODS.items()
} | {
    _TORCHSERVE_OWN_SERVICE + method: Route("predict", Body.NAME, method != "Predictions", grpc=True)
    for method in ("Predictions", "StreamPredictions", "StreamPredictions2")
}

# Servers decode a path before they split it, and some overlook empty segments, so the patterns do as well.
# They use atomic groups, since before Python 3.11.5 a possessive repeat of a group can keep a failed iteration.
_SLASH = "(?:/|%2[fF])"
_CHARACTER = f"(?:(?!{_SLASH}).)"


def _pattern(template: str) -> re.Pattern[str]:
    """In a template, `[a]` is optional, `<a>` is the rest of a segment that contains a, and `*` is anything.

    Any character may be percent-encoded, and any slash repeated.
    """
    parts = {
        "/": f"(?>{_SLASH}+)",
        "MODEL": f"(?P<model>(?>{_CHARACTER}+))",
        "NAME": "(?P<model>(?>(?:(?!/|%2[fF]|:|%3[aA]).)+))",
        "VERSION": f"(?P<version>(?>{_CHARACTER}+))",
        "ANY": f"(?>{_CHARACTER}+)",
        "<": f"(?>{_CHARACTER}*?",
        ">": f")(?>{_CHARACTER}*)",
        "*": ".*",
        "[": "(?:",
        "]": ")?",
    }

    def expand(token: re.Match[str]) -> str:
        return parts.get(token[0]) or f"(?:{token[0]}|%(?i:{ord(token[0]):02x}))"

    return re.compile(re.sub("[A-Z]+|.", expand, template) + f"(?>{_SLASH}*)", re.DOTALL)


def _torchserve(route: Route) -> Route:
    return replace(route, torchserve_only=True)


_MODEL = "/v2/models/MODEL[/versions/VERSION]"
_REST_ROUTES = [
    (_pattern(template), route)
    for template, route in {
        f"{_MODEL}/infer": _INFER,
        f"{_MODEL}/infer_stream": replace(_INFER, stream=True),
        f"{_MODEL}/generate": Route("generate", Body.JSON),
        f"{_MODEL}/generate_stream": Route("generate", Body.JSON, stream=True),
        f"{_MODEL}/explain": _EXPLAIN,
        f"{_MODEL}/ready": Route("model-ready"),
        f"{_MODEL}/config": Route("model-config"),
        f"{_MODEL}/stats": Route("model-stats"),
        "/v2/models/stats": Route("server-stats"),
        _MODEL: Route("model-metadata"),
        "/v2/health/live": Route("server-live"),
        "/v2/health/ready": Route("server-ready"),
        "/v2/repository[/ANY]/index": Route("repository-index"),
        "/v2/repository[/ANY]/models/ANY/load": Route("repository-load"),
        "/v2/repository[/ANY]/models/ANY/unload": Route("repository-unload"),
        "/v2": Route("server-metadata"),
        "/v1/models/NAME<:predict>": _PREDICT,
        "/v1/models/NAME<:explain>": _EXPLAIN,
        "/predictions/MODEL[/VERSION[/*]]": _torchserve(_PREDICT),
        "/explanations/MODEL[/VERSION[/*]]": _torchserve(_EXPLAIN),
        "/models[/MODEL]/invoke": _torchserve(_PREDICT),
        "/invocations": _torchserve(_PREDICT),
    }.items()
]
_LEGACY_ROUTE = _pattern("/MODEL[/VERSION]/predict"), _torchserve(_PREDICT)

_HINT = re.compile("v2|predict|expla|invo|%")
_SEGMENT_START = re.compile(f"(?>{_SLASH}+)")
_QUERY_PARAMETER = re.compile("([^&;=]++)=?([^&;#]*+)")
MAX_PATH_LENGTH = 4096
OVERLONG = Route("")
"""For a path too long to match cheaply. It is refused, since padding must not hide a route."""
_MAX_PREFIX_SEGMENTS = 8
_MAX_REMEMBERED_LENGTH = 256


def find(target: str) -> Route | None:
    """`target` is a path with its query."""
    return _find_remembered(target) if len(target) <= _MAX_REMEMBERED_LENGTH else _find(target)


def renamed(target: str, route: Route, name: str, version: str) -> str | None:
    """The same call to another model or version, or None if servers would read that path as something else."""
    (start, stop), written = route.model_span, _quote(name)
    if version != route.version:
        stop = max(stop, route.version_stop)
        written += version and ("/" if route.torchserve_only else VERSIONS) + _quote(version)
    path = target[:start] + written + target[stop:]
    found = find(path)
    return path if found and (found.operation, found.model, found.version) == (route.operation, name, version) else None


def _quote(segment: str) -> str:
    return quote(segment, safe=":@", errors="replace")


def _find(target: str) -> Route | None:
    if route := _GRPC_ROUTES.get(target):
        return route
    if not _HINT.search(target):
        return None
    # FastAPI's routes match before a last newline.
    path = target.partition("?")[0].partition("#")[0].removesuffix("%0A").removesuffix("%0a")
    if len(path) > MAX_PATH_LENGTH:
        return OVERLONG
    if route := _match(target, path, 0, [*_REST_ROUTES, _LEGACY_ROUTE]):
        return route
    # A gateway may serve the pool under a prefix, which it strips only after the pick.
    for _, slash in zip(range(_MAX_PREFIX_SEGMENTS), _SEGMENT_START.finditer(path, 1), strict=False):
        if route := _match(target, path, slash.start(), _REST_ROUTES):
            return route
    return None


_find_remembered = lru_cache(maxsize=1024)(_find)


def _match(target: str, path: str, start: int, routes: list[tuple[re.Pattern[str], Route]]) -> Route | None:
    for pattern, route in routes:
        if match := pattern.fullmatch(path, start):
            groups = match.groupdict()
            if groups.get("model"):
                version = unquote(groups.get("version") or "")
                named = replace(route, model=unquote(match["model"]), model_span=match.span("model"))
                return replace(named, version=version, version_stop=match.end("version")) if version else named
            return _named_in_query(target, len(path), route) if route.torchserve_only else route
    return None


def _named_in_query(target: str, start: int, route: Route) -> Route:
    for parameter in _QUERY_PARAMETER.finditer(target, start + 1):
        if unquote(parameter[1]) == "model_name":
            return replace(route, model=unquote_plus(parameter[2]), model_span=parameter.span(2))
    return route
