"""Checks bearer tokens on the metrics port."""

from collections.abc import Awaitable, Callable
from http import HTTPStatus

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

Authorize = Callable[[str, str], Awaitable[int]]
"""From a bearer token and a path to an HTTP status. Only 200 lets the request through."""

PERMISSION = "/metrics"
"""Every route needs the right to get this path, so one role serves Prometheus, `epp status` and `epp explain`."""

_REFUSALS = {
    401: "this port needs a valid Kubernetes bearer token",
    403: f"the token's account lacks the verb get on the nonResourceURL {PERMISSION}; bind it a ClusterRole with that",
    429: "too many tokens are being checked at once; try again",
    500: "the picker's own account lacks the verb create on tokenreviews or on subjectaccessreviews",
    503: "the picker cannot reach the Kubernetes API server to check the token",
}


def token_check(authorize: Authorize) -> Middleware:
    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        token = token.strip()
        status = await authorize(token, PERMISSION) if scheme.lower() == "bearer" and token and token.isascii() else 401
        if status == HTTPStatus.OK:
            return await handler(request)
        challenge = {"www-authenticate": "Bearer"} if status == HTTPStatus.UNAUTHORIZED else None
        text = f"{HTTPStatus(status).phrase}: {_REFUSALS.get(status, 'the token was not accepted')}\n"
        return web.Response(status=status, text=text, headers=challenge)

    return check
