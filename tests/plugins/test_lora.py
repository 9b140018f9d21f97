from epp import ServerMetrics
from epp.testing import make_endpoint
from tests.harness.inprocess import make_director, route


def pods(count, **page):
    metrics = ServerMetrics(waiting=0, max_adapters=2, base_model="base", **page)
    return make_director(
        "plugins: [{type: lora-affinity-scorer}]", [make_endpoint(metrics=metrics) for _ in range(count)]
    )


def serve(director, model, status="200"):
    """Returns the endpoint, and its score."""
    exchange = route(director, {"model": model, "prompt": "a"})
    director.responses.headers(exchange, {":status": status})
    director.close(exchange)
    return exchange.response.endpoint, max(exchange.record.profiles["default"].totals)


def test_six_idle_adapters_settle_in_eight_slots():
    director, slots, loads = pods(4), {}, 0
    for number in range(90):
        adapter = f"adapter-{number % 6}"
        held = slots.setdefault(serve(director, adapter)[0], [])
        loads += adapter not in held
        held[:] = [*(other for other in held if other != adapter), adapter][-2:]
    assert loads == 6


def test_the_least_recently_used_adapter_makes_room():
    director = pods(1)
    assert [serve(director, name)[1] for name in "abacab"] == [0.8, 0.8, 0.9, 0.7, 0.9, 0.7]


def test_a_running_adapter_takes_a_slot():
    director = pods(1, running_adapters=frozenset({"busy"}))
    assert [serve(director, name)[1] for name in ("a", "a", "b", "a", "busy")] == [0.8, 0.9, 0.7, 0.7, 1]


def test_the_base_model_and_refused_names_take_no_slot_and_a_restart_frees_all():
    director = pods(1)
    serve(director, "a"), serve(director, "b"), serve(director, "a", "400"), serve(director, "junk", "404")
    assert [serve(director, name)[1] for name in ("base", "base", "b", "a")] == [0.8, 0.8, 0.9, 0.9]
    director.pool.note_cache_emptied(director.pool.endpoints[0])
    assert serve(director, "a")[1] == 0.8
