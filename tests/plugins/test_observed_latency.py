import pytest

from epp.plugins.clusters.latency import LatencyObservationScorer
from epp.plugins.clusters.observer import Curve, LatencyObserver, Point
from epp.testing import make_endpoint, make_plugin, make_request
from tests.harness.inprocess import make_director, route

RAMP = [Point(0.1 * (n + 1), n) for n in range(21)]
"""Its 10th, 25th and 50th percentiles are 0.3 s, 0.6 s at 5 in flight, and 1.1 s at 10."""


def observe(observer, endpoint, points):
    for point in points:
        observer.observe(endpoint, point)
    return endpoint


def test_the_curve_has_a_floor_from_the_start_and_loses_its_loaded_points_with_age():
    clock = [0.0]
    observer = make_plugin(LatencyObserver, now=lambda: clock[0])
    assert observer.curve(observe(observer, make_endpoint(), RAMP[:9])) is None
    curve = observer.curve(endpoint := observe(observer, make_endpoint(), RAMP))
    assert [curve.floor, *curve.low, *curve.typical] == pytest.approx([0.3, 0.6, 5, 1.1, 10])
    clock[0] = 181
    assert observer.curve(endpoint) == Curve(pytest.approx(0.3))


def test_the_floor_is_the_long_runs_and_forgets_slow_periods_first():
    clock, endpoint = [0.0], make_endpoint()
    observer = make_plugin(LatencyObserver, {"bucketHistorySize": 2}, now=lambda: clock[0])
    for seconds in (0.2, 5, 3, 4, 9):
        observe(observer, endpoint, [Point(seconds, 1)] * 100)
        clock[0] += 60
    assert (observer.curve(endpoint).floor, observer.curve(endpoint).typical) == (0.2, (9, 1))


@pytest.mark.parametrize(
    ("parameters", "scores"),
    [
        ({}, [1, 1 - 0.12 / 1.8, 1 - 0.5 / 1.8, 0]),  # 0.3, 0.42, 0.8 and 2.1 s.
        ({"minInflightGap": 6}, [1, 0.9, 0.65, 0]),  # One straight line.
        ({"roundTTFTStep": 1}, [1, 1, 0.5, 0]),
    ],
)
def test_scores_follow_the_curve_at_the_present_load(parameters, scores):
    scorer = make_plugin(LatencyObservationScorer, parameters)
    endpoints = [observe(scorer.observer, make_endpoint(in_flight=load), RAMP) for load in (0, 2, 7, 20)]
    assert scorer.score(make_request(), endpoints) == pytest.approx(scores)


def test_an_unmeasured_endpoint_is_tried_now_and_then():
    scorer, request = make_plugin(LatencyObservationScorer), make_request()
    assert scorer.score(request, [make_endpoint(), make_endpoint()]) == [1, 1]
    endpoints = [observe(scorer.observer, make_endpoint(), RAMP), make_endpoint()]
    assert 70 < sum(scorer.score(request, endpoints)[1] for _ in range(1000)) < 130


def test_only_first_chunks_of_good_streams_are_timed():
    clock, endpoint = [0.0], make_endpoint(in_flight=4)
    config = "plugins: [{type: latency-observer-producer-hub, parameters: {minRequests: 1}}]"
    director = make_director(config, [endpoint], now=lambda: clock[0])
    for stream, status, seconds in ((False, "200", 0.1), (True, "500", 0.1), (True, "200", 2)):
        exchange = route(director, {"prompt": "a", "stream": stream})
        director.responses.headers(exchange, {":status": status, "content-type": "text/event-stream"})
        clock[0] += seconds
        director.responses.chunk(exchange, b"data: {}\n\n", False)
        director.close(exchange)
    (observer,) = (plugin for plugin in director.plugins.all if isinstance(plugin, LatencyObserver))
    assert observer.curve(endpoint).typical == pytest.approx((2, 4))
