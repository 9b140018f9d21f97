"""The pool's OpenAI model list, merged from the pods' own."""

from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

import epp
from epp.experimental import Answer
from epp.plugins.responder.calls import Reply
from epp.plugins.responder.survey import Survey, ask_all, give_refusal, representatives

MODELS_PATH = "/v1/models"

_LIST_KEYS = ("data", "models")
"""OpenAI's key, and that of KServe v1. llama.cpp has both."""


class _Offer(NamedTuple):
    pod: str
    place: int
    value: Any


async def answer_model_list(survey: Survey) -> None:
    """Where the picker cannot scrape the lists, every pod is asked. So each is merged as it comes, and let go."""
    merged = _MergedListing()

    async def ask(endpoint: epp.Endpoint) -> Reply:
        reply = await survey.ask(endpoint, MODELS_PATH)
        if reply.ok and (listing := read_listing(reply.body)):
            merged.add(endpoint.name, listing)
        return reply if reply.refused else replace(reply, body=b"")

    replies = await ask_all(ask, representatives(survey.endpoints))
    if listing := merged.listing():
        raise Answer(msgspec.json.encode(listing))
    give_refusal(survey.request, replies)


def read_listing(body: bytes) -> dict[str, Any] | None:
    try:
        listing = msgspec.json.decode(body, type=dict[str, Any])
    except (ValueError, RecursionError):
        return None
    return listing if any(isinstance(listing.get(key), list) for key in _LIST_KEYS) else None


def listed_models(listing: dict[str, Any], key: str = "data") -> dict[str, Any]:
    """The entries, by name."""
    entries = listing[key] if isinstance(listing.get(key), list) else []
    return {str(each.get("id", each.get("name")) if isinstance(each, dict) else each): each for each in entries}


class _MergedListing:
    """Each model once, as the first pod by name describes it, in whatever order the pods answer."""

    def __init__(self) -> None:
        self._fields: dict[str, _Offer] = {}
        self._models: dict[str, dict[str, _Offer]] = {key: {} for key in _LIST_KEYS}

    def add(self, pod: str, listing: dict[str, Any]) -> None:
        _keep_the_first(self._fields, pod, listing)
        for key, known in self._models.items():
            _keep_the_first(known, pod, listed_models(listing, key))

    def listing(self) -> dict[str, Any]:
        """Clients take the first model, so adapters come last."""
        merged = _in_order(self._fields)
        for key in merged.keys() & _LIST_KEYS:
            entries = _in_order(self._models[key]).values()
            merged[key] = sorted(entries, key=lambda entry: isinstance(entry, dict) and bool(entry.get("parent")))
        return merged


def _keep_the_first(known: dict[str, _Offer], pod: str, offered: dict[str, Any]) -> None:
    for place, (name, value) in enumerate(offered.items()):
        if name not in known or pod < known[name].pod:
            known[name] = _Offer(pod, place, value)


def _in_order(known: dict[str, _Offer]) -> dict[str, Any]:
    return {name: offer.value for name, offer in sorted(known.items(), key=lambda item: item[1][:2])}
