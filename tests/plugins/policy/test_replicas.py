"""Replicas keep the same books, so several route as well as one."""

import msgspec
import pytest

from epp.datalayer.peers.load import PeerLoad
from epp.experimental import NotNow
from epp.plugins import peer_requests
from epp.plugins.policy.admission import AdaptiveAdmission
from epp.plugins.policy.speeds import Work
from epp.simulation.baselines import named_config
from epp.simulation.replay import replay
from epp.testing import make_request
from tests.harness.policy import STREAM, Rig, completion, kv, too_many_agents

SESSION = "a long session " * 2000


class Pair:
    """`ours` hears from `theirs`, through the wire format."""

    def __init__(self, **options):
        self.ours, self.theirs = Rig(**options), Rig(**options)
        self.load = PeerLoad(self.ours.director.pool)
        for rig in (self.ours, self.theirs):
            for pod in rig.pods:
                rig.scrape(pod, kv(0))
            for plugin in rig.director.plugins.shared:
                plugin.sharing = True

    def exchange(self, keep=lambda update: True):
        ours, theirs = self.ours.director, self.theirs.director
        for sender, receiver in zip(theirs.plugins.shared, ours.plugins.shared, strict=True):
            updates = msgspec.msgpack.decode(msgspec.msgpack.encode(sender.take_updates()))
            receiver.apply_updates(list(filter(keep, updates)), ours.pool.by_address)
        self.load.record("theirs", PeerLoad(theirs.pool).own(), self.ours.now)
        self.load.settle(self.ours.now)

    def wait(self, seconds):
        for _ in range(seconds):
            self.ours.now = self.theirs.now = self.ours.now + 1
            self.load.settle(self.ours.now)
            for plugin in self.ours.director.plugins.shared:
                plugin.take_updates()


def books(rig):
    ledger, mirror = rig.model.fleet.ledgers[rig.pods[0]], rig.model.mirrors.mirror(rig.pods[0])
    limits = [booking.token_limit for booking in ledger.bookings]
    return ledger.context_tokens, max(0, ledger.free_at - rig.now), limits, mirror.running, mirror.idle_tokens


def test_a_request_is_on_every_replicas_books_from_start_to_end():
    pair = Pair(config="plugins: [{type: adaptive-admission, parameters: {tpot: 40ms}}, {type: marginal-cost-scorer}]")
    exchange = pair.theirs.send(completion(400, SESSION), pair.theirs.pods[0])
    pair.exchange()
    assert books(pair.ours) == books(pair.theirs)
    assert all(books(pair.ours)[:4])
    for _ in range(5):
        pair.wait(1)
        pair.exchange()
    assert books(pair.ours) == books(pair.theirs)
    pair.theirs.answer(exchange, output=640)
    pair.exchange()
    assert books(pair.ours) == books(pair.theirs) == (0, 0, [], 0, pytest.approx(7900 + 640, abs=64))


def test_another_replicas_slo_is_protected_from_a_request_that_has_none():
    pair = Pair(endpoints=1, config="plugins: [{type: adaptive-admission}, {type: marginal-cost-scorer}]")
    ours = pair.ours
    for _ in range(5):
        ours.model.fleet.speeds.observe(ours.pods[0], Work(1), 0.015, ours.now)
    ours.answer(ours.send(completion()), output=100)
    pair.theirs.send(completion(40) | {"headers": {"x-llm-d-slo-tpot-ms": "25"}})
    pair.exchange()
    long = make_request(completion(30_000)["body"])
    long.received_at = ours.now
    with pytest.raises(NotNow):
        ours.plugin(AdaptiveAdmission).filter(long, ours.pods)


def test_an_accepted_prompt_displaces_others_on_every_replica():
    pair = Pair()
    theirs, pod = pair.theirs, pair.theirs.pods[0]
    theirs.answer(theirs.send(completion(100_000), pod))
    exchange = theirs.send(completion(100_000), pod)
    theirs.director.responses.headers(exchange, STREAM)
    theirs.director.responses.chunk(exchange, b"data: {}\n\n", False)
    pair.exchange()
    assert books(pair.ours)[4] == books(theirs)[4] == pytest.approx(60_000, abs=100)


def test_reuse_is_learned_from_sessions_whose_other_turns_went_to_another_replica():
    pair = Pair()
    for number in range(10):
        pair.theirs.answer(pair.theirs.send(completion(40, f"{number} {SESSION}")))
        pair.exchange()
        pair.ours.answer(pair.ours.send(completion(40, f"{number} {SESSION}")))
    assert pair.ours.model.fleet.reuse.chances[0] > 0.9


def test_a_dead_replicas_requests_are_given_up_and_its_prompts_stay():
    pair = Pair()
    pair.theirs.send(completion(400, SESSION), pair.theirs.pods[0])
    pair.exchange()
    pair.wait(2)
    assert books(pair.ours)[3]
    pair.wait(3)
    assert books(pair.ours) == (0, 0, [], 0, pytest.approx(7900, abs=64))


def test_prompts_from_a_release_that_tells_no_ends_do_not_pile_up():
    pair = Pair()
    for _ in range(300):
        pair.theirs.answer(pair.theirs.send(completion(64), pair.theirs.pods[0]))
    pair.exchange(keep=lambda update: isinstance(update[1], bytes))
    assert books(pair.ours)[3] == 64 * peer_requests.MOST_UNCOUNTED
    pair.wait(2)
    assert books(pair.ours)[3:] == (0, 64 * 300)


def test_an_absurd_request_does_not_cost_the_news_of_others():
    pair = Pair()
    pair.theirs.send(completion(400, n=10**9), pair.theirs.pods[1])
    pair.theirs.send(completion(400), pair.theirs.pods[0])
    pair.exchange()
    assert books(pair.ours) == books(pair.theirs)


def test_three_replicas_keep_the_caches_from_thrashing_as_one_does():
    scenario = too_many_agents(turns=40, replicas=3)
    assert replay(scenario, named_config("adaptive")).seconds < 0.7 * replay(scenario, named_config("default")).seconds
