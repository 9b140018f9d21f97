import pytest

from epp.extproc.processor import Processor
from tests.harness.gateway import Call, Mode
from tests.harness.inprocess import make_director, route
from tests.harness.prefixes import reload

CONFIG = "plugins: [{type: random-picker}]"


def create(director, opening, path="/v1/responses", status="200", **fields):
    """The answer comes a few bytes at a time, and has not ended."""
    exchange = route(director, {"model": "m", "input": "hi", **fields}, path)
    director.responses.headers(exchange, {":status": status})
    passed = [director.responses.chunk(exchange, opening[at : at + 5], False) for at in range(0, len(opening), 5)]
    assert b"".join(passed) == opening
    return exchange.response.endpoint


def picks(director, body, path, method="POST"):
    return {route(director, body, path, method=method).response.endpoint for _ in range(12)}


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("POST", "/v1/responses", {"input": "on", "previous_response_id": "resp_1"}),
        ("GET", "/v1/responses/resp_1?stream=true", b""),
        ("GET", "/team/v1/responses/resp_1/input_items", b""),
        ("POST", "/v1/responses/resp_1/cancel", b""),
        ("DELETE", "/v1/responses/resp_1", b""),
        ("POST", "/v1/responses", {"input": "on", "conversation": "conv_1"}),
        ("POST", "/v1/responses", {"input": "on", "conversation": {"id": "conv_1"}}),
        ("POST", "/v1/conversations/conv_1/items", {"items": []}),
        ("DELETE", "/v1/conversations/conv_1/items/msg_1", b""),
    ],
)
def test_a_call_that_names_an_id_goes_where_it_was_made(method, path, body):
    director = make_director(CONFIG, 8)
    event = b'event: response.created\ndata: {"response": {"id": "resp_1", "output": [{"id": "msg_1"}]}}\n\n'
    conversation = "conv" in f"{path}{body}"
    home = create(director, b'{"id":"conv_1"}', "/v1/conversations") if conversation else create(director, event)
    reload(director, CONFIG)
    assert picks(director, body, path, method) == {home}


def test_an_unknown_id_a_failed_call_or_a_pod_that_left_pins_nothing():
    director = make_director(CONFIG, 8)
    create(director, b'{"error": {"id": "resp_failed"}}', status="500")
    home = create(director, b'{"id": "resp_left"}')
    director.pool.replace([each for each in director.pool.endpoints if each is not home])
    for name in ("resp_unknown", "resp_failed", "resp_left", 7, "x" * 5000):
        assert len(picks(director, {"input": "on", "previous_response_id": name}, "/v1/responses")) > 1


@pytest.mark.parametrize(
    ("path", "body", "needed"),
    [
        ("/v1/responses", {"input": "a"}, True),
        ("/v1/responses", {"input": "a", "store": False}, False),
        ("/v1/responses/resp_1/cancel", b"", False),
        ("/v1/chat/completions", {"messages": []}, False),
    ],
)
def test_a_response_body_is_asked_for_only_where_an_id_is_made(path, body, needed):
    director = make_director(CONFIG)
    assert director.responses.needs_chunks(route(director, body, path)) == needed


async def test_a_wiring_that_can_never_show_an_id_is_named_in_the_log(caplog):
    picker = Processor(make_director(CONFIG))
    for body, warnings in ((b'{"input": "a", "store": false}', 0), (b'{"input": "a"}', 1), (b'{"input": "b"}', 1)):
        Call(picker, response_mode=Mode.NONE).request(body, path="/v1/responses").response_headers()
        assert caplog.text.count("hides the ids of stored responses") == warnings
