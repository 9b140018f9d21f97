"""Loads and unloads a model or an adapter on every pod that it concerns."""

import asyncio
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from urllib.parse import unquote

import msgspec

import epp
from epp.experimental import ModelInfo
from epp.plugins.models.holders import holds
from epp.plugins.parsers import protobuf
from epp.plugins.parsers.oip.payload import Reading
from epp.plugins.responder import index, model_list
from epp.plugins.responder.calls import Reply
from epp.plugins.responder.survey import AT_ONCE, Survey, ask_all, first_refusal

log = logging.getLogger(__name__)

_ENDINGS = (
    *("/RepositoryModelLoad", "/RepositoryModelUnload", "/load_lora_adapter", "/unload_lora_adapter"),
    *("/models/load", "/models/unload", "/lora-adapters", "/adapters"),
)
"""With SGLang's, llama.cpp's and SageMaker's routes, which are refused with the rest but otherwise go to one pod."""
_MODEL_NAME = protobuf.tag(2)
_MAX_NAME_LENGTH = 200
_BYTES_AT_ONCE = 64 << 20
"""A load may carry a model's files, and each call holds a copy."""
_NO_REPOSITORY = b"TorchServe loads and unloads only through its own management API"


class _AdapterRequest(msgspec.Struct):
    lora_name: str
    load_inplace: bool = False


@dataclass(frozen=True, slots=True)
class _Change:
    """A load or an unload, and what the pods said when they were asked what they have."""

    name: str
    is_load: bool
    targets: Sequence[epp.Endpoint]
    lists: Sequence[Reply]
    have_files: Sequence[epp.Endpoint] = ()
    """The pods whose index has the model, in any state."""
    is_adapter: bool = False


def is_management_call(request: epp.Request) -> bool:
    """However the path is spelled, and under any prefix."""
    if request.method in ("GET", "HEAD", "OPTIONS"):
        return False
    path = re.sub("/+", "/", unquote(request.path.partition("#")[0])).rstrip("/\n")
    if request.method == "DELETE" and path.rpartition("/")[0].endswith("/adapters"):
        return True
    return path.endswith(_ENDINGS) or ("/v2/repository/" in path and path.endswith(("/load", "/unload")))


async def change_model(survey: Survey, route: str, name: str, seconds: float) -> None:
    """A load goes where the model's files are. If they come with the call, or no pod lists them, it goes to all."""
    request, body = survey.request, survey.body()
    is_load = request.operation == "repository-load"
    if request.is_grpc:
        name = _model_name(body)
    replies = await ask_all(partial(index.ask_for_index, survey), survey.endpoints)
    states = {
        reply.endpoint: {entry.state for entry in entries if entry.name == name}
        for reply in replies
        if reply.ok and (entries := index.read_index(request, reply.body)) is not None
    }
    have_files = [endpoint for endpoint in states if states[endpoint]]
    if not states:
        targets = _without_lists(replies)
    elif is_load:
        able = [endpoint for endpoint in states if not endpoint.traits.torchserve_api]
        targets = able if b"file:" in body else [each for each in able if states[each]] or have_files or able
    else:
        targets = [endpoint for endpoint in have_files if states[endpoint] & {index.READY, "LOADING", "UNKNOWN"}]
    await _apply(survey, _Change(name, is_load, targets, replies, have_files), route, body, seconds)


async def change_adapter(survey: Survey, route: str, seconds: float) -> None:
    """A load skips the pods that have the adapter, so that it can be sent again after a failure or a scale-up."""
    body, is_load = survey.small_body(), "unload" not in route
    try:
        asked = msgspec.json.decode(body, type=_AdapterRequest, strict=False)
    except (ValueError, RecursionError):
        raise epp.Reject("the body must be a JSON object with a 'lora_name'") from None
    replies = await ask_all(partial(survey.ask, route=model_list.MODELS_PATH), survey.endpoints)
    listings = {r.endpoint: listing for r in replies if r.ok and (listing := model_list.read_listing(r.body))}
    targets = [
        endpoint for endpoint, listing in listings.items() if asked.lora_name in model_list.listed_models(listing)
    ]
    if not listings:
        targets = _without_lists(replies)
    elif is_load:
        lacking = [endpoint for endpoint in listings if endpoint not in targets]
        targets = [*listings] if asked.load_inplace else lacking or targets
    await _apply(survey, _Change(asked.lora_name, is_load, targets, replies, is_adapter=True), route, body, seconds)


async def _apply(survey: Survey, change: _Change, route: str, body: bytes, seconds: float) -> None:
    """Always answers or refuses. Sent on to one pod, the call would seem to have worked for all."""
    request, named = survey.request, repr(change.name[:_MAX_NAME_LENGTH])
    survey.deadline = asyncio.get_running_loop().time() + seconds

    async def send(endpoint: epp.Endpoint) -> Reply:
        if endpoint.traits.torchserve_api:
            return Reply(endpoint, 501, _NO_REPOSITORY)
        reply = await survey.ask(endpoint, route, body)
        if reply.ok:
            _report(survey.context, endpoint, change)
        return reply

    replies = await ask_all(send, change.targets, min(AT_ONCE, 1 + _BYTES_AT_ONCE // (len(body) + 1)))
    done = [reply for reply in replies if reply.ok]
    failed = [reply for reply in replies if not reply.ok and not (done and _is_unconcerned(reply, change))]
    failed += [reply for reply in change.lists if _may_be_missed(reply, change)]
    if not done and (refusal := first_refusal([*failed, *change.lists])):
        refusal.give_to(request)
    if failed:
        statuses = {reply.status for reply in failed}
        status = statuses.pop() if not done and len(statuses) == 1 and failed[0].status >= 400 else 502
        summary = f"{'loading' if change.is_load else 'unloading'} {named} failed on {len(failed)} of "
        log.warning("a load or unload failed", extra={"endpoints": [reply.endpoint.name for reply in failed]})
        raise epp.Reject(f"{summary}{len(failed) + len(done)} endpoints: {_causes(failed)}", status)
    if done:
        done[0].give_to(request)
    if change.have_files:  # It is unloaded already.
        replace(change.lists[0], status=200, body=b"").give_to(request)
    if change.is_load:
        raise epp.Reject(f"no endpoint could load {named}", 503)
    raise epp.Reject(f"model {named} is not loaded on any endpoint", 404)


def _is_unconcerned(reply: Reply, change: _Change) -> bool:
    """The server lacks the route, or a model that it never listed. vLLM's 404 for missing files names the adapter."""
    if not reply.lacks_route:
        return False
    return change.name.encode() not in reply.body if change.is_adapter else reply.endpoint not in change.have_files


def _may_be_missed(listing: Reply, change: _Change) -> bool:
    """Whether a pod that would not say what it has is one that the call should have reached."""
    endpoint = listing.endpoint
    if listing.ok or listing.lacks_route:
        return False
    if change.is_load:
        return not endpoint.traits.torchserve_api
    return endpoint.models is None or holds(endpoint, change.name, "")


def _causes(failed: Sequence[Reply]) -> str:
    pods: dict[str, list[str]] = {}
    for reply in failed:
        pods.setdefault(reply.cause, []).append(reply.endpoint.name)
    return "; ".join(f"{cause} (on {', '.join(names)})" for cause, names in pods.items())


def _report(context: epp.Context, endpoint: epp.Endpoint, change: _Change) -> None:
    """The client's next request must not wait for the next read of the pod's list."""
    if endpoint.models is not None:
        others = {name: info for name, info in endpoint.models.items() if name != change.name}
        ready = others | {change.name: ModelInfo()} if change.is_load else others
        context.report_models(endpoint, ready, endpoint.loading_models - {change.name})


def _model_name(message: bytes) -> str:
    fields = protobuf.fields(message, 0, len(message), Reading(()).spend)
    names = [message[field.start : field.stop] for field in fields if field.tag == _MODEL_NAME]
    return names[-1].decode(errors="replace") if names else ""


def _without_lists(replies: Sequence[Reply]) -> list[epp.Endpoint]:
    """The targets where no server has a list: KServe's own, for one, loads and unloads but has no index."""
    return [] if first_refusal(replies) else [reply.endpoint for reply in replies if reply.ok or reply.lacks_route]
