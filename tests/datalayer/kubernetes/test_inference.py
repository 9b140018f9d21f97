import contextlib
import copy

from tests.harness.kube import INFERENCE_KINDS, LLM_D_GROUP, OLD_GROUP, POOL_GROUP, inference_crd, manifest, rule
from tests.harness.processes import eventually


async def test_both_groups_are_loaded_before_the_pool_is_ready(namespace, watch):
    namespace.pool(8000)
    namespace.objective("new", 10)
    namespace.objective("old", -1, OLD_GROUP)
    namespace.objective("of-another-pool", 5, pool="another")
    namespace.rewrite("new", "chat", {"v1": 90, "v2": 10})
    namespace.rewrite("old", None, {"base": 1}, OLD_GROUP)
    running, when_ready = await watch(), []
    running.pool.on_change.append(
        lambda: when_ready.append((running.objectives.priorities, running.targets("chat"), running.targets("x")))
    )
    await running.serves()
    assert when_ready[0] == ({"new": 10, "old": -1}, {"v1": 90, "v2": 10}, {"base": 1})


async def test_objectives_follow_changes_and_the_newer_group_wins_a_name(cluster, namespace, watch):
    running = await watch()

    async def becomes(priorities):
        await running.until(lambda: running.objectives.priorities == priorities, str(priorities))

    namespace.objective("batch", -1, OLD_GROUP)
    await becomes({"batch": -1})
    newer = namespace.objective("batch", -2, LLM_D_GROUP)
    await becomes({"batch": -2})
    cluster.delete(newer)
    await becomes({"batch": -1})
    namespace.objective("batch", -1, OLD_GROUP, pool="another")
    await becomes({})


async def test_a_rewrite_that_cannot_be_used_spoils_no_other(namespace, watch, caplog):
    namespace.pool(8000)
    namespace.rewrite("a-broken", "chat", {"": 1})
    namespace.rewrite("b-sound", "chat", {"v1": 1})
    running = await watch()
    await running.serves()
    assert running.targets("chat") == {"v1": 1}
    assert "ignoring inferencemodelrewrites.llm-d.ai/a-broken: spec.rules.0.targets.0.modelRewrite" in caplog.text


async def test_crds_may_be_absent_and_come_and_go(cluster, namespace, watch, relay, caplog):
    namespace.pool(8000)
    kinds = [kind for kind in INFERENCE_KINDS if kind[0].startswith(LLM_D_GROUP)]
    namespace.objective("old", 1, OLD_GROUP)
    with cluster.without_crds(*kinds):
        running = await watch(through=relay)
        await running.serves()
        assert running.objectives.priorities == {"old": 1}
    namespace.objective("new", 2)
    namespace.rewrite("new", "chat", {"v2": 1})
    await running.until(lambda: running.objectives.priorities == {"old": 1, "new": 2} and running.targets("chat"))
    assert caplog.text.count("inferenceobjectives.llm-d.ai is not installed") == 1

    with contextlib.ExitStack() as exits:
        async with relay.cut():  # So that no event tells of the objects' end.
            exits.enter_context(cluster.without_crds(kinds[1]))
        await running.until(lambda: not running.targets("chat"))


async def test_a_role_written_for_the_old_group_alone_is_enough(namespace, watch, caplog):
    namespace.pool(8000)
    namespace.objective("old", 1, OLD_GROUP)
    rules = [
        rule("", "pods", "list watch"),
        rule(POOL_GROUP, "inferencepools", "list watch"),
        rule(OLD_GROUP, "inferenceobjectives inferencemodelrewrites", "list watch"),
    ]
    running = await watch(namespace.account("epp", rules))
    await running.serves()
    assert running.objectives.priorities == {"old": 1}
    assert caplog.text.count("allows list and watch on inferenceobjectives.llm-d.ai") == 1


async def test_a_file_takes_the_place_of_the_clusters_objects(namespace, watch, tmp_path, caplog):
    namespace.pool(8000)
    namespace.objective("stored", 1)
    path = tmp_path / "objectives.yaml"
    path.write_text(
        "{kind: InferenceObjective, metadata: {name: ours}, spec: {priority: 2, poolRef: {name: my-pool}}}\n---\n"
        "{kind: InferenceObjective, metadata: {name: theirs}, spec: {priority: 3, poolRef: {name: another}}}"
    )
    running = await watch(objectives_file=path)
    await running.serves()
    assert running.objectives.priorities == {"ours": 2}
    assert [record.names for record in caplog.records if "another pool" in record.msg] == [["theirs"]]


async def test_v1_objectives_name_their_pools_or_select_them_by_label(cluster, namespace, watch):
    kind = (f"{LLM_D_GROUP}/v1alpha2", "InferenceObjective")
    crd = copy.deepcopy(inference_crd(*kind))
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    crd["spec"]["versions"][0]["storage"] = False
    crd["spec"]["versions"].insert(0, {"name": "v1", "served": True, "storage": True, "schema": schema})
    specs = {
        "named": {"poolRefs": [{"name": "another"}, {"name": "my-pool"}]},
        "named-elsewhere": {"poolRefs": [{"name": "another"}]},
        "everywhere": {"poolSelector": {}},
        "gold": {"poolSelector": {"matchExpressions": [{"key": "tier", "operator": "In", "values": ["gold"]}]}},
        "nowhere": {},
    }
    pool = namespace.pool(8000)
    namespace.objective("named", -5, OLD_GROUP)
    with cluster.without_crds(kind):
        cluster.install_crds(crd)
        try:
            for name, spec in specs.items():
                namespace.apply(manifest("llm-d.ai/v1", "InferenceObjective", name, spec={"priority": 7, **spec}))
            namespace.objective("older", 1)
            running = await watch()
            await running.serves()
            assert running.objectives.priorities == {"named": 7, "everywhere": 7, "older": 1}
            cluster.patch(pool, {"metadata": {"labels": {"tier": "gold"}}})
            await running.until(lambda: "gold" in running.objectives.priorities)
        finally:
            cluster.delete(crd)
            await eventually(lambda: cluster.get(crd) is None, "the CRD to go")
