import asyncio
import gzip
import json

import pytest

import epp
from epp.api.limits import Limits
from epp.extproc.processor import Processor
from epp.extproc.stream import Options
from epp.simulation.virtual_time import VirtualTimeLoop
from epp.state.objectives import Objectives, RewriteRule
from tests.harness import oip
from tests.harness.gateway import COMPLETION, DESTINATION, DUPLEX, Call, Mode
from tests.harness.inprocess import make_director, make_endpoints
from tests.harness.processes import eventually

EVENT_STREAM = {"content-type": "text/event-stream"}


class Witness(epp.ResponseComplete):
    def setup(self):
        self.completed = []

    def on_complete(self, request, response):
        self.completed.append(response)


def processor(config="plugins: [{type: queue-scorer}]", options=None, **more):
    made = Processor(make_director(config, **more), options)
    made.witness = Witness("witness", None, made.director.context)
    made.director.plugins.all.append(made.witness)
    return made


def in_flight(picker):
    return [endpoint.in_flight for endpoint in picker.director.pool.endpoints]


def rewriting(target):
    objectives = Objectives()
    objectives.replace_rules([RewriteRule("rule", (), (target,), (0,))])
    return objectives


async def test_full_duplex_holds_the_headers_reply_and_sends_the_destination_twice():
    call = Call(processor(endpoints=1)).request_headers()
    assert call.replies == []
    call.request_body()
    first = call.replies[0]
    assert first.request_headers.response.clear_route_cache
    assert call.destination == "127.0.1.1:8000"
    assert first.dynamic_metadata.to_dict() == {"envoy.lb": {DESTINATION: "127.0.1.1:8000"}}
    assert call.body("request_body") == COMPLETION


async def test_large_bodies_go_back_in_chunks_with_one_end():
    body = json.dumps({"prompt": "x" * 130_000}).encode()
    chunks = Call(processor()).request(body).chunks("request_body")
    assert [(len(c.body), c.end_of_stream) for c in chunks] == [(62_000, False), (62_000, False), (6_014, True)]


@pytest.mark.parametrize("mode", [DUPLEX, Mode.BUFFERED, Mode.STREAMED])
async def test_a_final_chunk_sent_twice_is_one_request(mode):
    picker = processor()
    call = Call(picker, mode).request().request_body()
    assert [name for name, _ in call.set_headers].count(DESTINATION) == 1
    assert sum(in_flight(picker)) == 1
    if mode == DUPLEX:
        assert call.body("request_body") == COMPLETION
    elif mode == Mode.STREAMED:
        assert [r.request_body.response.body_mutation.body for r in call.of_kind("request_body")] == [COMPLETION, b""]


@pytest.mark.parametrize("ending", ["last chunk", "empty chunk", "trailers"])
async def test_a_body_may_end_in_three_ways(ending):
    picker = processor()
    call = Call(picker).request_headers().request_body(COMPLETION[:9], end=False)
    call.request_body(COMPLETION[9:], end=ending == "last chunk")
    if ending == "empty chunk":
        call.request_body(b"")
    elif ending == "trailers":
        call.request_trailers()
    assert call.destination and call.body("request_body") == COMPLETION
    assert call.chunks("request_body")[-1].end_of_stream == (ending != "trailers")
    assert (call.replies[-1].request_trailers is not None) == (ending == "trailers")
    assert sum(in_flight(picker)) == 1


async def test_a_bodiless_request_is_booked_and_honours_the_subset_hint():
    picker = processor(endpoints=4)
    hint = {"envoy.lb.subset_hint": {f"{DESTINATION}-subset": ["127.0.1.3:8000"]}}
    call = Call(picker).request_headers(path="/version", end=True, metadata=hint)
    assert (call.destination, len(call.replies), in_flight(picker)) == ("127.0.1.3:8000", 1, [0, 0, 1, 0])


@pytest.mark.parametrize(
    ("hint", "enabled", "routed"),
    [
        (["127.0.1.1:8000"], True, True),
        (["127.0.1.1"], True, True),
        ([7, "127.0.1.1:8000"], True, True),
        ("127.0.1.1:8000", True, True),
        ("127.0.1.9:8000, 127.0.1.1:8000", True, True),
        ("127.0.1.9:8000", True, False),
        ("", True, False),
        (7, True, True),
        (["127.0.1.1:9999"], True, False),
        ([], True, False),
        ([], False, True),
    ],
)
async def test_subset_hint(hint, enabled, routed):
    call = Call(processor(endpoints=1, options=Options(subset_hint=enabled))).request_headers()
    call.request_body(metadata={"envoy.lb.subset_hint": {f"{DESTINATION}-subset": hint}})
    assert call.destination == "127.0.1.1:8000" if routed else call.refusal[0] == 503


async def test_fallbacks_scores_and_the_served_endpoint():
    config = "plugins: [{type: queue-scorer}, {type: max-score-picker, parameters: {maxNumOfEndpoints: 2}}]"
    endpoints = make_endpoints(3)
    endpoints[0].in_flight, endpoints[1].in_flight = 2, 1
    picker = processor(config, Options(emit_scores=True), endpoints=endpoints)
    call = Call(picker).request()
    assert call.destination == "127.0.1.3:8000,127.0.1.2:8000"
    scores = call.replies[0].dynamic_metadata.to_dict()["envoy.lb"][f"{DESTINATION}-scores"]
    assert scores == {"127.0.1.1:8000": 0, "127.0.1.2:8000": 0.5, "127.0.1.3:8000": 1}
    assert in_flight(picker) == [2, 1, 1]
    call.response_headers(metadata={"envoy.lb": {f"{DESTINATION}-served": "127.0.1.2:8000"}})
    assert in_flight(picker) == [2, 2, 0]
    call.response_body(b"", end=True)
    assert in_flight(picker) == [2, 1, 0]


async def test_an_ipv6_destination_is_bracketed():
    assert Call(processor(endpoints=[epp.Endpoint(name="a", host="::1", port=80)])).request().destination == "[::1]:80"


async def test_a_missing_request_id_is_made():
    assert len(dict(Call(processor()).request(headers={"x-request-id": ""}).set_headers)["x-request-id"]) == 36


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
@pytest.mark.parametrize("field", [b"data: ", b"data:"])
@pytest.mark.parametrize("rewritten", [False, True])
async def test_an_event_stream_split_anywhere_gives_the_same_bytes_and_usage(line_end, field, rewritten):
    events = [
        b'{"model":"%b","text":"\\"usage\\": {\\"prompt_tokens\\": 1}","usage": null}',
        b'{"model": "%b","usage":{"prompt_tokens":9,"completion_tokens":4,'
        b'"prompt_tokens_details":{"cached_tokens":2}}}',
    ]

    def stream(model):
        return b"".join(field + event % model + line_end * 2 for event in events) + field + b"[DONE]" + line_end * 2

    director = make_director(objectives=rewriting("tärget") if rewritten else None)
    sent = stream("tärget".encode() if rewritten else b"m")
    for offset in range(len(sent) + 1):
        exchange = director.open({":path": "/v1/completions"})
        director.route(exchange, COMPLETION)
        director.responses.headers(exchange, {":status": "200", **EVENT_STREAM})
        passed = director.responses.chunk(exchange, sent[:offset], False)
        passed += director.responses.chunk(exchange, sent[offset:], True)
        director.close(exchange)
        assert passed == stream(b"m")
        assert exchange.response.usage == epp.Usage(prompt_tokens=9, output_tokens=4, cached_tokens=2)


async def test_a_compressed_response_passes_untouched():
    picker = processor(objectives=rewriting("t"))
    looks_like_json = b'{"model":"t","usage":{"prompt_tokens":9}}'
    call = Call(picker).request().response_headers({"content-encoding": "gzip", "content-length": "41"})
    call.response_body(looks_like_json, end=True)
    assert call.body("response_body") == looks_like_json
    assert "content-length" not in call.removed_headers
    assert picker.witness.completed[0].usage is None


async def test_trailers_flush_what_was_held_back_and_end_the_response():
    picker = processor(objectives=rewriting("t"))
    call = Call(picker).request().response_headers().response_body(b'{"mod').response_trailers({"grpc-status": "5"})
    assert call.body("response_body") == b'{"mod'
    assert call.replies[-1].response_trailers is not None
    assert [(r.aborted, r.grpc_status) for r in picker.witness.completed] == [(False, 5)]


@pytest.mark.parametrize(
    ("configured", "bodies_wanted", "rewritten", "asked_for"),
    [
        (Mode.STREAMED, True, False, None),
        (Mode.STREAMED, False, False, Mode.NONE),
        (Mode.STREAMED, False, True, None),
        (Mode.BUFFERED, False, True, Mode.STREAMED),
        (Mode.BUFFERED, True, False, Mode.STREAMED),
        (Mode.BUFFERED, False, False, Mode.NONE),
        (Mode.NONE, True, False, Mode.NONE),
        (Mode.NONE, False, True, Mode.STREAMED),
        (DUPLEX, False, False, None),
    ],
)
async def test_mode_override(configured, bodies_wanted, rewritten, asked_for):
    picker = processor(options=Options(response_bodies=bodies_wanted), objectives=rewriting("t") if rewritten else None)
    override = Call(picker, Mode.BUFFERED, configured).request().response_headers().replies[-1].mode_override
    assert (override and override.response_body_mode) == asked_for
    assert override is None or override.response_trailer_mode.name == "SEND"


async def test_an_ignored_override_is_not_sent_again():
    picker = processor(options=Options(response_bodies=False))
    Call(picker, Mode.BUFFERED, Mode.STREAMED).request().response_headers().response_body(b"x", end=True)
    assert Call(picker, Mode.BUFFERED, Mode.STREAMED).request().response_headers().replies[-1].mode_override is None


@pytest.mark.parametrize("steps", range(5))
async def test_a_cancel_at_any_point_releases_everything(steps):
    picker = processor()
    call = Call(picker).request_headers()
    script = [
        lambda: call.request_body(COMPLETION[:5], end=False),
        lambda: call.request_body(COMPLETION[5:]),
        lambda: call.response_headers(EVENT_STREAM),
        lambda: call.response_body(b"data: 1\n\n"),
    ]
    for step in script[:steps]:
        step()
    call.stream.closed()
    call.stream.closed()
    assert (in_flight(picker), picker.budget.used, picker.streams, call.finished) == ([0, 0], 0, set(), 1)
    assert [response.aborted for response in picker.witness.completed] == [True] * (steps >= 2)


def test_a_request_silent_for_ten_minutes_keeps_its_slot():
    async def scenario():
        picker = processor(endpoints=1, now=asyncio.get_running_loop().time)
        call = Call(picker).request()
        await asyncio.sleep(600)
        other = Call(picker).request()
        assert (in_flight(picker), call.finished) == ([2], 0)
        other.stream.closed()
        call.response_headers(end=True)
        assert in_flight(picker) == [0]

    with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
        runner.run(scenario())


async def test_the_body_is_let_go_once_it_is_forwarded():
    picker = processor()
    request = Call(picker).request().stream._exchange.request
    assert (request.body, request.prompt, request.raw_fields, picker.budget.used) == (b"", b"", {}, 0)


async def test_a_body_with_no_declared_length_is_cut_off_at_the_limit():
    picker = processor(limits=Limits(body_bytes=100))
    call = Call(picker).request_headers().request_body(b"x" * 60, end=False).request_body(b"x" * 41, end=False)
    assert (call.refusal[0], picker.budget.used) == (413, 0)


async def test_a_grpc_message_is_refused_on_its_declared_length():
    call = Call(processor()).request_headers({"content-type": "application/grpc"}, path="/a.B/C")
    call.request_body(b"\x00\xff\xff\xff\xff", end=False)
    assert call.replies[-1].immediate_response.grpc_status.status == 8


async def test_large_bodies_cannot_take_the_room_of_small_ones():
    picker = processor(limits=Limits(buffered_bytes=800_000))
    hog = Call(picker).request_headers().request_body(b"x" * 700_000, end=False)
    assert hog.refusal is None
    assert Call(picker).request_headers().request_body(b"x" * 70_000, end=False).refusal[0] == 429
    assert Call(picker).request().destination


async def test_streams_are_limited():
    picker = processor(limits=Limits(streams=1))
    first = Call(picker).request()
    assert Call(picker).request().refusal[0] == 429
    first.stream.closed()
    assert Call(picker).request().destination


async def test_only_a_slow_body_times_out():
    picker = processor(limits=Limits(body_seconds=0.01))
    routed = Call(picker).request()
    slow = Call(picker).request_headers().request_body(b"{", end=False)
    await eventually(lambda: slow.refusal)
    assert (slow.refusal[0], routed.refusal, picker.budget.used) == (408, None, 0)


async def test_a_grpc_stream_is_routed_on_its_first_message():
    message = b"\x00\x00\x00\x00\x03abc"
    call = Call(processor()).request_headers({"content-type": "application/grpc"}, path="/a.B/C")
    assert call.request_body(message[:2], end=False).request_body(message[2:7], end=False).destination is None
    assert call.request_body(message[7:] + message[:6], end=False).destination
    assert call.body("request_body") == message
    assert call.request_body(message[6:]).body("request_body") == message * 2
    assert call.chunks("request_body")[-1].end_of_stream


async def test_a_later_grpc_message_that_stalls_times_out_but_an_idle_stream_does_not():
    picker, message = processor(limits=Limits(body_seconds=0.01)), b"\x00\x00\x00\x00\x03abc"
    idle, stalled = (Call(picker).request_headers({"content-type": "application/grpc"}, "/a.B/C") for _ in range(2))
    idle.request_body(message + message[:6], end=False).request_body(message[6:], end=False)
    stalled.request_body(message, end=False).request_body(message[:6], end=False)
    await eventually(lambda: stalled.refusal)
    assert (stalled.refusal[0], idle.refusal, picker.budget.used) == (408, None, 0)


async def test_a_grpc_answer_asks_for_its_trailers():
    call = Call(processor(), Mode.BUFFERED, Mode.STREAMED)
    override = (
        call.request(bytes(5), {"content-type": "application/grpc"}, path="/a.B/C")
        .response_headers()
        .replies[-1]
        .mode_override
    )
    assert (override.response_body_mode, override.response_trailer_mode.name) == (Mode.STREAMED, "SEND")


async def test_a_body_that_was_asked_for_in_vain_is_no_abort():
    picker = processor(objectives=rewriting("t"))
    Call(picker, Mode.BUFFERED, Mode.NONE).request().response_headers().stream.closed()
    assert [response.aborted for response in picker.witness.completed] == [False]


async def test_an_upgrade_is_routed_before_any_body():
    call = Call(processor()).request_headers({":method": "GET", "upgrade": "websocket"}, path="/v1/realtime")
    assert call.destination
    assert call.request_body(b"frame", end=False).body("request_body") == b"frame"


async def test_a_body_that_has_partly_passed_cannot_be_changed():
    call = Call(processor(objectives=rewriting("t")), Mode.STREAMED, unasked=False).request_headers()
    assert call.request_body(COMPLETION[:20], end=False).request_body(COMPLETION[20:]).refusal[0] == 411


async def test_nonsense_from_the_gateway_is_a_500():
    picker = processor()
    garbled = Call(picker)
    garbled.stream.receive(b"\xff\xff")
    assert garbled.refusal[0] == Call(picker).request_body().refusal[0] == 500
    assert Call(picker).request().request_headers().refusal[0] == 500
    assert in_flight(picker) == [0, 0]


async def test_refusals_speak_the_callers_protocol():
    picker = processor(endpoints=0)
    call = Call(picker).request()
    headers = {o.header.key: o.header.raw_value for o in call.replies[0].immediate_response.headers.set_headers}
    assert headers == {
        "x-llm-d-request-dropped-reason": b"rejected-no-endpoints",
        "retry-after": b"1",
        "content-type": b"application/json",
    }
    assert json.loads(call.refusal[1])["error"]["message"] == "the pool has no ready endpoints"
    anthropic = Call(picker).request(b'{"messages": []}', path="/v1/messages")
    assert json.loads(anthropic.refusal[1])["type"] == "error"
    oip = Call(picker).request(b"{", path="/v2/models/m/infer")
    assert "not valid JSON" in json.loads(oip.refusal[1])["error"]


async def test_a_refused_body_is_freed_without_the_collector():
    refusal = Call(processor()).request(b'{"prompt": "cut').stream._exchange.refusal
    assert refusal.status == 400
    assert (refusal.__traceback__, refusal.__context__, refusal.__cause__) == (None, None, None)


async def test_a_waiting_request_is_charged_for_its_inflated_size():
    config = "featureGates: [flowControl]\nplugins: [{type: queue-scorer}]"
    picker = processor(config, endpoints=0, limits=Limits(buffered_bytes=1 << 20))
    body = gzip.compress(json.dumps({"prompt": "a" * 600_000}).encode())
    first, second = (Call(picker).request(body, {"content-encoding": "gzip"}) for _ in range(2))
    await eventually(lambda: first.refusal or second.refusal)
    assert sorted(call.refusal[0] for call in (first, second) if call.refusal) == [429]
    first.stream.closed(), second.stream.closed()
    assert picker.budget.used == 0


async def test_a_stray_chunk_after_a_bodiless_full_duplex_request_gets_no_reply():
    assert len(Call(processor()).request_headers(path="/version", end=True).request_body().replies) == 1


@pytest.mark.parametrize("error", [asyncio.CancelledError, SystemExit])
async def test_what_would_close_a_connection_costs_one_request(error, monkeypatch):
    def fail(*_):
        raise error

    picker = processor()
    monkeypatch.setattr(picker.director, "read", fail)
    assert (Call(picker).request().refusal[0], picker.streams) == (500, set())


@pytest.mark.parametrize("mode", [DUPLEX, Mode.STREAMED])
@pytest.mark.parametrize("ending", ["the rest comes", "the client leaves"])
async def test_an_answer_held_back_for_conversion_counts_against_the_budget(mode, ending):
    picker = processor(endpoints=make_endpoints(1, engine="torchserve"), limits=Limits(buffered_bytes=1_000_000))
    asked = oip.frame(oip.message(oip.tensor(data=bytes(4))))
    outputs = [{"name": "y", "datatype": "FP32", "contents": {"fp32_contents": [1] * 300_000}}]
    answer = oip.frame(oip.InferResponse(outputs=outputs))
    call = Call(picker, DUPLEX, mode).request(asked, oip.GRPC, path=f"/{oip.SERVICE}/ModelInfer")
    call.response_headers(oip.GRPC)
    call.response_body(answer[:400_000]).response_body(answer[400_000:1_000_000])
    assert picker.budget.used == 1_000_000
    assert Call(picker).request().refusal[0] == 429
    if ending == "the rest comes":
        call.response_body(answer[1_000_000:])
    else:
        call.stream.closed()
    assert picker.budget.used == 0
