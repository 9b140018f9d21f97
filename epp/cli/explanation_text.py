"""Writes the metrics port's explanations as text. Fields that an older picker lacks are left out."""

from typing import Any

from epp.cli.columns import printable, short_list, short_time, table

Json = dict[str, Any]


def render_list(decisions: list[Json], only: str = "") -> str:
    if not decisions:
        return f"No recent request fits --{only}." if only else "This picker has made no decisions yet."
    rows = [
        [
            decision["reference"],
            short_time(decision["age_seconds"]),
            decision["model"],
            str(decision["priority"]),
            short_time(decision["waited_seconds"]),
            decision["endpoint"] or _picker_did(decision["refusal"]),
            short_time(ending["seconds"]) if (ending := decision.get("ending")) else "",
            _ending(ending) if ending else "",
            _shadow_would(shadow) if (shadow := decision.get("shadow")) else "",
        ]
        for decision in decisions
    ]
    headings = ("REFERENCE", "AGE", "MODEL", "PRIORITY", "WAITED", "ENDPOINT", "TOOK", "OUTCOME", "SHADOW WOULD")
    return "\n".join(table(headings, rows, ("AGE", "PRIORITY", "WAITED", "TOOK")))


def render(decision: Json) -> str:
    lines = _headlines(decision) + _steps(decision)
    if comparison := _forecast_and_outcome(decision):
        lines += _section("Forecast", comparison)
    if decision["headers"]:
        changes = [f"{name}: {'(removed)' if value is None else value}" for name, value in decision["headers"].items()]
        lines += _section("Headers", changes)
    if shadow := decision.get("shadow"):
        lines += _section(f"The shadow config would {_shadow_would(shadow)}", _steps(shadow)[1:])
    return "\n".join(printable(line.rstrip()) for line in lines)


def _steps(plan: Json) -> list[str]:
    lines = _section("Candidates", _removals(plan["filters"])) if plan["filters"] else []
    for profile in plan["profiles"]:
        is_primary = len(plan["profiles"]) > 1 and profile["name"] == plan.get("primary_profile")
        title = f"Profile {profile['name']}{' (primary)' if is_primary else ''}"
        lines += _section(title, _removals(profile["filters"]) + _scores(profile) + _costs(profile))
    return lines


def _headlines(decision: Json) -> list[str]:
    refusal, facts = decision["refusal"], [f"priority {decision['priority']}"]
    if decision["target_model"] != decision["model"]:
        facts.insert(0, f"sent as {decision['target_model']}")
    if decision["model"]:
        facts.insert(0, f"model {decision['model']}")
    if decision["dry_run"]:
        subject, routed, refused = "Dry run", "would go to", "would be"
    else:
        subject, routed, refused = f"Request {decision['reference']}", "went to", "was"
        facts.append(
            f"decided {short_time(decision['age_seconds'])} ago after {short_time(decision['waited_seconds'])}"
        )
    outcome = f"{refused} {_picker_did(refusal)}" if refusal else f"{routed} {decision['endpoint']}"
    lines = [f"{subject} {outcome}", f"  {', '.join(facts)}"]
    if ending := decision.get("ending"):
        moved = f" on {ending['endpoint']}" if ending["endpoint"] != decision["endpoint"] else ""
        lines.append(f"  ended{moved} after {short_time(ending['seconds'])}: {_ending(ending)}")
    return lines


def _picker_did(refusal: Json) -> str:
    if refusal["status"] < 400:
        return f"answered by a plugin with {refusal['status']}"
    reason = f" ({refusal['reason']})" if refusal["reason"] else ""
    return f"refused with {refusal['status']}{reason}" + (f": {refusal['message']}" if "message" in refusal else "")


def _ending(ending: Json) -> str:
    return f"{ending['outcome']} ({ending['status']})" if ending["status"] else str(ending["outcome"])


def _shadow_would(shadow: Json) -> str:
    return {
        "same": "do the same",
        "other-stages": "use other stages",
        "would-hold": "hold it",
        "would-refuse": f"refuse it with {shadow['refusal_status']}",
    }.get(shadow["verdict"], f"pick {shadow['endpoint']}")


def _costs(profile: Json) -> list[str]:
    costed = sorted((each for each in profile["endpoints"] if "cost" in each), key=lambda each: each["cost"]["seconds"])
    if not costed:
        return []
    parts = [name.replace("_", " ").upper() for name in costed[0]["cost"]["parts"]]
    rows = [
        [each["name"], *(f"{seconds:.3f}" for seconds in (*each["cost"]["parts"].values(), each["cost"]["seconds"]))]
        for each in costed
    ]
    return ["", *table(["COST IN SECONDS", *parts, "TOTAL"], rows, (*parts, "TOTAL"))]


def _forecast_and_outcome(decision: Json) -> list[str]:
    """For the endpoint that served the request. Only a stream shows when its tokens came."""
    ending = decision.get("ending") or {}
    profiles = {profile["name"]: profile for profile in decision["profiles"]}
    primary, prefill = profiles.get(decision["primary_profile"]), profiles.get(decision.get("prefill_profile"))
    served_by = ending.get("endpoint", decision["endpoint"])
    if not (forecast := primary and _forecast(primary, served_by)):
        return []
    if prefill:  # The serving endpoint's own figure is for a prefill there. It only adds a step.
        elsewhere = _forecast(prefill, prefill["picks"][0])
        first_token = elsewhere["first_token_seconds"] + forecast["token_seconds"] if elsewhere else None
        forecast = forecast | {"first_token_seconds": first_token}
    rows = [
        [title, *("" if seconds is None else f"{seconds * 1000:.1f}ms" for seconds in (forecast[key], ending.get(key)))]
        for title, key in (("first token", "first_token_seconds"), ("each later token", "token_seconds"))
    ]
    return table(["", "FORECAST", "ACTUAL"], rows, ("FORECAST", "ACTUAL"))


def _forecast(profile: Json, endpoint: str | None) -> Json | None:
    return next((each.get("forecast") for each in profile["endpoints"] if each["name"] == endpoint), None)


def _section(title: str, lines: list[str]) -> list[str]:
    return ["", title, *(f"  {line}" for line in lines)]


def _removals(filters: list[Json]) -> list[str]:
    return [f"{step['name']} removed {short_list(step['removed'], 12) or 'nothing'}" for step in filters]


def _scores(profile: Json) -> list[str]:
    if not profile["endpoints"]:
        return ["no endpoint was left"]
    picks = {name: f"fallback {position}" if position else "picked" for position, name in enumerate(profile["picks"])}
    rows = [
        [
            endpoint["name"],
            *("failed" if score is None else f"{score:.3f}" for score in endpoint["scores"].values()),
            f"{endpoint['total']:.3f}" if profile["weights"] else "",
            picks.get(endpoint["name"], ""),
        ]
        for endpoint in sorted(profile["endpoints"], key=lambda each: (-each["total"], each["name"] not in picks))
    ]
    numeric = [*(f"{name} x{weight:g}" for name, weight in profile["weights"].items()), "TOTAL"]
    return table(["ENDPOINT", *numeric, ""], rows, numeric)
