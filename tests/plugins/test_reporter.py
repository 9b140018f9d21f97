import pytest

from epp import Usage
from epp.api.errors import SetupError
from epp.plugins.reporter import RequestAttributeReporter
from epp.testing import make_plugin, make_request, make_response

FULL = Usage(prompt_tokens=11, output_tokens=4, cached_tokens=8)
UNCACHED = "usage.prompt_tokens - (has(usage.prompt_tokens_details) ? usage.prompt_tokens_details.cached_tokens : 0.0)"


def report(expression, condition="", usage=FULL):
    attribute = {"key": {"name": "cost"}, "expression": expression, "condition": condition}
    plugin = make_plugin(RequestAttributeReporter, {"attributes": [attribute]})
    return plugin.metadata(make_request(), make_response(usage=usage)).get("envoy.lb", {}).get("cost")


@pytest.mark.parametrize(
    ("expression", "condition", "usage", "cost"),
    [
        ("usage.prompt_tokens + usage.completion_tokens\n", "has(usage.prompt_tokens)", FULL, 15),
        ("usage.total_tokens * 0.5", "", FULL, 7),
        (UNCACHED, "", FULL, 3),
        (UNCACHED, "", Usage(prompt_tokens=11), 11),
        ("5", "has(usage.completion_tokens)", None, 5),
        ("usage.total_tokens", "", None, None),
        ("-1", "", FULL, None),
        ("usage.total_tokens", "usage.prompt_tokens > 20.0", FULL, None),
        ("usage.total_tokens", "usage.absent > 1.0", FULL, None),
    ],
)
def test_the_cost(expression, condition, usage, cost):
    assert report(expression, condition, usage) == cost


@pytest.mark.parametrize("expression", ["usage.prompt_tokens * 2", "usage.absent", "'text'", "true"])
def test_an_expression_that_gives_no_number_is_the_plugins_error(expression):
    with pytest.raises(ValueError, match="gave no number"):
        report(expression)


@pytest.mark.parametrize(("expression", "condition"), [("usage.", ""), ("1", "other > 1")])
def test_cel_is_compiled_at_start_up(expression, condition):
    with pytest.raises(SetupError, match="its CEL does not compile"):
        report(expression, condition)
