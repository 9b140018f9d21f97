"""Lists, readiness and health, for the whole pool."""

import asyncio
import json
import tracemalloc

from epp.plugins.responder import calls, survey
from tests.harness.inprocess import make_director, make_endpoints
from tests.plugins.responder.pods import Pool, torchserve, triton, vllm

INDEX = "/v2/repository/index"


def names(answer):
    status, listing = answer
    assert status == 200
    return [card["id"] for card in listing["data"]]


async def test_the_model_list_has_each_model_once_and_base_models_first(start_pool):
    pool, _ = await start_pool(vllm("base", "a"), vllm("base", "b", listed=False), triton("t"), vllm("other-base"))
    assert names(await pool.call("/v1/models")) == ["base", "other-base", "a", "b"]


async def test_a_client_learns_only_of_the_pods_that_take_its_key(start_pool):
    pool, pods = await start_pool(
        vllm("base", key="one"), vllm("secret-base", key="two"), torchserve("s", key="two"), triton()
    )
    assert names(await pool.call("/v1/models", key="one")) == ["base"]
    assert await pool.call("/v1/models", key="wrong") == (401, {"error": "Unauthorized"})
    assert await pool.call(INDEX, {}, key="wrong") == (200, [])
    assert await pool.call(INDEX, {}, key="two") == (200, [{"name": "s", "state": "READY"}])
    assert {headers["authorization"] for *_, headers in pods[0].calls} == {"Bearer one", "Bearer wrong", "Bearer two"}


async def test_a_refused_client_cannot_tell_a_held_model_from_a_missing_one(start_pool):
    pool, _ = await start_pool(torchserve("held", key="k"), torchserve("held", key="k"))
    assert (
        await pool.call("/v2/models/held") == await pool.call("/v2/models/missing") == (400, {"error": "Unauthorized"})
    )
    # These go on to a pod, which refuses them itself.
    assert {await pool.call(f"/v2/models/{name}/ready") for name in ("held", "missing")} <= {"pod-0", "pod-1"}
    assert await pool.call("/v2/models/held/ready", key="k") == (200, {"name": "held", "ready": True})
    assert await pool.call("/v2/models/missing/ready", key="k") == (404, {"name": "missing", "ready": False})
    assert (await pool.call("/v2/models/held", key="k"))[1]["name"] == "held"


async def test_the_answer_has_the_cors_headers_on_which_the_pods_agree(start_pool):
    allowing = {"Access-Control-Allow-Origin": "*", "Set-Cookie": "pod=1"}
    pool, pods = await start_pool(*[vllm("base", key="k", headers=allowing)] * 2, triton())
    await pool.call("/v1/models", key="k")
    assert pool.headers == {"content-type": "application/json", "access-control-allow-origin": "*"}
    pods[1].headers = None
    await pool.call("/v1/models", key="k")
    assert pool.headers == {"content-type": "application/json"}
    assert ((await pool.call("/v1/models"))[0], pool.headers["www-authenticate"]) == (401, "Bearer")


async def test_the_pods_get_the_clients_query(start_pool):
    pool, pods = await start_pool(vllm("base"))
    assert names(await pool.call("/v1/models?key=a%2Fb")) == ["base"]
    assert [path for _, path, _ in pods[0].calls] == ["/v1/models?key=a%2Fb"]


async def test_the_index_has_the_best_state_of_each_model(start_pool):
    pool, _ = await start_pool(triton(files="ab"), triton("a"), vllm("base"))
    ready = {"name": "a", "version": "1", "state": "READY"}
    assert await pool.call(INDEX, {}) == (200, [ready, {"name": "b"}])
    assert await pool.call(INDEX, {"ready": True}) == (200, [ready])
    assert (await pool.call(INDEX, {"ready": "perhaps"}))[0] == 400


async def test_the_pool_is_ready_while_any_pod_is(start_pool):
    pool, pods = await start_pool(*[triton()] * 5)
    for pod in pods[:4]:
        pod.ready = False
    pods[0].hangs = True
    assert await pool.call("/v2/health/ready") == (200, {"ready": True})
    pods[0].hangs = pods[4].ready = False
    assert await pool.call("/v2/health/ready") in [pod.name for pod in pods]


async def test_a_hung_pod_leaves_a_list_of_the_others(start_pool):
    pool, pods = await start_pool(vllm("base"), vllm("hung-base"), parameters={"timeout": "2s"})
    pods[1].hangs = True
    assert names(await pool.call("/v1/models")) == ["base"]


async def test_few_pods_of_a_large_pool_are_asked(start_pool):
    pool, pods = await start_pool(*[vllm("base")] * 30, vllm("base", "a"))
    assert names(await pool.call("/v1/models")) == ["base", "a"]
    assert sum(len(pod.calls) for pod in pods) == 5

    pool, pods = await start_pool(*[vllm("base", key="k", listed=False)] * 120)
    assert (await pool.call("/v1/models")).startswith("pod-")
    assert sum(len(pod.calls) for pod in pods) < 100


async def test_a_flood_of_lists_starts_only_a_few_calls_in_each_round_of_the_loop(monkeypatch):
    pool, starts = Pool(make_director(endpoints=make_endpoints(40))), [0]

    async def call(caller, endpoint, *_):
        starts[-1] += 1
        return calls.Reply(endpoint, 200, b'{"data": [{"id": "base"}]}')

    monkeypatch.setattr(calls._RestCaller, "call", call)
    flood = asyncio.gather(*(pool.call("/v1/models") for _ in range(10)))
    while not flood.done():
        starts.append(0)
        await asyncio.sleep(0)
    assert [names(answer) for answer in flood.result()] == [["base"]] * 10
    assert sum(starts) == 400 and max(starts) <= survey.STARTS_A_ROUND


async def test_the_lists_of_a_large_pool_are_not_all_held_and_merge_alike_in_any_order(monkeypatch):
    async def call(caller, endpoint, *_):
        cards = [{"id": "base", "root": endpoint.name, "note": "a" * 100_000}, {"id": endpoint.name}]
        return calls.Reply(endpoint, 200, json.dumps({"data": cards}).encode())

    monkeypatch.setattr(calls._RestCaller, "call", call)
    pods = make_endpoints(60)
    forwards, backwards = (Pool(make_director(endpoints=each)) for each in (pods, pods[::-1]))
    answer = await forwards.call("/v1/models")
    tracemalloc.start()
    try:
        assert await backwards.call("/v1/models") == answer
        assert tracemalloc.get_traced_memory()[1] < 20 * 100_000
    finally:
        tracemalloc.stop()
    assert (answer[1]["data"][0]["root"], len(names(answer))) == ("pod-0", 61)


async def test_only_the_configured_prefix_is_answered(start_pool):
    pool, pods = await start_pool(vllm("base"), parameters={"pathPrefix": "/team"})
    assert await pool.call("/team/chat/v1/models") == await pool.call("/v1/models") == "pod-0"
    assert pods[0].calls == []
    assert names(await pool.call("/team/v1/models")) == ["base"]


async def test_it_can_be_turned_off(start_pool):
    pool, pods = await start_pool(triton("a"), parameters={"enabled": False})
    assert await pool.call(INDEX, {}) == await pool.call("/v2/repository/models/a/unload", {}) == "pod-0"
    assert pods[0].calls == []
