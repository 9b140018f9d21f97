import json
import logging

import pytest

from epp import Reject, ServerMetrics
from epp.api.client_labels import MAX_VALUES as MAX_CLIENT_VALUES
from epp.requestcontrol.labels import MAX_LABEL_SETS
from epp.telemetry.history import reference
from tests.harness.inprocess import make_director, route
from tests.harness.telemetry import Page, metrics_port


class Clock:
    time = 100.0

    def __call__(self):
        return self.time


@pytest.fixture
async def director():
    director = make_director("plugins: [{type: decode-filter}, {type: queue-scorer}]", now=Clock())
    async with metrics_port(director):
        yield director


def page_of(director):
    return Page.of(director.context.metrics)


def refuse(director, body):
    exchange = director.open({":method": "POST", ":path": "/v1/completions"})
    with pytest.raises(Reject) as caught:
        director.route(exchange, body)
    exchange.refusal = caught.value
    director.close(exchange, aborted=True)


async def test_a_stream_is_measured_under_both_names(director):
    body, clock = b'{"model": "m", "prompt": "hi", "stream": true}', director.context.now
    exchange = route(director, body, headers={"x-gateway-inference-fairness-id": "team"})
    assert page_of(director)("inference_objective_running_requests", model_name="m") == 1
    director.responses.headers(exchange, {":status": "200", "content-type": "text/event-stream"})
    usage = {"prompt_tokens": 40, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 32}}
    chunks = [b"data: {}\n\n", b"data: {}\n\n", b"data: %b\n\n" % json.dumps({"usage": usage}).encode()]
    for clock.time, chunk in zip((100.5, 101, 102.5), chunks, strict=True):
        director.responses.chunk(exchange, chunk, chunk is chunks[-1])
    director.close(exchange)

    page, model = page_of(director), {"model_name": "m", "target_model_name": "m"}
    for new, old, value in [
        ("request_total", "request_total", 1),
        ("request_duration_seconds_sum", "request_duration_seconds_sum", 2.5),
        ("request_size_bytes_sum", "request_sizes_sum", len(body)),
        ("response_size_bytes_sum", "response_sizes_sum", sum(map(len, chunks))),
        ("request_input_tokens_sum", "input_tokens_sum", 40),
        ("request_output_tokens_sum", "output_tokens_sum", 5),
        ("request_cached_tokens_sum", "prompt_cached_tokens_sum", 32),
        ("request_ntpot_seconds_sum", "normalized_time_per_output_token_seconds_sum", 2.5 / 5),
        ("request_ttft_seconds_sum", "request_ttft_seconds_sum", 0.5),
        ("request_streaming_tpot_seconds_sum", "request_tpot_seconds_sum", 2 / 4),
    ]:
        assert page(f"llm_d_epp_{new}", **model, fairness_id="team", priority="0") == value
        assert page(f"inference_objective_{old}", **model) == value
    assert page("llm_d_epp_request_ttft_seconds_count", streaming="true") == 1
    assert [page("llm_d_epp_request_streaming_itl_seconds_bucket", le=le) for le in ("0.2", "0.5", "2")] == [0, 1, 2]
    assert page("llm_d_epp_request_running") == 0
    assert page("llm_d_epp_request_processing_duration_seconds_count") == 1
    assert not page.series("llm_d_epp_request_error_total")


async def test_errors_are_counted_by_the_go_pickers_codes(director):
    for headers in ({":status": "500"}, {":status": "200", "grpc-status": "13"}):
        exchange = route(director)
        director.responses.headers(exchange, headers)
        director.close(exchange)
    director.close(route(director), aborted=True)
    refuse(director, b"{")
    for endpoint in director.pool.endpoints:
        endpoint.labels = {"llm-d.ai/role": "prefill"}
    refuse(director, b'{"model": "m", "prompt": ""}')

    page = page_of(director)
    errors = {s.labels["error_code"]: s.value for s in page.series("inference_objective_request_error_total")}
    assert errors == {"BadRequest": 1, "ServiceUnavailable": 1}
    assert page("epp_model_server_errors_total", outcome="server-error", model_name="m") == 2
    assert [page("llm_d_epp_extproc_streams_total", code=code) for code in ("OK", "Canceled")] == [4, 1]
    assert (page("llm_d_epp_request_total"), page("llm_d_epp_request_duration_seconds_count")) == (3, 2)
    attempts = [page("inference_extension_scheduler_attempts_total", status=each) for each in ("success", "failure")]
    assert attempts == [3, 1]
    assert page("inference_extension_scheduler_e2e_duration_seconds_count") == 4


async def test_pool_gauges_cover_the_endpoints_with_fresh_metrics(director):
    pool = director.pool
    for endpoint, waiting, kv in zip(pool.endpoints, (2, 8), (0.25, 0.75), strict=True):
        pool.record_metrics(endpoint, ServerMetrics(waiting=waiting, kv_cache_usage=kv), 0)
    page = page_of(director)
    assert page("inference_pool_average_queue_size", name="pool") == 5
    assert page("inference_pool_average_kv_cache_utilization") == 0.5
    assert page("llm_d_epp_std_dev_queue_size") == 4.24
    assert page("inference_pool_per_pod_queue_size", model_server_pod="pod-1") == 8
    assert not page.series("llm_d_epp_average_running_requests")

    pool.expire_metrics(pool.endpoints[1])
    page = page_of(director)
    assert (page("llm_d_epp_average_queue_size"), page("inference_pool_ready_pods"), page("epp_endpoints")) == (2, 1, 2)
    assert page("llm_d_epp_flow_control_stale_endpoints", detector="utilization-detector") == 1


async def test_no_endpoint_is_ready_when_every_scrape_fails(director):
    assert page_of(director)("llm_d_epp_ready_endpoints") == 2  # Neither has a page.
    for endpoint in director.pool.endpoints:
        endpoint.scrape_error = "port 8000 answered 500"
    assert page_of(director)("llm_d_epp_ready_endpoints") == 0


async def test_a_departed_pod_leaves_no_series(director):
    def pods_named():
        return {value for s in page_of(director).samples for value in s.labels.values() if value.startswith("pod-")}

    exchanges = [route(director), route(director)]
    assert pods_named() == {"pod-0", "pod-1"}
    director.pool.replace(director.pool.endpoints[:1])
    for exchange in exchanges:
        director.close(exchange)
    assert pods_named() == {"pod-0"}


@pytest.mark.parametrize(
    ("models", "tenants", "cap"),
    [(10_000, 1, MAX_CLIENT_VALUES), (1, 10_000, MAX_CLIENT_VALUES), (100, 101, MAX_LABEL_SETS)],
)
async def test_clients_cannot_make_series_without_end(director, models, tenants, cap):
    for number in range(10_000):
        headers = {"x-llm-d-inference-fairness-id": f"tenant-{number % tenants}"}
        exchange = route(director, {"model": f"model-{number % models}", "prompt": ""}, headers=headers)
        director.responses.headers(exchange, {":status": "200"})
        director.close(exchange)
    metrics = director.context.metrics
    totals = metrics.counters["llm_d_epp_request_total"].series
    assert len(totals) == cap + 1
    assert sum(series.value for series in totals.values()) == 10_000
    assert all(len(each.series) <= 2 * (cap + 1) for each in [*metrics.counters.values(), *metrics.histograms.values()])


@pytest.mark.parametrize(("level", "lines"), [(logging.INFO, 0), (logging.DEBUG, 1)])
async def test_a_request_is_logged_once_at_debug_level_without_the_clients_words(caplog, level, lines):
    caplog.set_level(level, "epp")
    director = make_director()
    async with metrics_port(director):
        headers = dict.fromkeys(("x-request-id", "authorization", "x-llm-d-inference-fairness-id"), "secret")
        exchange = route(director, {"model": "m", "prompt": "secret"}, headers=headers)
        director.responses.headers(exchange, {":status": "200"})
        director.close(exchange)
    logged = [(record.msg, record.reference, record.status) for record in caplog.records]
    assert logged == [("request served", reference("secret"), 200)] * lines
    assert "secret" not in str([vars(record) for record in caplog.records])
