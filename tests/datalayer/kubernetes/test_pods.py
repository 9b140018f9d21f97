import pytest

from epp.api.errors import SetupError
from epp.datalayer.kubernetes.pods import read_pod
from tests.harness.kube import INFERENCE_KINDS, OLD_GROUP, POOL_GROUP, manifest, rule

A, B = "127.0.0.2:8000", "127.0.0.3:8000"


@pytest.mark.parametrize(
    "leave",
    [
        pytest.param(lambda ns, pod: ns.set_status(pod, "127.0.0.3", ready=False), id="not ready"),
        pytest.param(lambda ns, pod: ns.set_status(pod, None), id="no IP"),
        pytest.param(lambda ns, pod: ns.cluster.delete(pod), id="deleted"),
        pytest.param(lambda ns, pod: ns.cluster.patch(pod, {"metadata": {"labels": {"app": "x"}}}), id="relabelled"),
        pytest.param(
            lambda ns, pod: ns.cluster.delete(ns.cluster.patch(pod, {"metadata": {"finalizers": ["example.com/a"]}})),
            id="terminating",
        ),
    ],
)
async def test_a_pod_joins_and_leaves_without_disturbing_the_others(namespace, watch, leave):
    namespace.pool(8000)
    namespace.pod("a", "127.0.0.2")
    running = await watch()
    await running.serves(A)
    staying = running.pool.by_address[A]

    pod = namespace.pod("b", "127.0.0.3")
    await running.serves(A, B)
    leave(namespace, pod)
    await running.serves(A)
    assert running.pool.by_address[A] is staying


def test_a_pods_own_hostname_is_read():
    status = {"podIP": "127.0.0.2", "conditions": [{"type": "Ready", "status": "True"}]}
    assert (
        read_pod({"metadata": {"uid": "u"}, "spec": {"hostname": "a", "nodeName": "b"}, "status": status}).hostname
        == "a"
    )


async def test_only_ready_matching_pods_of_the_namespace_count(cluster, namespace, watch):
    namespace.pool(8000, labels={"app": "model", "tier": "gpu"}, appProtocol="kubernetes.io/h2c")
    labels = {"app": "model", "tier": "gpu", "llm-d.ai/role": "decode"}
    namespace.pod("a", "::1", labels)
    namespace.pod("starting", "127.0.0.3", labels, ready=False)
    namespace.pod("half-matching", "127.0.0.4")
    cluster.namespace().pod("elsewhere", "127.0.0.5", labels)
    running = await watch()
    await running.serves("[::1]:8000")
    (found,) = running.pool.endpoints
    assert (found.name, found.pod, found.namespace, found.labels) == ("a-rank-0", "a", namespace.name, labels)


async def test_new_labels_reach_the_same_endpoint(cluster, namespace, watch):
    namespace.pool(8000)
    pod = namespace.pod("a", "127.0.0.2")
    running = await watch()
    await running.serves(A)
    endpoint = running.pool.by_address[A]
    cluster.patch(pod, {"metadata": {"labels": {"llm-d.ai/role": "prefill"}}})
    await running.until(lambda: endpoint.labels.get("llm-d.ai/role") == "prefill")
    assert running.pool.endpoints == (endpoint,)


@pytest.mark.parametrize(
    ("annotations", "ranks"),
    [
        ({}, [0, 1, 2]),
        ({f"{POOL_GROUP}/active-ports": "8002, 8000"}, [0, 2]),
        ({f"{POOL_GROUP}/active-ports": "8000", "llm-d.ai/active-ports": "8001,9999,x"}, [1]),
        ({"llm-d.ai/active-ports": ""}, []),
        ({"llm-d.ai/active-ports": "none"}, []),
        ({"llm-d.ai/active-ports": "8001," + "9" * 5000}, [1]),
    ],
)
async def test_each_active_target_port_is_an_endpoint(namespace, watch, annotations, ranks):
    namespace.pool(8000, 8001, 8002)
    namespace.pod("a", "127.0.0.2", annotations=annotations)
    running = await watch()
    await running.until(lambda: running.pool.ready)
    assert [(e.name, e.port) for e in running.pool.endpoints] == [(f"a-rank-{rank}", 8000 + rank) for rank in ranks]


async def test_a_changed_pool_is_never_empty_in_between(namespace, watch):
    namespace.pool(8000)
    namespace.pod("a", "127.0.0.2")
    namespace.pod("b", "127.0.0.3", {"app": "next"})
    running = await watch()
    await running.serves(A)
    seen = set()
    running.pool.on_change.append(lambda: seen.add(tuple(running.pool.by_address)))

    namespace.pool(8000, labels={"app": "next"})
    await running.serves(B)
    namespace.pool(9000, labels={"app": "next"})
    await running.serves("127.0.0.3:9000")
    assert seen == {(B,), ("127.0.0.3:9000",)}


async def test_a_pool_is_waited_for_and_may_be_deleted(cluster, namespace, watch, caplog):
    namespace.pool(8000, name="another")
    namespace.pod("a", "127.0.0.2")
    running = await watch()
    line = f"waiting for InferencePool my-pool in namespace {namespace.name}; create it, or check --pool"
    await running.until(lambda: line in caplog.text)
    assert not running.pool.ready

    pool = namespace.pool(8000)
    await running.serves(A)
    cluster.delete(pool)
    await running.until(lambda: not running.pool.ready)
    assert (running.pool.endpoints, caplog.text.count(line)) == ((), 2)
    namespace.pool(8000)
    await running.serves(A)


async def test_a_pod_replaced_out_of_sight_is_a_new_endpoint(cluster, namespace, watch, relay):
    namespace.pool(8000)
    pod = namespace.pod("a", "127.0.0.2")
    running = await watch(through=relay)
    await running.serves(A)
    old, removed = running.pool.by_address[A], []
    running.pool.on_removed.append(removed.append)
    async with relay.cut():
        cluster.delete(pod)
        namespace.pod("a", "127.0.0.2")
    await running.until(lambda: running.pool.by_address[A] is not old)
    assert removed == [old]


async def test_the_old_group_has_its_own_pool_and_objectives(namespace, watch):
    spec = {"selector": {"app": "model"}, "targetPortNumber": 8000, "extensionRef": {"name": "epp"}}
    namespace.apply(manifest(f"{OLD_GROUP}/v1alpha2", "InferencePool", "my-pool", spec=spec))
    namespace.pool(9000)
    namespace.pod("a", "127.0.0.2")
    namespace.objective("of-the-new-pool", 1)
    spec = {"poolRef": {"group": OLD_GROUP, "name": "my-pool"}, "priority": 2}
    namespace.apply(manifest(f"{OLD_GROUP}/v1alpha2", "InferenceObjective", "ours", spec=spec))
    running = await watch(pool_group=OLD_GROUP)
    await running.serves(A)
    assert running.objectives.priorities == {"ours": 2}


async def test_a_selector_has_the_full_syntax_and_needs_only_pods(namespace, watch, caplog):
    namespace.pod("a", "127.0.0.2", {"app": "x", "gpu": ""})
    namespace.pod("canary", "127.0.0.3", {"app": "y", "gpu": "", "canary": "true"})
    namespace.pod("cpu", "127.0.0.4", {"app": "y"})
    namespace.pod("old", "127.0.0.5", {"app": "y", "gpu": "", "v": "1"})
    token = namespace.account("epp", [rule("", "pods", "list watch")])
    selector = "app in (x, y), gpu, !canary, v!=1"
    running = await watch(token, endpoint_selector=selector, endpoint_target_ports=[8000, 8001, 8000])
    await running.serves(A, "127.0.0.2:8001")
    assert caplog.messages == []


async def test_a_bad_selector_is_explained(watch):
    running = await watch(endpoint_selector="app in x", endpoint_target_ports=[8000])
    with pytest.raises(SetupError, match=r"mend the selector.*expected: '\('"):
        await running.fails()


async def test_an_unknown_pool_group_is_explained(watch):
    with pytest.raises(SetupError, match=f"--pool-group must be {POOL_GROUP} or {OLD_GROUP}"):
        await watch(pool_group="llm-d.ai")


async def test_a_missing_pool_crd_is_explained(cluster, watch):
    with cluster.without_crds(INFERENCE_KINDS[0]):
        running = await watch()
        with pytest.raises(SetupError, match=f"no inferencepools.{POOL_GROUP} CRD; install .* --endpoint-selector"):
            await running.fails()


@pytest.mark.parametrize(
    ("pool_verbs", "pod_verbs", "missing"),
    [
        ("get", "list watch", f"inferencepools.{POOL_GROUP}"),
        ("list watch", "get", "pods"),
        ("list watch", "list", "pods"),
    ],
)
async def test_a_missing_permission_is_explained(namespace, watch, pool_verbs, pod_verbs, missing):
    namespace.pool(8000)
    token = namespace.account("epp", [rule(POOL_GROUP, "inferencepools", pool_verbs), rule("", "pods", pod_verbs)])
    running = await watch(token)
    with pytest.raises(
        SetupError, match=f"Role in namespace {namespace.name} that allows list and watch on {missing} "
    ):
        await running.fails()
