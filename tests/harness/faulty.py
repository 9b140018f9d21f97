"""Plugins that misbehave when a request's `x-fault` header names one of their hooks."""

import asyncio
import time

import epp
from epp.experimental import Admitter, Preparer


def _misbehave(request, hook):
    if request.headers.get("x-fault") == hook:
        raise ValueError(f"quoting the client: {request.prompt!r}")


class Faulty(epp.Validator, Admitter, epp.Filter, epp.Scorer, epp.PreRequest, epp.ResponseComplete):
    def validate(self, request):
        _misbehave(request, "validate")
        if request.headers.get("x-fault") == "cancelled":
            raise asyncio.CancelledError
        if request.headers.get("x-fault") == "slow":
            time.sleep(0.03)  # It holds the event loop, so that a few clients overload the picker on any machine.
        if request.headers.get("x-fault") == "refuse":
            raise epp.Reject("not today", 403)

    def admit(self, request, endpoints):
        return request.headers.get("x-fault") != "deny"

    def filter(self, request, endpoints):
        _misbehave(request, "filter")
        stranger = epp.Endpoint(name="stranger", host="127.0.0.99", port=1)
        return {"stranger": [stranger], "empty": [], "no-return": None}.get(request.headers.get("x-fault"), endpoints)

    def score(self, request, endpoints):
        _misbehave(request, "score")
        odd = {"nan": [1.0, float("nan")], "short": [1.0], "text": ["a", "b"], "wild": [float("inf"), -7]}
        return odd.get(request.headers.get("x-fault"), [0.0] * len(endpoints))

    def pre_request(self, request, result):
        _misbehave(request, "pre_request")
        if request.headers.get("x-fault") == "newline":
            request.set_header("x-note", "a\r\nx-injected: 1")

    def on_complete(self, request, response):
        _misbehave(request, "on_complete")


class Stuck(Preparer):
    deadline = 0.01

    async def prepare(self, request):
        await asyncio.Future()
