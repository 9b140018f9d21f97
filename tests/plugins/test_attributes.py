import pytest

from epp import ServerMetrics
from epp.api.errors import SetupError
from epp.experimental import set_attribute
from epp.plugins.attributes import AttributeFilter, AttributeScorer
from epp.testing import make_endpoint, make_plugin, make_request

FIXED = {"fixedRange": {"min": 20, "max": 60}}


def pods(*values):
    return [make_endpoint(metrics=None if value is None else ServerMetrics(extra={"heat": value})) for value in values]


def scorer(better, normalization, **more):
    algorithm = {"type": f"linear_{better}_is_better", "normalization": normalization}
    return make_plugin(AttributeScorer, {"attributeKey": "heat", "algorithm": algorithm}, **more)


@pytest.mark.parametrize(
    ("better", "normalization", "values", "scores"),
    [
        ("higher", {}, (10, 30, 90, None), [0, 0.25, 1, 0]),
        ("lower", {"adaptiveRange": {}}, (10, 30, 90, None), [1, 0.75, 0, 0]),
        ("lower", {}, (5, 5, None), [1, 1, 0]),
        ("higher", {}, (None, None), [0, 0]),
        ("higher", FIXED, (10, 30, 90, None), [0, 0.25, 1, 0]),
        ("lower", FIXED, (10, 50, 90, None), [1, 0.25, 0, 0]),
    ],
)
def test_scores(better, normalization, values, scores):
    assert scorer(better, normalization).score(make_request(), pods(*values)) == scores


@pytest.mark.parametrize(
    ("normalization", "cause"),
    [({"fixedRange": {"min": 1, "max": 1}}, "less than max"), (FIXED | {"adaptiveRange": {}}, "not both")],
)
def test_mistakes(normalization, cause):
    with pytest.raises(SetupError, match=cause):
        scorer("lower", normalization)


def test_a_sources_attribute_lapses():
    clock, endpoints = [0.0], pods(None)
    plugin = scorer("higher", FIXED, now=lambda: clock[0])
    set_attribute(endpoints[0], "heat", 40, until=3)
    assert plugin.score(make_request(), endpoints) == [0.5]
    clock[0] = 3
    assert plugin.score(make_request(), endpoints) == [0]


@pytest.mark.parametrize(
    ("operator", "value", "more", "kept"),
    [
        ("LessThan", 2, {}, [0, 3]),
        ("LessThanOrEqual", 2, {}, [0, 1, 3]),
        ("GreaterThan", 2, {}, [2, 3]),
        ("GreaterThanOrEqual", 2, {}, [1, 2, 3]),
        ("Equal", 2, {"onMissing": "Fail"}, [1]),
        ("NotEqual", 2, {"onMissing": "Fail"}, [0, 2]),
        ("Equal", 9, {"onMissing": "Fail"}, []),
        ("Equal", 9, {"onMissing": "Fail", "fallbackOnEmpty": True}, [0, 1, 2, 3]),
    ],
)
def test_the_filter(operator, value, more, kept):
    algorithm, endpoints = (
        {"type": "threshold", "threshold": {"operator": operator, "value": value}},
        pods(1, 2, 3, None),
    )
    plugin = make_plugin(AttributeFilter, {"attribute": "heat", "algorithm": algorithm} | more)
    assert list(plugin.filter(make_request(), endpoints)) == [endpoints[n] for n in kept]
