import time

import pytest

from epp.api.errors import SetupError
from epp.datalayer.kubernetes import election
from tests.harness.kube import manifest, rule


@pytest.fixture
def campaign(watch, monkeypatch):
    monkeypatch.setattr(election, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(election, "STANDBY_SECONDS", 0.05)
    monkeypatch.setenv("POD_NAME", "my-epp-7d9f8b6c5-x2x4z")
    settings = {"endpoint_selector": "app=model", "endpoint_target_ports": [8000], "ha_enable_leader_election": True}
    return lambda *token, **more: watch(*token, **settings, **more)


def lease(namespace, **fields):
    return manifest("coordination.k8s.io/v1", "Lease", f"epp-{namespace.name}-my-epp.llm-d.ai", **fields)


def record(namespace):
    return namespace.cluster.get(lease(namespace), namespace.name)["spec"]


def leaders(replicas):
    return [replica for replica in replicas if replica.discovery.is_leader()]


async def test_one_of_several_leads_and_hands_over_when_it_goes(namespace, campaign):
    rules = [rule("", "pods", "list watch"), rule("coordination.k8s.io", "leases", "get create update")]
    token = namespace.account("epp", rules)
    replicas = [await campaign(token) for _ in range(3)]
    (first,) = await replicas[0].until(lambda: leaders(replicas))
    before = record(namespace)
    await first.until(lambda: record(namespace)["renewTime"] > before["renewTime"])
    assert leaders(replicas) == [first]
    assert (before["leaseDurationSeconds"], before["leaseTransitions"]) == (15, 0)

    first.discovery.resign()
    (second,) = await first.until(lambda: not first.discovery.is_leader() and leaders(replicas))
    assert record(namespace)["leaseTransitions"] == 1
    assert record(namespace)["holderIdentity"] != before["holderIdentity"]

    (third,) = set(replicas) - {first, second}
    for replica in (third, second):
        await replica.__aexit__()
    assert not record(namespace).get("holderIdentity")


async def test_a_dead_holder_is_waited_out_by_our_own_clock(namespace, campaign):
    spec = {"holderIdentity": "dead", "leaseDurationSeconds": 1, "renewTime": "2001-01-01T00:00:00.000000Z"}
    namespace.apply(lease(namespace, spec=spec))
    running, started = await campaign(), time.monotonic()
    await running.until(running.discovery.is_leader)
    assert time.monotonic() - started >= 1


async def test_a_leader_that_is_cut_off_leads_until_it_learns_of_another(namespace, campaign, relay):
    running = await campaign(through=relay)
    await running.until(running.discovery.is_leader)
    async with relay.cut():
        attempts = relay.accepted
        await running.until(lambda: relay.accepted > attempts + 10)
        assert running.discovery.is_leader()
        namespace.apply(lease(namespace, spec={"holderIdentity": "another", "leaseDurationSeconds": 600}))
    await running.until(lambda: not running.discovery.is_leader())
    await running.__aexit__()
    assert record(namespace)["holderIdentity"] == "another"


async def test_a_missing_permission_is_explained(namespace, campaign):
    running = await campaign(namespace.account("epp", [rule("", "pods", "list watch")]))
    with pytest.raises(SetupError, match=r"allows get, create and update on leases\.coordination\.k8s\.io"):
        await running.fails()


async def test_the_lease_and_its_times_can_be_set_and_a_deadline_makes_a_leader_step_down(namespace, campaign, relay):
    times = {"ha_lease_duration": 39.5, "ha_renew_deadline": 1.0, "ha_retry_period": 0.02}
    leader = await campaign(through=relay, ha_lease_name="ours", **times)
    await leader.until(leader.discovery.is_leader)
    held = namespace.cluster.get(manifest("coordination.k8s.io/v1", "Lease", "ours"), namespace.name)
    assert held["spec"]["leaseDurationSeconds"] == 40
    async with relay.cut():
        await leader.until(lambda: not leader.discovery.is_leader())
    await leader.until(leader.discovery.is_leader)


@pytest.mark.parametrize("times", [{"ha_renew_deadline": 16}, {"ha_retry_period": 15}])
async def test_times_that_would_lose_the_lease_are_refused(campaign, times):
    with pytest.raises(SetupError, match="must grow in that order"):
        await campaign(**times)
