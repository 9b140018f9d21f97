"""Streams that are not the picker's to route, and the marks by which it knows a request that it has routed."""

import time

import pytest

from epp.experimental import Answer
from epp.extproc.marks import MARK, PEER_MARK_SECONDS, Marks
from epp.extproc.processor import Processor
from tests.harness.gateway import DESTINATION, DUPLEX, Call, Mode
from tests.harness.inprocess import make_director

ROUTED = {DESTINATION: "127.0.1.1:8000"}


def marked(marks):
    return {**ROUTED, MARK: marks.issue(ROUTED)}


def test_a_mark_counts_for_its_own_destinations_until_it_is_revoked():
    marks = Marks("key")
    headers = marked(marks)
    assert marks.is_genuine(headers)
    for change in ({DESTINATION: "127.6.6.6:80"}, {"x-prefiller-host-port": "127.6.6.6:80"}, {MARK: ""}, {MARK: "é.."}):
        assert not marks.is_genuine(headers | change)
    marks.revoke(headers[MARK])
    assert not marks.is_genuine(headers)


def test_another_replicas_mark_needs_the_same_key_and_lapses(monkeypatch):
    headers = marked(Marks("key"))
    assert Marks("key").is_genuine(headers)
    assert not Marks("other").is_genuine(headers) and not Marks().is_genuine(marked(Marks()))
    later = time.time() + PEER_MARK_SECONDS + 1
    monkeypatch.setattr(time, "time", lambda: later)
    assert not Marks("key").is_genuine(headers)


async def test_a_mark_lapses_when_the_response_begins():
    picker = Processor(make_director())
    first = Call(picker).request()
    forwarded = dict(first.set_headers)
    assert Call(picker).request(headers=forwarded).destination is None
    first.response_headers()
    assert Call(picker).request(headers=forwarded).destination


@pytest.mark.parametrize("steps", range(2))
@pytest.mark.parametrize("mode", [DUPLEX, Mode.STREAMED, Mode.BUFFERED])
async def test_the_gateway_may_answer_while_the_picker_waits(mode, steps):
    picker = Processor(make_director("featureGates: [flowControl]\nplugins: [{type: queue-scorer}]", endpoints=0))
    call = Call(picker, mode, mode).request_headers().request_body(end=bool(steps))
    call.response_headers({":status": "504"}).response_body(b"timeout", end=True)
    assert (len(call.of_kind("response_headers")), len(call.of_kind("response_body")), call.refusal) == (1, 1, None)
    assert mode != DUPLEX or call.body("response_body") == b"timeout"
    assert (picker.budget.used, picker.streams, call.finished) == (0, set(), 1)


@pytest.mark.parametrize(
    ("headers", "is_the_gateways"),
    [
        ({":status": "429", "content-type": "text/plain"}, True),
        ({":status": "429", "content-type": "text/plain", "server": "uvicorn"}, False),
        ({":status": "429", "content-type": "application/json"}, False),
        ({":status": "503", "content-type": "text/plain"}, False),
    ],
)
async def test_a_later_filters_refusal_is_told_from_a_servers(headers, is_the_gateways):
    call = Call(Processor(make_director())).request()
    response = call.stream._exchange.response
    call.response_headers(headers, end=True)
    assert response.refused == is_the_gateways


async def test_a_plugins_answer_goes_out_as_it_is():
    call = Call(Processor(make_director())).request_headers()
    call.stream.fail(Answer(b"cached", 203, headers={"Content-Type": "text/plain", "Age": "3"}))
    headers = {o.header.key: o.header.raw_value for o in call.replies[0].immediate_response.headers.set_headers}
    assert (call.refusal, headers) == ((203, b"cached"), {"content-type": b"text/plain", "age": b"3"})
