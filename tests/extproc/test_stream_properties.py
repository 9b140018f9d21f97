"""Whatever a gateway sends, in whatever order, on any number of streams, the picker's accounts stay right."""

import asyncio
import contextlib
import logging
from unittest import mock

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, initialize, invariant, rule

from epp.api import pausing
from epp.api.limits import Limits
from epp.extproc import inbound
from epp.extproc.processor import Processor
from tests.harness.gateway import COMPLETION, DESTINATION, DUPLEX, Call, Mode
from tests.harness.inprocess import make_director, make_endpoints

DIRECT = "plugins: [{type: token-load-scorer}]"
QUEUED = """
featureGates: [flowControl]
plugins: [{type: token-load-scorer}, {type: concurrency-detector, parameters: {maxConcurrency: 1}}]
flowControl: {saturationDetector: {pluginRef: concurrency-detector}}
"""
LENIENT = b'{"prompt": NaN%b}' % (b', "a": 1' * 12)
MODES = st.sampled_from([DUPLEX, DUPLEX, Mode.BUFFERED, Mode.STREAMED, Mode.NONE])
PIECES = st.sampled_from(
    [COMPLETION, COMPLETION, COMPLETION[:7], COMPLETION[7:], b"", b"x" * 300, b"\0\0\0\0\1a" * 5, LENIENT]
)


class Streams(RuleBasedStateMachine):
    calls = Bundle("calls")

    def __init__(self):
        super().__init__()
        self.loop = asyncio.new_event_loop()
        self.patches = contextlib.ExitStack()
        self.opened, self.endpoints, self.errors = [], [], []
        self.handler = logging.Handler(logging.ERROR)
        self.handler.emit = self.errors.append
        logging.getLogger().addHandler(self.handler)

    def run(self, action):
        async def step():
            action()
            for _ in range(4):
                await asyncio.sleep(0)

        self.loop.run_until_complete(step())

    @initialize(config=st.sampled_from([DIRECT, QUEUED]), always_pausing=st.booleans())
    def start(self, config, always_pausing):
        if always_pausing:
            self.patches.enter_context(mock.patch.object(pausing, "STEPS_A_TURN", -1))
            self.patches.enter_context(mock.patch.object(inbound, "_QUICK_BYTES", 0))
        self.picker = Processor(make_director(config, limits=Limits(body_bytes=500, buffered_bytes=700)))
        self.endpoints += self.picker.director.pool.endpoints

    @rule(target=calls, request_mode=MODES, response_mode=MODES, unasked=st.booleans(), kind=st.integers(0, 5))
    def open(self, request_mode, response_mode, unasked, kind):
        call = Call(self.picker, request_mode, response_mode, unasked)
        call.duplex, call.sent = request_mode == DUPLEX, b""
        self.opened.append(call)
        headers, path = ({"content-type": "application/grpc"}, "/a.B/C") if kind == 1 else ({}, "/v1/completions")
        self.run(lambda: call.request_headers(headers, path, end=kind == 0))
        if kind > 3:
            self.request_body(call, COMPLETION, True)
        return call

    @rule(call=calls, piece=PIECES, end=st.booleans())
    def request_body(self, call, piece, end):
        call.sent += piece
        self.run(lambda: call.request_body(piece, end))

    @rule(call=calls, event=st.sampled_from(["request_trailers", "response_headers", "response_trailers"]))
    def other_message(self, call, event):
        self.run(getattr(call, event))

    @rule(call=calls, end=st.booleans())
    def response_body(self, call, end):
        self.run(lambda: call.response_body(b"data: 1\n\n", end))

    @rule(call=calls)
    def cancel(self, call):
        self.run(call.stream.closed)

    @rule(count=st.integers(0, 3))
    def change_pool(self, count):
        pool = self.picker.director.pool
        self.run(lambda: pool.replace(make_endpoints(count)))
        self.endpoints += [endpoint for endpoint in pool.endpoints if endpoint not in self.endpoints]

    @invariant()
    def accounts_are_right(self):
        assert not self.errors
        routed = [call for call in self.opened if call.destination and not call.finished]
        picked = [call for call in self.opened if call.stream in self.picker.streams and call.stream._exchange.response]
        assert len(routed) <= len(picked) == sum(endpoint.in_flight for endpoint in self.endpoints)
        assert all(endpoint.in_flight >= 0 for endpoint in self.endpoints)
        assert 0 <= self.picker.budget.used <= 700
        for call in self.opened:
            assert call.finished <= 1
            assert len(call.of_kind("immediate_response")) <= call.finished
            assert [name for name, _ in call.set_headers].count(DESTINATION) <= 1
            if call.duplex:
                assert call.sent.startswith(call.body("request_body"))
                assert sum(chunk.end_of_stream for chunk in call.chunks("request_body")) <= 1

    def teardown(self):
        try:
            for call in self.opened:
                self.cancel(call)
            assert not any(endpoint.in_flight for endpoint in self.endpoints)
            if self.opened:
                assert (self.picker.budget.used, self.picker.streams) == (0, set())
            assert not asyncio.all_tasks(self.loop)
        finally:
            logging.getLogger().removeHandler(self.handler)
            self.patches.close()
            self.loop.close()


TestStreams = Streams.TestCase
TestStreams.settings = settings(max_examples=120, stateful_step_count=30)
