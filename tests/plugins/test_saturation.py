import pytest

from epp import ServerMetrics
from epp.plugins.saturation import ConcurrencyDetector, ProbabilisticAdmitter, UtilizationDetector
from epp.testing import make_endpoint, make_plugin, make_request
from tests.harness.inprocess import make_director, route


def scraped(waiting=None, kv=None, running=None, **fields):
    return make_endpoint(metrics=ServerMetrics(waiting=waiting, kv_cache_usage=kv, running=running), **fields)


def test_utilization_is_the_mean_of_each_endpoints_larger_ratio():
    endpoints = [scraped(waiting=2, kv=0.1), scraped(waiting=1, kv=0.6), scraped(waiting=10, kv=0.8)]
    assert make_plugin(UtilizationDetector).saturation(endpoints) == pytest.approx((0.4 + 0.75 + 2.0) / 3)


def test_requests_booked_since_the_scrape_count_as_queued():
    endpoint = scraped(waiting=1, in_flight=30)
    endpoint.in_flight += 4
    assert make_plugin(UtilizationDetector).saturation([endpoint]) == 1


@pytest.mark.parametrize(("in_flight", "expected"), [(0, 0), (5, 0.05), (100, 1)])
def test_without_a_queue_to_read_the_in_flight_count_decides(in_flight, expected):
    detector = make_plugin(UtilizationDetector)
    assert detector.saturation([make_endpoint(in_flight=in_flight)]) == expected
    assert detector.saturation([scraped(running=in_flight, in_flight=in_flight)]) == expected


def test_a_large_server_does_not_turn_saturated_by_going_stale():
    detector, endpoint = make_plugin(UtilizationDetector), scraped(waiting=0, running=245, in_flight=245)
    detector.on_scraped(endpoint)
    assert detector.saturation([endpoint]) == 0
    endpoint.metrics = None
    assert detector.saturation([endpoint]) == 245 / 250


@pytest.mark.parametrize(("parameters", "expected"), [({}, 2), ({"metricsStalenessThreshold": "200ms"}, 0.12)])
def test_a_second_old_scrape_is_trusted_unless_the_config_says_otherwise(parameters, expected):
    detector = make_plugin(UtilizationDetector, parameters, now=lambda: 11)
    assert detector.saturation([scraped(waiting=10, in_flight=12, scraped_at=10)]) == expected


def test_the_utilization_filter_keeps_endpoints_within_the_headroom_or_else_all():
    detector = make_plugin(UtilizationDetector, {"queueDepthThreshold": 10, "headroom": 0.5})
    within, over, unscraped = scraped(waiting=14), scraped(waiting=15), make_endpoint(in_flight=20)
    assert detector.filter(make_request(), [within, over, unscraped]) == [within, unscraped]
    assert detector.filter(make_request(), [over]) == [over]


def test_concurrency_is_the_total_over_the_pools_limit():
    endpoints = [make_endpoint(in_flight=count) for count in (10, 3, 2)]
    assert make_plugin(ConcurrencyDetector, {"maxConcurrency": 10}).saturation(endpoints) == 0.5


@pytest.mark.parametrize(("headroom", "limit"), [(0, 100), (0.1, 110), (0.15, 115)])
def test_the_concurrency_filter_may_keep_nothing(headroom, limit):
    detector = make_plugin(ConcurrencyDetector, {"headroom": headroom})
    under, at = make_endpoint(in_flight=limit - 1), make_endpoint(in_flight=limit)
    assert detector.filter(make_request(), [under, at]) == [under]
    assert detector.filter(make_request(), [at]) == []


@pytest.mark.parametrize(("mode", "expected"), [("requests", 0.25), ("tokens", 0.41), ("hybrid", (0.8 + 0.25) / 2)])
def test_concurrency_modes(mode, expected):
    director = make_director(f"""
        plugins:
        - type: active-request-scorer
        - type: concurrency-detector
          parameters: {{concurrencyMode: {mode}, maxConcurrency: 4, maxTokenConcurrency: 100}}
        flowControl: {{saturationDetector: {{pluginRef: concurrency-detector}}}}
        schedulingProfiles: [{{name: default, plugins: [{{pluginRef: active-request-scorer}}]}}]
    """)
    route(director, {"model": "m", "prompt": [1] * 80})
    route(director, {"model": "m", "prompt": [2] * 2})
    assert director.admission.saturation() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("priority", "kv", "refused"), [(-1, 0, 0), (-1, 0.2, 300 * 0.25**5), (-1, 0.256, 1), (0, 1, 0)]
)
def test_the_admitter_refuses_sheddable_requests_by_a_power_of_saturation(priority, kv, refused):
    admitter, request, endpoints = make_plugin(ProbabilisticAdmitter), make_request(), [scraped(waiting=0, kv=kv)]
    request.priority = priority
    share = sum(not admitter.admit(request, endpoints) for _ in range(5000)) / 5000
    assert share == pytest.approx(refused, abs=0.02 if 0 < refused < 1 else 0)
