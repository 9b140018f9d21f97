"""Features that are each simple alone, where they meet."""

import asyncio
import json

import pytest

import epp
from epp.api.pausing import Pausable
from epp.experimental import Health, Outcome, Stage
from tests.harness.inprocess import make_director, make_endpoints, open_exchange, route, run_in_virtual_time
from tests.harness.spies import TENANT, Ledger, spy

STREAM = {":status": "200", "content-type": "text/event-stream"}
ONE_EACH = {
    "featureGates": ["flowControl"],
    "flowControl": {"saturationDetector": {"pluginRef": "concurrency-detector"}},
}
DETECTOR = {"type": "concurrency-detector", "parameters": {"maxConcurrency": 1}}


def director_of(*plugins, endpoints=4, now=None, **config):
    return make_director(json.dumps({"plugins": plugins, **config}), endpoints, **({"now": now} if now else {}))


def queueing(*plugins, endpoints, profile=()):
    members = [{"pluginRef": name} for name in profile]
    return director_of(
        DETECTOR,
        *plugins,
        endpoints=endpoints,
        now=asyncio.get_running_loop().time,
        schedulingProfiles=[{"name": "default", "plugins": members}],
        **ONE_EACH,
    )


def split_pool(prefill=1, decode=2, names=("prefill", "decode"), now=None):
    pods = make_endpoints(prefill + decode)
    for number, pod in enumerate(pods):
        pod.labels = {"llm-d.ai/role": "prefill" if number < prefill else "decode"}
    handler = {"profiles": {"prefill": names[0], "decode": names[1]}, "deciders": {"prefill": "always"}}
    return director_of(
        spy("Ledger"),
        {"type": "always-disagg-pd-decider", "name": "always"},
        {"type": "disagg-profile-handler", "parameters": handler},
        endpoints=pods,
        now=now,
        schedulingProfiles=[
            {"name": names[0], "plugins": [{"pluginRef": "prefill-filter"}, {"pluginRef": "prefix-cache-scorer"}]},
            {"name": names[1], "plugins": [{"pluginRef": "decode-filter"}]},
        ],
    )


def releases(director):
    return [(p.endpoint.name, p.stage, whys) for p, whys in director.context.require(Ledger).releases.items()]


@pytest.mark.parametrize("health", [Health.SUSPECT, Health.EJECTED])
def test_no_preference_outranks_health(health):
    wide = {"selector": {"matchLabels": {"size": "small"}}, "maxContext": 8}
    director = director_of(spy("Prefers"), {"type": "platform-limits", "parameters": {"groups": [wide]}})
    sick, *others = director.pool.endpoints
    for other in others:
        other.labels = {"size": "small"}
    director.pool.report_health(sick, health, "test")
    for _ in range(50):
        assert route(director, {"prompt": "a" * 400}, headers={"x-prefer": sick.name}).response.endpoint is not sick
    director.pool.report_health(sick, Health.HEALTHY, "test")
    assert route(director, {"prompt": "a" * 400}).response.endpoint is sick


def test_health_is_the_worst_report_and_the_older_flags_follow_it():
    director = director_of()
    pod = director.pool.endpoints[0]
    director.context.report_health(pod, Health.EJECTED, "asleep")
    director.context.report_health(pod, Health.SUSPECT, "failing")
    assert (pod.ejected, pod.suspect) == (True, False)
    director.context.report_health(pod, Health.HEALTHY, "asleep")
    assert (pod.health, pod.ejected, pod.suspect) == (Health.SUSPECT, False, True)
    assert epp.Endpoint(name="a", host="127.0.0.1", port=1, ejected=True).health is Health.EJECTED


def test_a_steerer_keeps_to_its_protocols():
    director = director_of(spy("PrefersForOip"), {"type": "round-robin-picker"})
    assert len({route(director, headers={"x-prefer": "pod-0"}).response.endpoint for _ in range(8)}) == 4


def test_a_prefill_profile_under_any_name_is_a_prefill_stage_and_is_indexed():
    director = split_pool(prefill=4, names=("reader", "writer"))
    sent = [route(director, {"prompt": "a" * 2000}).response.result for _ in range(12)]
    assert sent[0].stages == {"reader": Stage.PREFILL, "writer": Stage.SERVE}
    assert len({result.picks["reader"][0] for result in sent}) == 1


def test_a_fallback_is_a_release_and_a_placement_and_moves_the_prefix():
    director = director_of(spy("Ledger"), {"type": "prefix-cache-scorer"})
    exchange = route(director, {"prompt": "a" * 2000})
    missed = exchange.response.endpoint
    served = next(each for each in director.pool.endpoints if each is not missed)
    exchange.request._release_body()
    director.responses.headers(exchange, {":status": "200"}, served.address)
    assert (missed.in_flight, served.in_flight) == (0, 1)
    director.close(exchange)
    assert releases(director) == [
        (missed.name, Stage.SERVE, [Outcome.FELL_BACK]),
        (served.name, Stage.SERVE, [Outcome.SUCCEEDED]),
    ]
    assert {route(director, {"prompt": "a" * 2000}).response.endpoint for _ in range(8)} == {served}


def test_a_replaced_body_is_parsed_again():
    body = '{"model": "other", "prompt": [1, 2, 3], "stream": true}'
    request = route(director_of(spy("Edits", body=body)), {"model": "m", "prompt": "a" * 400, "max_tokens": 9}).request
    assert (request.prompt_tokens, request.max_tokens, request.stream) == (3, None, True)
    assert (request.model, request.target_model, request.body) == ("m", "other", body.encode())


def test_a_body_that_only_the_server_can_read_is_still_forwarded():
    request = route(director_of(spy("Edits", body="<xml/>")), {"model": "m", "prompt": "a" * 400}).request
    assert (request.body, request.target_model, request.prompt_tokens) == (b"<xml/>", "m", 100)


def test_setting_the_target_model_rewrites_the_request_and_restores_the_answer():
    director = director_of(spy("Edits", targetModel="large"))
    exchange = route(director, b'{"model": "m", "prompt": "a"}')
    assert exchange.request.body == b'{"model": "large", "prompt": "a"}'
    director.responses.headers(exchange, {":status": "200"})
    assert director.responses.chunk(exchange, b'{"model":"large"}', True) == b'{"model":"m"}'
    assert route(director, b"", "/v2/models/m/ready", method="GET").request.path == "/v2/models/large/ready"


def test_a_prefill_pod_is_released_when_its_page_shows_that_it_is_done():
    clock = [0.0]
    director = split_pool(now=lambda: clock[0])
    prefill = director.pool.endpoints[0]

    def scrape(at, running):
        clock[0] = at
        director.pool.record_metrics(prefill, epp.ServerMetrics(running=running, waiting=0), at)
        return prefill.in_flight

    exchanges = [route(director) for _ in range(3)]
    assert [scrape(0.1, 0), scrape(1, 3), scrape(2, 1), scrape(3, 0)] == [3, 3, 1, 0]
    assert sum(each.in_flight for each in director.pool.endpoints) == 3
    for exchange in exchanges:
        director.responses.headers(exchange, {":status": "200"}, bodies_on=False)
        director.close(exchange)
    assert [whys for _, _, whys in releases(director)] == [[Outcome.SUCCEEDED]] * 6


def test_with_no_healthy_prefill_pod_the_decode_pod_prefills_and_the_log_says_so(caplog):
    for director in (split_pool(prefill=0), sick := split_pool()):
        sick.pool.report_health(sick.pool.endpoints[0], Health.EJECTED, "test")
        caplog.clear()
        assert "x-prefiller-host-port" not in route(director).request.headers
        assert "decode pods do its work" in caplog.text


def test_a_validator_is_not_paused_unless_it_asks_and_keeps_its_context_variables():
    director = director_of(spy("ReadsAField"))
    tensor = {"name": "x", "datatype": "INT32", "shape": [1], "data": [1]}
    body = {"id": "seven", "inputs": [tensor], **{f"key{n}": n for n in range(12_000)}}
    exchange = director.open({":method": "POST", ":path": "/v2/models/m/infer"})
    director.read(exchange, json.dumps(body).encode())
    exchange.parser.parse(exchange.request)  # The fields are to be read afresh.
    token = TENANT.set("acme")
    (validator,) = (each for each in director.plugins.validators if each.name == "ReadsAField")
    assert Pausable(lambda: validator.validate(exchange.request)).take_turn()
    TENANT.reset(token)
    assert exchange.request.headers["x-seen"] == "seven acme"


@pytest.mark.parametrize("error", ["exit", "cancel"])
async def test_no_exception_of_a_plugins_gets_past_its_hook(error):
    director = director_of(spy("Throws"))
    with pytest.raises(epp.Reject, match="failed in Validation"):
        route(director, headers={"x-throw": "validate", "x-error": error})
    assert route(director, headers={"x-throw": "score", "x-error": error}).response
    exchange, waiting = open_exchange(director, headers={"x-throw": "prepare", "x-error": error})
    await waiting
    assert exchange.response


NO_WORK = [
    ("OPTIONS", "/v1/completions", b""),
    ("GET", "/health", b""),
    ("HEAD", "/", b""),
    ("GET", "/v2/models/m/config", b""),
    ("POST", "/v1/messages/count_tokens", b'{"messages": []}'),
]


@pytest.mark.parametrize(("method", "path", "body"), NO_WORK)
async def test_a_call_that_does_no_inference_never_queues_and_passes_a_filter_that_leaves_nothing(method, path, body):
    filter_ = "header-based-testing-filter"
    director = queueing({"type": filter_}, endpoints=2, profile=[filter_, "concurrency-detector"])
    for pod in director.pool.endpoints:
        route(director, headers={"test-epp-endpoint-selection": pod.address})
    _, queued = open_exchange(director)
    assert route(director, body, path, method=method).response
    chosen = {"test-epp-endpoint-selection": pod.address}
    assert route(director, body, path, chosen, method).response.endpoint is pod
    assert not queued.done()
    queued.cancel()


def test_the_queue_passes_over_a_request_whose_only_pod_is_full():
    async def scenario():
        director = queueing(endpoints=3)
        scarce = director.pool.endpoints[0]

        def send(subset=None):
            exchange = director.open({":method": "POST", ":path": "/v1/completions"})
            exchange.subset = subset
            director.route(exchange, b'{"prompt": "a"}')
            return exchange

        sent = [send({scarce.address}) for _ in range(6)]
        await asyncio.sleep(1)
        assert send().response is not None
        for number, exchange in enumerate(sent):
            assert [each.response is not None for each in sent] == [n <= number for n in range(6)]
            assert scarce.in_flight == 1
            director.close(exchange)
            sent_late = send({scarce.address})
            await asyncio.sleep(0.001)
            assert sent_late.response is None or exchange is sent[-1]
            director.close(sent_late)

    run_in_virtual_time(scenario())


def test_a_held_request_goes_at_the_time_that_its_plan_names_and_without_a_queue_gets_429():
    async def scenario():
        director = queueing(spy("HoldsUntil"), endpoints=2, profile=["HoldsUntil"])
        until = director.context.now() + 7
        exchange, waiting = open_exchange(director, headers={"x-until": str(until)})
        await waiting
        assert exchange.response.routed_at == pytest.approx(until, abs=0.01)

    run_in_virtual_time(scenario())
    with pytest.raises(epp.Reject) as refusal:
        route(director_of(spy("HoldsUntil")), headers={"x-until": "inf"})
    assert refusal.value.status == 429


@pytest.mark.parametrize(
    ("headers", "chunks", "outcome"),
    [
        (STREAM, [b'data: {"choices":[{"text":"\\ndata: {\\"error\\": {"}]}\n\n'], Outcome.SUCCEEDED),
        (STREAM, [b'data: {"error":null,"choices":[]}\n\n'], Outcome.SUCCEEDED),
        (STREAM, [b'data: {"error": {"message": "out of memory"}}\n\ndata: [DONE]\n\n'], Outcome.SERVER_ERROR),
        (STREAM, [b'data:{"object":"error"}\r\n\r\n'], Outcome.SERVER_ERROR),
        (STREAM, [b"event: message_start\ndata: {}\n\n", b"event: error\ndata: {}\n\n"], Outcome.SERVER_ERROR),
        (STREAM, [b"event: response.created\n\n", b"event: response.failed\ndata: {}\n\n"], Outcome.SERVER_ERROR),
        ({":status": "401"}, [], Outcome.CLIENT_ERROR),
        ({":status": "502"}, [], Outcome.SERVER_ERROR),
        ({":status": "200", "grpc-status": "3"}, [], Outcome.CLIENT_ERROR),
        ({":status": "200", "grpc-status": "14"}, [], Outcome.SERVER_ERROR),
        (None, [], Outcome.ABORTED),
    ],
)
def test_an_exchange_ends_for_one_reason(headers, chunks, outcome):
    director = director_of(spy("Ledger"), endpoints=1)
    exchange = route(director)
    if headers:
        director.responses.headers(exchange, dict(headers))
    for chunk in chunks:
        director.responses.chunk(exchange, chunk, False)
    director.close(exchange, aborted=headers is None)
    assert releases(director) == [("pod-0", Stage.SERVE, [outcome])]


async def test_a_request_that_is_booked_cannot_be_held_and_booked_again():
    director = queueing(spy("HoldsTooLate"), endpoints=4)
    with pytest.raises(epp.Reject) as refused:
        open_exchange(director)
    assert refused.value.status == 429 and sum(pod.in_flight for pod in director.pool.endpoints) == 1


def test_a_serving_profile_whose_pick_is_not_used_is_not_blamed_for_failures():
    profiles = [{"name": name, "plugins": [{"pluginRef": name}]} for name in ("first", "second")]
    pins = [spy("Pins", pod=f"pod-{n}") | {"name": name} for n, name in enumerate(("first", "second"))]
    director = director_of(spy("SecondChoice"), *pins, schedulingProfiles=profiles)
    exchanges = [route(director) for _ in range(4)]
    for exchange in exchanges:
        director.responses.headers(exchange, {":status": "500"}, bodies_on=False)
        director.close(exchange)
    assert exchanges[0].response.result.stages == {"first": Stage.NONE, "second": Stage.SERVE}
    assert [pod.name for pod in director.pool.endpoints if pod.health] == ["pod-1"]
