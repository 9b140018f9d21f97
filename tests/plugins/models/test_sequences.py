import asyncio

from epp.config.build import build_pipeline
from epp.config.load import load_text
from epp.plugins.models.sequences import SequenceAffinity
from epp.state.objectives import Objectives, RewriteRule
from tests.harness.inprocess import make_director, make_endpoints, open_exchange, route

LEAST_LOADED = "plugins: [{type: active-request-scorer}]"
PATH = "/v2/models/m/infer"


def body(sequence=None, **flags):
    parameters = {"sequence_id": sequence, **{f"sequence_{name}": on for name, on in flags.items()}} if sequence else {}
    return {"parameters": parameters, "inputs": [{"name": "x", "datatype": "INT32", "shape": [1], "data": [1]}]}


def send(director, sequence=None, path=PATH, **flags):
    """The request stays in flight, so the least loaded endpoint is always another one."""
    return route(director, body(sequence, **flags), path)


def pick(*args, **kwargs):
    return send(*args, **kwargs).response.endpoint.name


def rewrite(objectives, weights):
    objectives.replace_rules([RewriteRule("canary", ("m",), ("m", "m/versions/2", "n"), weights)])
    return objectives


def destination(exchange):
    return exchange.request.path, exchange.response.endpoint.name


def replica(objectives=None):
    director = make_director(LEAST_LOADED, 4, objectives)
    (plugin,) = (each for each in director.plugins.all if isinstance(each, SequenceAffinity))
    plugin.sharing = True
    return director, plugin


def test_a_sequence_stays_on_one_pod_across_a_scale_up_while_stateless_calls_spread():
    director = make_director(LEAST_LOADED, 2)
    homes = {sequence: pick(director, sequence, start=True) for sequence in (1, 2, "three", "four")}
    assert len(set(homes.values())) == 2
    director.pool.replace(make_endpoints(4))
    assert {pick(director) for _ in range(8)} == {"pod-0", "pod-1", "pod-2", "pod-3"}
    for flags in ({}, {}, {"end": True}):
        assert {sequence: pick(director, sequence, **flags) for sequence in homes} == homes


def test_an_id_is_free_after_its_end_and_belongs_to_one_model():
    director = make_director(LEAST_LOADED, 3)
    home = pick(director, 1, start=True)
    assert pick(director, 1, "/v2/models/other/infer", start=True) != home
    assert pick(director, 1, end=True) == home
    assert pick(director, 1, start=True) != home


def test_a_last_call_that_failed_can_be_sent_again():
    director = make_director(LEAST_LOADED)
    home = pick(director, 1, start=True)
    director.responses.headers(send(director, 1, end=True), {":status": "503"})
    assert pick(director, 1, end=True) == home


def test_a_sequence_follows_the_fallback_that_served_its_start():
    director = make_director(LEAST_LOADED)
    exchange = send(director, 1, start=True)
    (other,) = (endpoint for endpoint in director.pool.endpoints if endpoint is not exchange.response.endpoint)
    director.responses.headers(exchange, {":status": "200"}, served=other.address)
    assert pick(director, 1) == other.name


def test_a_silent_sequence_is_forgotten():
    clock = [0.0]
    director = make_director(LEAST_LOADED, now=lambda: clock[0])
    home = pick(director, 1, start=True)
    for clock[0] in (599, 1198):
        assert pick(director, 1) == home
    clock[0] += 601
    assert pick(director, 1) != home


def test_a_pod_that_was_unready_for_a_moment_keeps_its_sequences_and_one_that_left_does_not():
    director = make_director(LEAST_LOADED, 4)
    home = pick(director, 1, start=True)
    director.pool.replace([])
    director.pool.replace(make_endpoints(4))
    assert {pick(director, 1) for _ in range(4)} == {home}
    director.pool.replace(endpoint for endpoint in make_endpoints(4) if endpoint.name != home)
    assert len({pick(director, 1) for _ in range(4)} - {home}) == 1


async def test_a_call_that_beats_its_pin_to_another_replica_waits_for_it():
    (first, teller), (second, hearer) = replica(), replica()
    hearer.deadline = 60
    home = send(first, 1, start=True).response.endpoint.address
    second.pool.by_address[home].in_flight = 9
    exchange, waiting = open_exchange(second, body(1), PATH)
    await asyncio.sleep(0)
    assert exchange.response is None
    hearer.apply_updates(teller.take_updates(), second.pool.by_address)
    await waiting
    assert exchange.response.endpoint.address == home


async def test_a_call_in_a_sequence_that_no_replica_knows_still_reaches_a_server():
    director, plugin = replica()
    plugin.deadline = 0.01
    exchange, waiting = open_exchange(director, body(1), PATH)
    await waiting
    assert exchange.response.endpoint in director.pool.endpoints


def test_a_sequence_keeps_one_draw_of_a_rewrite_even_when_the_weights_change():
    objectives = rewrite(Objectives(), (1, 1, 1))
    director = make_director(LEAST_LOADED, 4, objectives)
    first = {sequence: destination(send(director, sequence, start=True)) for sequence in range(1, 31)}
    assert len({path for path, _ in first.values()}) == 3
    for weights in ((1, 1, 1), (1, 0, 0), (0, 1, 0), (0, 0, 1)):
        rewrite(objectives, weights)
        assert {sequence: destination(send(director, sequence)) for sequence in first} == first


async def test_replicas_agree_on_the_draw_before_and_after_they_hear_of_it():
    objectives = rewrite(Objectives(), (1, 1, 1))
    (first, teller), (second, hearer) = replica(objectives), replica(objectives)
    lone = make_director(LEAST_LOADED, 4, objectives)
    starts = {sequence: destination(send(first, sequence, start=True)) for sequence in range(1, 21)}
    assert [send(lone, sequence).request.path for sequence in starts] == [path for path, _ in starts.values()]

    rewrite(objectives, (0, 1, 0))
    hearer.deadline = 60
    later = [open_exchange(second, body(sequence), PATH) for sequence in starts]
    await asyncio.sleep(0)
    updates = teller.take_updates()
    assert all(len(update) == 2 for update in updates), "an older replica unpacks each as a digest and an address"
    hearer.apply_updates(updates, second.pool.by_address)
    await asyncio.gather(*(waiting for _, waiting in later))
    assert [destination(exchange) for exchange, _ in later] == list(starts.values())


def test_a_sequence_outlives_a_reload():
    director = make_director(LEAST_LOADED, 4)
    home = pick(director, 1, start=True)
    director.swap(build_pipeline(load_text(LEAST_LOADED), director.pool, director.context, director.pipeline))
    assert pick(director, 1) == home
