"""Types of the Go picker whose work shows only outside the process."""

import json

import grpc

from tests.harness import envoy
from tests.harness.generation import VLLM, GenerateRequest, GenerateResponse
from tests.harness.processes import eventually, free_port
from tests.harness.valkey import Valkey

REPORTER = """
plugins:
- {type: vllmgrpc-parser}
- {type: prefix-cache-scorer}
- type: request-attribute-reporter
  parameters:
    attributes:
    - {key: {name: cost}, expression: usage.prompt_tokens + 2.0 * usage.completion_tokens}
"""


def logging_gateway(stack, picker, wiring, addresses):
    """An Envoy, and a function that gives the cost in each line of its access log."""
    port = free_port()
    path = stack.folder / f"access-{port}.log"
    config = envoy.bootstrap(port, [picker.port], wiring, addresses)
    line = {"text_format_source": {"inline_string": "%DYNAMIC_METADATA(envoy.lb:cost)%\n"}}
    log = envoy.typed("file", "access_loggers.file.v3.FileAccessLog", path=str(path), log_format=line)
    config["static_resources"]["listeners"][0]["filter_chains"][0]["filters"][0]["typed_config"]["access_log"] = [log]
    gateway = envoy.Envoy(stack.folder, config, port, "--file-flush-interval-msec", "20")
    return stack.exits.enter_context(gateway), lambda: path.read_text().split()


async def test_envoys_access_log_has_the_reported_cost(stack):
    (backend,) = await stack.backends(1)
    backend.release.set()
    picker = stack.picker("--response-bodies=false", backends=[backend], config=REPORTER)
    for wiring in (envoy.Wiring(), envoy.ENVOY_GATEWAY):
        gateway, costs = logging_gateway(stack, picker, wiring, [backend.address])
        client = await stack.client(gateway)
        for headers in ({}, {"x-hold": "stream"}):
            await client.post("/v1/completions", json={"model": "m", "prompt": "hi"}, headers=headers)
        await eventually(lambda costs=costs: len(costs()) == 2, "the access log")
        assert costs() == ["13", "13"]


async def vllm_server(stack):
    async def generate(request, context):
        yield GenerateResponse(chunk={"token_ids": [port]})
        yield GenerateResponse(complete={"prompt_tokens": len(request.tokenized.input_ids), "completion_tokens": 1})

    handler = grpc.unary_stream_rpc_method_handler(
        generate, GenerateRequest.FromString, GenerateResponse.SerializeToString
    )
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler(VLLM, {"Generate": handler})])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    stack.exits.push_async_callback(server.stop, None)
    return f"127.0.0.1:{port}"


async def test_a_grpc_client_is_routed_by_its_tokens_and_its_usage_is_reported(stack):
    addresses = [await vllm_server(stack) for _ in range(3)]
    picker = stack.picker(f"--endpoints={','.join(addresses)}", config=REPORTER)
    for wiring in (envoy.Wiring(), envoy.ENVOY_GATEWAY):
        gateway, costs = logging_gateway(stack, picker, wiring, addresses)
        channel = await stack.exits.enter_async_context(grpc.aio.insecure_channel(gateway.address))
        generate = channel.unary_stream(
            f"/{VLLM}/Generate", GenerateRequest.SerializeToString, GenerateResponse.FromString
        )
        served_by = set()
        for length in range(200, 208):
            first, _ = [answer async for answer in generate(GenerateRequest(tokenized={"input_ids": range(length)}))]
            served_by.update(first.chunk.token_ids)
        assert len(served_by) == 1
        await eventually(lambda costs=costs: len(costs()) == 8, "the access log")
        assert costs() == [str(length + 2) for length in range(200, 208)]
        assert await generate(GenerateRequest()).code() == grpc.StatusCode.INVALID_ARGUMENT


async def test_redis_syncer_shares_through_our_own_store(stack, tmp_path):
    (tmp_path / "password").write_text("p@ss/word\n")
    store = stack.exits.enter_context(Valkey(tmp_path, "--requirepass", "p@ss/word"))
    backends = await stack.backends(1)

    def start(data_layer, **password):
        parameters = {"address": f"127.0.0.1:{store.port}", "db": 2, "stateTTL": "2s", **password}
        config = {"plugins": [{"type": "redis-syncer", "name": "s", "parameters": parameters}], "dataLayer": data_layer}
        return stack.picker(backends=backends, config=json.dumps(config), env={"SECRET": "p@ss/word"})

    first = start({"crossReplica": {"syncerPluginRef": "s", "syncInterval": "1s"}}, passwordEnv="SECRET")
    second = start({"crossReplicaSyncerPluginRef": "s"}, passwordFile=str(tmp_path / "password"))
    await eventually(lambda: first.metric("epp_peers") == second.metric("epp_peers") == 1, "the replicas to meet")
    assert first.log.count("has no effect") == 2


SCREENER = """
plugins:
- type: disaggregatedset-rollout-screener
  parameters:
    scope: {labelSelector: set=a}
    revisionGating: {mode: sum, requiredRoles: [prefill, decode], revisionLabelKey: revision, roleLabelKey: role}
"""


async def test_the_rollout_screener_counts_pods_of_another_pool(stack, namespace):
    (backend,) = await stack.backends(1)
    labels = {"set": "a", "revision": "one"}
    namespace.pool(backend.port, labels={"role": "decode"})
    namespace.pod("decode", "127.0.0.1", labels | {"role": "decode"})
    picker = stack.picker("--pool=my-pool", *namespace.flags(), config=SCREENER)
    client = await stack.client(stack.envoy(picker))
    assert (await client.post("/v1/completions", json={"prompt": "hi"})).status_code == 503
    namespace.pod("prefill", "127.0.0.3", labels | {"role": "prefill"})
    await eventually(lambda: picker.metric("llm_d_epp_disaggregatedset_revision_gating_share", revision="one") == 1)
    answer = await client.post("/v1/completions", json={"prompt": "hi"})
    assert (answer.status_code, answer.headers["x-llm-d-disagg-revision"]) == (200, "one")
