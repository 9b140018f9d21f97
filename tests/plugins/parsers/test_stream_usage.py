"""Usage for a plugin that needs it, from a stream whose client did not ask."""

import json

import pytest

import epp
from epp.config import load
from epp.config.build import build_director
from epp.state.pool import Pool
from tests.harness.inprocess import make_director, route

CONFIG = "plugins: [{type: 'tests.harness.spies:NeedsUsage'}]"
TOKEN = b'data: {"choices":[{"text":"\\"choices\\":[],\\"usage\\":{"}],"usage":null}'
USAGE = b'data: {"choices": [], "usage": {"prompt_tokens": 2, "completion_tokens": 5}}'


@pytest.mark.parametrize("stream", [True, "true", 1])
@pytest.mark.parametrize("ending", [b"\n\n", b"\r\n\r\n"])
def test_the_server_is_asked_and_the_client_sees_no_difference_wherever_the_stream_is_split(stream, ending):
    director, sent = make_director(CONFIG), ending.join([TOKEN, USAGE, b"data: [DONE]", b""])
    for cut in range(len(sent)):
        exchange = route(director, {"prompt": "a", "stream": stream, "stream_options": {"other": 1}})
        assert json.loads(exchange.request.body)["stream_options"] == {"other": 1, "include_usage": True}
        director.responses.headers(exchange, {":status": "200", "content-type": "text/event-stream"})
        passed = director.responses.chunk(exchange, sent[:cut], False)
        assert passed + director.responses.chunk(exchange, sent[cut:], True) == sent.replace(USAGE + ending, b"")
        assert exchange.response.usage == epp.Usage(prompt_tokens=2, output_tokens=5)


def test_a_request_that_does_not_stream_is_left_alone_but_its_answer_is_read():
    director = make_director(CONFIG)
    exchange = route(director, b'{"prompt": "a"}', headers={"accept-encoding": "gzip"})
    assert exchange.request.body == b'{"prompt": "a"}' and "accept-encoding" not in exchange.request.headers
    assert director.responses.needs_chunks(exchange)


def test_a_config_that_cannot_read_usage_warns_at_start_up():
    config = load.load_text(f"{CONFIG}\nrequestHandler: {{parsers: [{{pluginRef: passthrough-parser}}]}}")
    build_director(config, Pool())
    assert any("needs token usage" in notice for notice in config.notices)


def test_a_gateway_that_withholds_the_body_is_named_in_the_log(caplog):
    director = make_director(CONFIG)
    exchange = route(director)
    director.responses.headers(exchange, {":status": "200"}, bodies_on=False)
    director.close(exchange)
    assert "allow mode override" in caplog.text
