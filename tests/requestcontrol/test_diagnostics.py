"""What the log may say of a plugin's crash."""

import pytest

from epp.api.diagnostics import describe_error
from epp.testing import make_request

SECRET = "the-clients-secret"


def literal(request):
    raise RuntimeError("the zone map is not loaded")


def quoting(request):
    raise TypeError(f"cannot read {request.id}")


def described(hook):
    request = make_request()
    request.id = SECRET
    try:
        hook(request)
    except Exception as error:
        return describe_error(error)["error"]


@pytest.mark.parametrize(
    ("hook", "text"),
    [
        (literal, "RuntimeError: the zone map is not loaded"),
        (lambda request: request.headers["x-zone"], "KeyError: 'x-zone'"),
        (lambda request: request.modle, "AttributeError: 'Request' object has no attribute 'modle'"),
        (lambda request: request.max_tokens + 1, "TypeError: unsupported operand type(s) for +: 'NoneType' and 'int'"),
        (lambda request: 1 / request.priority, "ZeroDivisionError: division by zero"),
    ],
)
def test_a_message_that_is_about_the_code_is_kept(hook, text):
    assert described(hook) == text


@pytest.mark.parametrize(
    "hook",
    [
        quoting,
        lambda request: {}[request.id],
        lambda request: int(request.id),
        lambda request: getattr(request, request.id),
        lambda request: literal(**{request.id: 1}),
        lambda request: f"{1:{request.id}}",
        lambda request: request.id.encode(request.id),
    ],
)
def test_one_that_may_quote_the_client_is_not(hook):
    assert described(hook).isidentifier()
