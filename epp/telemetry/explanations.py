"""What `epp explain` reads: why a request went where it did, or where one would go."""

import asyncio
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from aiohttp import web

from epp.api.errors import Reject
from epp.api.forecast import Costs
from epp.api.placement import Stage
from epp.requestcontrol.director import Director
from epp.requestcontrol.headers import DESTINATION
from epp.requestcontrol.shadow import Verdict
from epp.scheduling.record import Narrowing, ProfileRecord, Record, ShadowRecord
from epp.telemetry.history import DECISIONS_KEPT, Decision, History

DECISIONS_LISTED = 20
MAX_DRY_RUNS = 4
"""At one time. Each holds a body that `--max-buffered-size` does not count."""

Json = dict[str, Any]


class Explanations:
    def __init__(self, director: Director, history: History) -> None:
        self._director = director
        self._history = history
        self._dry_runs = 0

    async def past(self, call: web.Request) -> web.Response:
        """One decision by `id`, or else the latest few, newest first and in brief. `only` narrows those down."""
        now = self._director.context.now()
        if "id" not in call.query:
            latest = islice(self._newest_first(call.query.get("only", "")), DECISIONS_LISTED)
            return web.json_response([_summary(decision, now) for decision in latest])
        decision = self._history.find(call.query["id"])
        if decision is None:
            raise web.HTTPNotFound(text=f"no such request among this picker's last {DECISIONS_KEPT} decisions")
        return web.json_response(_in_full(decision, now))

    async def dry_run(self, call: web.Request) -> web.Response:
        """Routes the posted body, booking nothing. The query gives its `path`, `method` and each `header`."""
        if self._dry_runs >= MAX_DRY_RUNS:
            raise web.HTTPTooManyRequests(text="too many dry runs at once")
        self._dry_runs += 1
        try:
            async with asyncio.timeout(self._director.context.limits.body_seconds):
                body = await call.read()
            return web.json_response(await self._route(_headers(call), body))
        except TimeoutError:
            raise web.HTTPRequestTimeout from None
        finally:
            self._dry_runs -= 1

    def _newest_first(self, only: str) -> Iterator[Decision]:
        history = self._history
        if only == "shadow-differs":
            return (each for each in reversed(history.decisions) if _shadow_differs(each.record))
        kept = {"": history.decisions, "slow": history.slow, "failed": history.failed}.get(only)
        if kept is None:
            raise web.HTTPBadRequest(text="`only` is slow, failed or shadow-differs")
        return reversed(kept)

    async def _route(self, headers: dict[str, str], body: bytes) -> Json:
        director = self._director
        exchange = director.open(headers, dry_run=True)
        try:
            if (waiting := director.route(exchange, body)) is not None:
                await waiting
        except Reject as refusal:
            exchange.refusal = refusal.with_traceback(None)
        finally:
            director.close(exchange)
        # Nothing of a dry run is kept, and the caller wrote the request, so nothing need be hidden.
        request, now = exchange.request, director.context.now()
        explanation = _in_full(Decision.of(exchange, now, request._header_changes, request.target_model), now)
        if exchange.refusal is not None:
            explanation["refusal"]["message"] = exchange.refusal.message
        return explanation | {"dry_run": True}


def _headers(call: web.Request) -> dict[str, str]:
    headers = {"content-type": "application/json", "x-request-id": "dry-run"}
    for line in call.query.getall("header", []):
        name, colon, value = line.partition(":")
        if not colon or not name.strip():
            raise web.HTTPBadRequest(text="give each header as NAME: VALUE")
        headers[name.strip().lower()] = value.strip()
    return headers | {":method": call.query.get("method", "POST"), ":path": call.query.get("path", "/v1/completions")}


def _shadow_differs(record: Record) -> bool:
    return record.shadow is not None and record.shadow.verdict != Verdict.SAME


def _summary(decision: Decision, now: float) -> Json:
    refusal, shadow = decision.refusal, decision.record.shadow
    return {
        "reference": decision.reference,
        "age_seconds": now - decision.at,
        "waited_seconds": decision.waited,
        "model": decision.model,
        "target_model": decision.target_model,
        "priority": decision.priority,
        "endpoint": decision.result.endpoint.name if decision.result else None,
        "refusal": {"status": refusal[0], "reason": refusal[1]} if refusal else None,
        "ending": decision.ending._asdict() if decision.ending else None,
        "shadow": _shadow_summary(shadow) if shadow else None,
    }


def _in_full(decision: Decision, now: float) -> Json:
    result, record = decision.result, decision.record
    prefilling = [name for name in result.picks if result.stages.get(name) is Stage.PREFILL] if result else []
    return _summary(decision, now) | {
        "dry_run": False,
        **_steps(record),
        "primary_profile": result.primary if result else None,
        "prefill_profile": next(iter(prefilling), None),
        "headers": {**decision.headers, DESTINATION: ",".join(result.addresses)} if result else {},
        "shadow": _shadow_summary(record.shadow) | _steps(record.shadow.record) if record.shadow else None,
    }


def _shadow_summary(shadow: ShadowRecord) -> Json:
    endpoint = shadow.endpoint.name if shadow.endpoint else None
    return {"verdict": shadow.verdict, "endpoint": endpoint, "refusal_status": shadow.refusal_status}


def _steps(record: Record) -> Json:
    profiles = [_profile(name, profile) for name, profile in record.profiles.items()]
    return {"filters": _filters(record.narrowings), "profiles": profiles}


def _cost(profile: ProfileRecord, position: int) -> Json:
    """The seconds behind an endpoint's score, if a scorer kept them."""
    costs = next((each.scores for each in profile.scorings if isinstance(each.scores, Costs)), None)
    if costs is None:
        return {}
    cost = {"seconds": costs.total(position), "parts": costs.parts(position)}
    return {"cost": cost, "forecast": costs.forecast(position)._asdict()}


def _filters(narrowings: Sequence[Narrowing]) -> list[Json]:
    steps = []
    for step in narrowings:
        kept = set(step.after)
        steps.append({"name": step.by, "removed": [endpoint.name for endpoint in step.before if endpoint not in kept]})
    return steps


def _profile(name: str, profile: ProfileRecord) -> Json:
    return {
        "name": name,
        "filters": _filters(profile.narrowings),
        "weights": {scoring.by: scoring.weight for scoring in profile.scorings},
        "endpoints": [
            {
                "name": endpoint.name,
                "address": endpoint.address,
                "scores": {s.by: None if s.scores is None else s.scores[position] for s in profile.scorings},
                "total": profile.totals[position],
                **_cost(profile, position),
            }
            for position, endpoint in enumerate(profile.scored)
        ],
        "picks": [endpoint.name for endpoint in profile.picks],
    }
