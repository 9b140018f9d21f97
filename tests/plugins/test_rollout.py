"""Routing by labels and headers: profiles, revisions and topology."""

from collections import Counter

import pytest

from epp.api.errors import SetupError
from epp.experimental import LabelSelector
from epp.plugins.disaggregation.rollout import RevisionGating
from epp.testing import make_endpoint
from tests.harness.inprocess import make_director, route
from tests.harness.oip import refusal

REVISION, ROLE = "disaggregatedset.x-k8s.io/revision", "disaggregatedset.x-k8s.io/role"
SPLIT = """
- {type: disagg-profile-handler, parameters: {deciders: {prefill: always-disagg-pd-decider}}}
schedulingProfiles:
- {name: decode, plugins: [pluginRef: decode-filter]}
- {name: prefill, plugins: [pluginRef: prefill-filter, %s]}
"""
NEWER = """
plugins:
- type: disaggregatedset-rollout-screener
  parameters:
    scope: {labelSelector: set=a}
    revisionGating: {mode: %s, requiredRoles: [prefill, decode]}
"""
OLDER = """
plugins:
- type: disaggregatedset-rollout-screener
  parameters:
    scope: {labelSelector: set=a}
    revisionGating: {mode: sum, requireRoles: {values: [prefill, decode]}}
    headerSelectors:
    - {name: revision, headerName: X-Revision, labelKey: disaggregatedset.x-k8s.io/revision, mode: strict}
    - {name: slice, headerName: x-slice, labelKey: slice, mode: prefer}
- {type: header-label-affinity-scorer, parameters: {headerName: X-Slice, labelKey: slice}}
"""


def pods(**revisions):
    """Each revision's numbers of prefill and decode pods."""
    return [
        make_endpoint(labels={"set": "a", REVISION: revision, ROLE: role, "llm-d.ai/role": role, "slice": str(n)})
        for revision, counts in revisions.items()
        for role, count in zip(("prefill", "decode"), counts, strict=True)
        for n in range(count)
    ]


@pytest.mark.parametrize(
    ("mode", "revisions", "shares"),
    [
        ("sum", {"old": (1, 6), "new": (2, 1), "half": (0, 9)}, {"old": 0.7, "new": 0.3, "half": 0}),
        ("max-role", {"old": (1, 6), "new": (2, 2), "half": (9, 0)}, {"old": 0.75, "new": 0.25, "half": 0}),
        ("max-role", {"old": (1, 3), "new": (3, 1)}, {"old": 0.25, "new": 0.75}),
    ],
)
def test_a_revisions_share(mode, revisions, shares):
    gating = RevisionGating(mode=mode, required_roles=("prefill", "decode"))
    assert gating.shares(endpoint.labels for endpoint in pods(**revisions)) == shares


def test_both_stages_stay_on_the_revision_that_was_drawn():
    outside = make_endpoint(labels={"set": "b", REVISION: "half", ROLE: "prefill"})
    director = make_director(NEWER % "max-role" + SPLIT % "", [*pods(old=(1, 6), new=(2, 2), half=(0, 4)), outside])
    drawn = Counter()
    for _ in range(400):
        exchange = route(director)
        (revision,) = {picks[0].labels[REVISION] for picks in exchange.response.result.picks.values()}
        assert len(exchange.response.result.picks) == 2
        assert director.plan(exchange).endpoint.labels[REVISION] == revision
        drawn[revision] += 1
    assert drawn.keys() == {"old", "new"}
    assert drawn["old"] / 400 == pytest.approx(0.75, abs=0.06)
    (read,) = director.context.metrics.gauges["llm_d_epp_disaggregatedset_revision_gating_share"].readers
    assert {labels[-1]: share for labels, share in read()} == {"old": 0.75, "new": 0.25, "half": 0}


@pytest.mark.parametrize(("config", "header"), [(NEWER % "sum", "x-llm-d-disagg-revision"), (OLDER, "x-revision")])
def test_a_strict_header_replaces_the_draw_and_is_answered(config, header):
    director = make_director(config, pods(old=(9, 9), new=(1, 1), half=(1, 0)))
    exchanges = [route(director, headers={header: "new"}) for _ in range(10)]
    assert {exchange.response.endpoint.labels[REVISION] for exchange in exchanges} == {"new"}
    director.responses.headers(exchanges[0], {":status": "200"})
    assert exchanges[0].response.headers[header] == "new"
    assert refusal(route, director, headers={header: "half"}).status == 503
    misses = director.context.metrics.counters["llm_d_epp_disaggregatedset_strict_header_no_match_total"]
    assert [(labels[-1], count.value) for labels, count in misses.series.items()] == [("revision", 1)]


def test_a_preferred_label_is_scored_and_screens_nothing():
    director = make_director(OLDER, pods(old=(3, 3)))
    assert {route(director, headers={"x-slice": "2"}).response.endpoint.labels["slice"] for _ in range(9)} == {"2"}
    exchange = route(director, headers={"x-slice": "absent"})
    assert list(exchange.record.profiles["default"].scorings[0].scores) == [0] * 6
    director.responses.headers(exchange, {":status": "200"})
    assert exchange.response.headers["x-slice"] == exchange.response.endpoint.labels["slice"]


def test_with_no_whole_revision_only_calls_that_do_no_inference_pass():
    endpoints = pods(old=(0, 2), new=(2, 0))
    director = make_director(NEWER % "sum", endpoints)
    assert refusal(route, director).status == 503
    assert route(director, b"", "/health", method="GET").response.endpoint in endpoints
    assert route(make_director(NEWER % "disabled", endpoints)).response.endpoint in endpoints


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (NEWER.replace("[prefill, decode]", "[]") % "sum", "needs requiredRoles"),
        (NEWER.replace("set=a", "'set=a=b'") % "sum", "is not a label selector"),
        (OLDER.replace("name: slice", "name: revision"), "of its own"),
    ],
)
def test_bad_screeners_are_refused(config, message):
    with pytest.raises(SetupError, match=message):
        make_director(config)


@pytest.mark.parametrize(
    ("selector", "matches"),
    [("a/b.c=1, d==x", True), ("d in (y, x),e notin (1),!f,d", True), ("d!=x", False), ("e", False), ("d=", False)],
)
def test_selectors_in_kubectls_syntax(selector, matches):
    assert LabelSelector.parse(selector).matches({"a/b.c": "1", "d": "x"}) == matches


def placed(role, place, **fields):
    keys = ["kubernetes.io/hostname", *(f"topology.kubernetes.io/{level}" for level in ("rack", "zone", "region"))]
    labels = {key: value for key, value in zip(keys, place, strict=True) if value != "-"}
    return make_endpoint(labels=labels | {"llm-d.ai/role": role}, **fields)


def test_topology_scores_by_the_tightest_shared_level():
    prefill = [placed("prefill", place) for place in ("aaaa", "baaa", "bbaa", "bbba", "bbbb", "----")]
    named = placed("prefill", "-bbb", hostname="a")
    director = make_director(
        "plugins:" + SPLIT % "pluginRef: topology-affinity-scorer", [placed("decode", "aaaa"), *prefill, named]
    )
    assert list(route(director).record.profiles["prefill"].scorings[0].scores) == [1, 0.2, 0.05, 0.02, 0, 0, 1]
    director.pool.replace([placed("decode", "----"), *prefill])
    assert list(route(director).record.profiles["prefill"].scorings[0].scores) == [0] * 6


@pytest.mark.parametrize(("level", "kept"), [("host", 3), ("rack", 1), ("zone", 2)])
def test_the_topology_filter_keeps_the_near_pods_or_else_all(level, kept):
    plugin = f"plugins:\n- {{type: topology-affinity-filter, parameters: {{minAffinity: {level}}}}}"
    prefill = [placed("prefill", place) for place in ("baaa", "bbaa", "bbba")]
    members = "pluginRef: topology-affinity-filter, pluginRef: active-request-scorer"
    director = make_director(plugin + SPLIT % members, [placed("decode", "aaaa"), *prefill])
    assert {route(director).response.result.picks["prefill"][0] for _ in range(6)} == set(prefill[:kept])


BY_HEADER = """
plugins: [{type: header-profile-handler}]
schedulingProfiles:
- {name: prefill, plugins: [pluginRef: prefill-filter]}
- {name: decode, plugins: [pluginRef: decode-filter]}
"""


def test_a_header_names_the_profile_that_serves():
    prefill, decode = endpoints = pods(a=(1, 1))
    director = make_director(BY_HEADER, endpoints)
    picks = [route(director, headers={"epp-profile": name}).response.endpoint for name in (" prefill", "decode", " ")]
    assert (picks, prefill.in_flight, decode.in_flight) == ([prefill, decode, decode], 1, 2)
    assert refusal(route, director, headers={"epp-profile": "encode"}).status == 429
    lone = make_director("plugins: [{type: header-profile-handler}]")
    assert route(lone, headers={"epp-profile": "any"}).response.result.primary == "default"
