"""The pool's repository index, merged from the pods' own."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import msgspec
from google.protobuf.message import DecodeError

import epp
from epp.experimental import Answer
from epp.plugins.parsers.grpc_messages import framed
from epp.plugins.parsers.oip import messages
from epp.plugins.responder.calls import Reply
from epp.plugins.responder.survey import Survey, ask_all, give_refusal, representatives

INDEX_PATH = "/v2/repository/index"
READY = "READY"

_STATES = (READY, "LOADING")
"""Best first. Any other state comes after these."""


class IndexEntry(msgspec.Struct, omit_defaults=True):
    name: str
    version: str | None = None
    state: str | None = None
    reason: str | None = None


class _IndexRequest(msgspec.Struct):
    ready: bool | None = False


async def answer_index(survey: Survey) -> None:
    request, only_ready = survey.request, _wants_only_ready(survey)
    replies = await ask_all(partial(ask_for_index, survey), representatives(survey.endpoints))
    bodies = dict.fromkeys(reply.body for reply in replies if reply.ok)
    if indexes := [index for body in bodies if (index := read_index(request, body)) is not None]:
        merged = _write_index(request, [e for e in merge_indexes(indexes) if e.state == READY or not only_ready])
        raise Answer(framed(merged) if request.is_grpc else merged)
    give_refusal(request, replies)


async def ask_for_index(survey: Survey, endpoint: epp.Endpoint) -> Reply:
    """TorchServe lists its models only on its management port, so its index is what the picker has read there."""
    request = survey.request
    if not endpoint.traits.torchserve_api:
        # MLServer refuses an empty body, which is what tritonclient sends.
        return await (
            survey.ask(endpoint, "RepositoryIndex") if request.is_grpc else survey.ask(endpoint, INDEX_PATH, b"{}")
        )
    reply = await survey.check_credentials(endpoint)
    if reply.refused or not reply.status:
        return reply
    models = endpoint.models or {}
    entries = [IndexEntry(name, version, READY) for name in models for version in models[name].versions or [None]]
    entries += [IndexEntry(name, state="LOADING") for name in endpoint.loading_models]
    return replace(reply, status=200, body=_write_index(request, entries))


def read_index(request: epp.Request, body: bytes) -> list[IndexEntry] | None:
    try:
        if not request.is_grpc:
            return msgspec.json.decode(body, type=list[IndexEntry])
        listed = messages.RepositoryIndexResponse.FromString(body).models
    except (ValueError, RecursionError, DecodeError):
        return None
    # MLServer spells its states as Python does.
    return [IndexEntry(each.name, each.version, each.state.removeprefix("State."), each.reason) for each in listed]


def merge_indexes(indexes: Iterable[Sequence[IndexEntry]]) -> list[IndexEntry]:
    """Each version of each model once, in the best state that it has on any pod."""
    best: dict[tuple[str, str], IndexEntry] = {}
    for entry in sorted((entry for index in indexes for entry in index), key=_rank):
        best.setdefault((entry.name, entry.version or ""), entry)
    # A pod that has a model's files and has never loaded it lists the bare name.
    versioned = {name for name, version in best if version}
    return [best[key] for key in sorted(best) if key[1] or key[0] not in versioned or best[key].state in _STATES]


def _rank(entry: IndexEntry) -> int:
    return _STATES.index(entry.state) if entry.state in _STATES else len(_STATES) + (not entry.state)


def _write_index(request: epp.Request, entries: Sequence[IndexEntry]) -> bytes:
    if not request.is_grpc:
        return msgspec.json.encode(entries)
    return bytes(messages.RepositoryIndexResponse(models=msgspec.to_builtins(entries)).SerializeToString())


def _wants_only_ready(survey: Survey) -> bool:
    body = survey.small_body()
    try:
        if survey.request.is_grpc:
            return bool(messages.RepositoryIndexRequest.FromString(body).ready)
        return bool(msgspec.json.decode(body.strip() or b"{}", type=_IndexRequest).ready)
    except (ValueError, RecursionError, DecodeError):
        raise epp.Reject("an index request is empty, or has a true or false 'ready'") from None
