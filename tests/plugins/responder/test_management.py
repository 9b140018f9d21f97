"""Loads and unloads."""

import gzip

import pytest

from epp.api.limits import Limits
from tests.plugins.responder.pods import torchserve, triton, vllm

LOAD, UNLOAD = "/v2/repository/models/m/load", "/v2/repository/models/m/unload"
LOAD_ADAPTER, UNLOAD_ADAPTER, ADAPTER = "/v1/load_lora_adapter", "/v1/unload_lora_adapter", {"lora_name": "sql"}
INFER = {"inputs": []}


async def test_a_load_reaches_the_pods_with_the_files_and_an_unload_the_holders(start_pool):
    pool, pods = await start_pool(triton(files="m"), triton("m"), triton("other"), vllm("base"), torchserve("t"))
    assert await pool.call(UNLOAD, {}) == (200, "")
    assert [pod.posts() for pod in pods] == [[], [UNLOAD], [], [], []]
    assert (await pool.call("/v2/models/m/infer", INFER))[0] == 404
    assert await pool.call(UNLOAD, {}) == (200, "")

    assert await pool.call(LOAD, {}) == (200, "")
    assert [pod.posts() for pod in pods] == [[LOAD], [UNLOAD, LOAD], [], [], []]
    assert {await pool.call("/v2/models/m/infer", INFER) for _ in range(30)} == {"pod-0", "pod-1"}


async def test_a_model_that_no_pod_knows(start_pool):
    pool, _ = await start_pool(triton(), triton())
    assert await pool.call(UNLOAD, {}) == (404, "model 'm' is not loaded on any endpoint")
    cause = "failed to poll from model repository (on pod-0, pod-1)"
    assert await pool.call(LOAD, {}) == (400, f"loading 'm' failed on 2 of 2 endpoints: {cause}")


async def test_a_holder_that_cannot_be_unloaded_is_named(start_pool):
    pool, pods = await start_pool(triton("m"), torchserve("m"), triton("m"), triton(), parameters={"timeout": "2s"})
    pods[2].hangs = pods[3].hangs = True
    status, message = await pool.call(UNLOAD, {})
    assert (status, pods[0].models) == (502, [])
    assert "failed on 2 of 3 endpoints" in message
    assert "management API (on pod-1); no answer in time (on pod-2)" in message


async def test_an_adapter_load_says_where_it_failed_and_can_be_sent_again(start_pool):
    other_engine = {"engine": "llamacpp", "models": ["base"]}
    pool, pods = await start_pool(vllm("base", files=["sql"]), vllm("base"), other_engine, triton())
    failure = "loading 'sql' failed on 1 of 2 endpoints: No adapter found for sql (on pod-1)"
    assert await pool.call(LOAD_ADAPTER, ADAPTER) == (502, failure)
    assert {await pool.call("/v1/completions", {"model": "sql", "prompt": ""}) for _ in range(10)} == {"pod-0"}

    pods[1].files.add("sql")
    assert await pool.call(LOAD_ADAPTER, ADAPTER) == (200, "Success: LoRA adapter 'sql' added successfully.")
    assert (await pool.call(UNLOAD_ADAPTER, ADAPTER))[0] == 200
    assert [pod.posts().count(UNLOAD_ADAPTER) for pod in pods] == [1, 1, 0, 0]
    assert (await pool.call(UNLOAD_ADAPTER, ADAPTER))[0] == 404
    assert (await pool.call(LOAD_ADAPTER, {"name": "sql"}))[0] == 400


@pytest.mark.parametrize("path", [LOAD, UNLOAD, UNLOAD.replace("/m/", "/missing/")])
async def test_a_refused_client_changes_nothing_and_learns_nothing(start_pool, path):
    pool, pods = await start_pool(triton("m", key="k"), triton(key="k"))
    assert await pool.call(path, {}, key="wrong") == (401, {"error": "Unauthorized"})
    assert [pod.posts() for pod in pods] == [[], []]


async def test_a_route_under_another_prefix_is_not_carried_out(start_pool):
    pool, pods = await start_pool(triton("m"))
    assert await pool.call(f"/v1/chat{UNLOAD}", {}) == "pod-0"
    assert pods[0].calls == []


async def test_the_switch_refuses_every_spelling_and_nothing_else(start_pool):
    pool, pods = await start_pool(triton("m", "load"), limits=Limits(model_management=False))
    for path in (
        *(LOAD, f"{UNLOAD}/", "/a//v2/repository/r/models/m/%75nload?x", LOAD_ADAPTER, f"{UNLOAD_ADAPTER}%0A"),
        *("/load_lora_adapter", "/models/load", "/adapters", "/inference.GRPCInferenceService/RepositoryModelLoad"),
        "/inference.model_repository.ModelRepositoryService/RepositoryModelUnload",
    ):
        assert (await pool.call(path, {}))[0] == 403, path
    assert (await pool.call("/adapters/sql", method="DELETE"))[0] == 403
    assert pods[0].calls == []
    assert await pool.call("/v2/models/load/infer", INFER) == "pod-0"
    assert (await pool.call("/v2/repository/index", {}))[0] == 200


async def test_pods_outside_the_gateways_subset_are_not_called(start_pool):
    pool, pods = await start_pool(triton("m"), triton("m"))
    assert await pool.call(UNLOAD, {}, subset={pool.director.pool.endpoints[1].address}) == (200, "")
    assert (pods[0].calls, pods[1].models) == ([], [])


async def test_servers_that_have_no_index_all_get_the_call(start_pool):
    pool, pods = await start_pool(*[{"engine": "kserve", "models": [], "files": "m", "listed": False}] * 2)
    assert await pool.call(LOAD, {}) == (200, "")
    assert [pod.models for pod in pods] == [["m"], ["m"]]


async def test_a_compressed_call_is_read_unless_it_inflates_far(start_pool):
    pool, pods = await start_pool(triton(files="m"))
    zipped = {"content-encoding": "gzip"}
    assert (await pool.call(LOAD, gzip.compress(b" " * (2 << 20)), **zipped))[0] == 413
    assert (await pool.call(LOAD, gzip.compress(b"{}"), **zipped), pods[0].models) == ((200, ""), ["m"])
