"""Whether the pool, or a model in it, is ready, and what each says about itself."""

from dataclasses import replace
from functools import partial

from google.protobuf.message import DecodeError

import epp
from epp.experimental import Answer, ModelInfo
from epp.plugins.models.holders import holds, possible_holders
from epp.plugins.parsers.grpc_messages import framed
from epp.plugins.parsers.oip import messages
from epp.plugins.responder.calls import Reply
from epp.plugins.responder.survey import (
    AT_ONCE,
    Question,
    Survey,
    as_answered,
    ask_all,
    first_refusal,
    give_refusal,
    healthiest_first,
    representatives,
)

SPOKESMAN: epp.Slot[epp.Endpoint] = epp.Slot()
"""The pod whose own answer is the pool's. The request is sent on to it."""

_AT_ONCE = 3
_YES = messages.Verdict(yes=True).SerializeToString()
_VERDICT_KEYS = {"server-live": "live", "server-ready": "ready", "model-ready": "ready"}


async def answer_health(survey: Survey, route: str) -> None:
    """The pool is live, or ready, if any pod is."""
    request = survey.request
    replies = await _until_yes(survey, partial(survey.ask, route=route), healthiest_first(survey.endpoints))
    if replies and _says_yes(request, replies[-1]):
        _say_yes(request, replies[-1].endpoint)
    else:
        give_refusal(request, replies)


async def answer_server_metadata(survey: Survey, route: str) -> None:
    """Always the same engine's, and Triton's if there is one, since it names the most extensions."""
    by_engine = {endpoint.engine: endpoint for endpoint in reversed(healthiest_first(survey.endpoints))}
    replies = await ask_all(partial(survey.ask, route=route), by_engine.values())
    if described := [reply.endpoint for reply in replies if reply.ok]:
        SPOKESMAN[survey.request] = max(described, key=lambda endpoint: endpoint.engine)
    else:
        give_refusal(survey.request, replies)


async def answer_model_ready(survey: Survey, route: str) -> None:
    request = survey.request
    replies = await _ask_about_model(survey, route)
    if replies and _says_yes(request, replies[-1]):
        _say_yes(request, replies[-1].endpoint)
    elif first_refusal(replies):
        give_refusal(request, replies)
    elif any(reply.status for reply in replies):
        raise Answer(framed(b"")) if request.is_grpc else Answer({"name": request.model, "ready": False}, 404)


async def answer_model_metadata(survey: Survey, route: str) -> None:
    """For a model that only TorchServe holds, or no pod. Any other is routed to a holder."""
    request = survey.request
    replies = await _ask_about_model(survey, route)
    if replies and replies[-1].ok:
        endpoint = replies[-1].endpoint
        if endpoint.traits.torchserve_api and not request.is_grpc:
            versions = sorted((endpoint.models or {}).get(request.target_model, ModelInfo()).versions)
            # TorchServe knows no signatures.
            raise Answer({"name": request.model, "versions": versions, "platform": "", "inputs": [], "outputs": []})
    elif refusal := first_refusal(replies):  # The picker's own 404 would tell this client what the pool lacks.
        refusal.give_to(request)


async def _ask_about_model(survey: Survey, route: str) -> list[Reply]:
    """With no known holder other pods are asked: a model may be newer than the lists, and a key may be wrong."""
    request, endpoints = survey.request, survey.endpoints
    message = survey.small_body() if request.is_grpc else None

    async def ask(endpoint: epp.Endpoint) -> Reply:
        if not endpoint.traits.torchserve_api or endpoint.models is None:
            return await survey.ask(endpoint, route, message)
        reply = await survey.check_credentials(endpoint)
        if reply.refused or not reply.status:
            return reply
        is_held = holds(endpoint, request.target_model, request.model_version)
        return replace(reply, status=200, body=_YES) if is_held else replace(reply, status=404)

    holders = healthiest_first(possible_holders(request, endpoints))
    return await _until_yes(survey, ask, holders or representatives(endpoints)[:AT_ONCE])


async def _until_yes(survey: Survey, question: Question, endpoints: list[epp.Endpoint]) -> list[Reply]:
    """The replies as they came. If one is a yes, it is the last."""
    replies = []
    async with as_answered(question, endpoints, _AT_ONCE) as answers:
        async for reply in answers:
            replies.append(reply)
            if _says_yes(survey.request, reply) or (len(replies) == AT_ONCE and all(each.refused for each in replies)):
                break
    return replies


def _says_yes(request: epp.Request, reply: Reply) -> bool:
    if not (reply.ok and request.is_grpc and request.operation in _VERDICT_KEYS):
        return reply.ok
    try:
        return bool(messages.Verdict.FromString(reply.body).yes)
    except DecodeError:
        return False


def _say_yes(request: epp.Request, endpoint: epp.Endpoint) -> None:
    """Over REST the servers' own bodies are empty or differ, and the KServe SDK reads these fields."""
    if request.is_grpc or request.operation not in _VERDICT_KEYS:
        SPOKESMAN[request] = endpoint
    else:
        raise Answer(({"name": request.model} if request.model else {}) | {_VERDICT_KEYS[request.operation]: True})
