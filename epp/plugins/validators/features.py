"""Tells whether a request uses a feature that some platforms lack."""

from collections.abc import Callable, Mapping
from typing import Literal

import epp
from epp.plugins.parsers import rawjson
from epp.plugins.parsers.json_api import is_true
from epp.plugins.parsers.oip.payload import PAYLOAD

Feature = Literal["structured-output", "seed", "prompt-logprobs"]

_GUIDES = (
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structural_tag", "structured_outputs"),
    *("json_schema", "grammar", "regex", "ebnf"),
)
_SEEDS = ("seed", "random_seed")
_UNSET = (None, b"null")


def _structured_output(request: epp.Request) -> bool:
    formats = [_members(_value(request, holder)).get("format") for holder in ("text", "output_config")]
    formats.append(_value(request, "response_format"))
    if any(_text(_members(given).get("type")) not in (None, "text") for given in formats):
        return True
    # A server can force a tool call only by constraining the output.
    choice = _value(request, "tool_choice")
    return _text(_members(choice).get("type", choice)) not in (None, "auto", "none") or _has_any(request, _GUIDES)


def _seed(request: epp.Request) -> bool:
    return _has_any(request, _SEEDS)


def _prompt_logprobs(request: epp.Request) -> bool:
    echoed = is_true(_text(_value(request, "echo"))) and _value(request, "logprobs") not in (*_UNSET, b"false")
    return echoed or _has_any(request, ("prompt_logprobs",))


USES: Mapping[Feature, Callable[[epp.Request], bool]] = {
    "structured-output": _structured_output,
    "seed": _seed,
    "prompt-logprobs": _prompt_logprobs,
}


def _has_any(request: epp.Request, names: tuple[str, ...]) -> bool:
    payload = PAYLOAD.get(request)
    if payload is not None and payload.tensors is not None:
        return any(tensor.name in names for tensor in payload.tensors)
    for holder in ("parameters", "sampling_params"):
        if any(value != b"null" for name, value in _members(_value(request, holder)).items() if name in names):
            return True
    return any(_value(request, name) not in _UNSET for name in names)


def _value(request: epp.Request, name: str) -> bytes | None:
    """Undecoded, since a schema can be large."""
    payload = PAYLOAD.get(request)
    raw = request.raw_fields.get(name) if payload is None or payload.tensors is None else None
    return None if raw is None else bytes(raw)


def _members(value: bytes | None) -> dict[str, bytes]:
    if value is None or not value.startswith(b"{"):
        return {}
    return {name: value[span] for name, span in rawjson.members(value)}


def _text(value: bytes | None) -> object:
    return None if value is None else rawjson.scalar(value)
