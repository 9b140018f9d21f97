"""What the scraper learns from the real servers."""

import asyncio

import httpx
import pytest

from epp.api.endpoint import Endpoint, ModelInfo, TensorSpec
from tests.harness.processes import eventually
from tests.harness.scraping import scraping
from tests.harness.servers import MLServer, TorchServe, Triton

pytestmark = pytest.mark.servers


def endpoint_of(server, port=None, **labels):
    return Endpoint(name=server.name, host=server.host, port=port or server.port, labels=labels)


async def test_engines_signatures_and_batching(servers):
    endpoints = torchserve, mlserver, triton, _ = [endpoint_of(s, s.grpc_port, **s.labels) for s in servers.all]
    async with scraping(endpoints):
        await eventually(lambda: all(endpoint.models and endpoint.metrics for endpoint in endpoints))
    assert [endpoint.engine for endpoint in endpoints] == ["torchserve", "mlserver", "triton", "triton"]
    assert torchserve.models == {"linear": ModelInfo(versions=frozenset({"1.0"}), batch_size=8, batch_window=0.05)}
    assert mlserver.models == {
        "echo": ModelInfo(),
        "plain": ModelInfo(),
        "rows": ModelInfo(versions=frozenset({"v2"}), inputs=(TensorSpec("x", "FP32", (-1, 2)),)),
    }
    inputs = (
        TensorSpec("PROMPT", "BYTES", (-1, 1)),
        TensorSpec("RESPONSE_LIMIT", "INT32", (-1, 1)),
        TensorSpec("SEED", "INT32", (-1, 1), optional=True),
    )
    assert triton.models["text"] == ModelInfo(versions=frozenset("1"), inputs=inputs, batch_size=4, batch_window=0.2)
    assert triton.models["counter"].batch_size == 0


async def test_with_no_way_to_the_metrics_page_the_api_names_the_engine(servers):
    endpoints = [endpoint_of(servers.triton), endpoint_of(servers.mlserver)]
    async with scraping(endpoints):
        await eventually(lambda: all(endpoint.models and endpoint.engine for endpoint in endpoints))
        assert [(endpoint.engine, endpoint.metrics) for endpoint in endpoints] == [("triton", None), ("mlserver", None)]


@pytest.mark.parametrize(
    ("name", "model", "inputs", "figure"),
    [
        ("torchserve", "linear", {"x": ("FP32", [2000, 3], [1] * 6000)}, "waiting"),
        ("triton", "text", {"PROMPT": ("BYTES", [1, 1], ["a"]), "RESPONSE_LIMIT": ("INT32", [1, 1], [1])}, "waiting"),
        ("mlserver", "rows", {"x": ("FP32", [1, 2], [1, 2])}, "running"),
    ],
)
async def test_load_that_came_round_the_picker_is_seen(servers, name, model, inputs, figure):
    server = getattr(servers, name)
    endpoint = endpoint_of(server, **server.labels)
    body = {"inputs": [{"name": n, "datatype": t, "shape": s, "data": d} for n, (t, s, d) in inputs.items()]}
    source = "{type: metrics-data-source, parameters: {interval: 20ms}}"
    async with scraping([endpoint], source) as scraper, httpx.AsyncClient(timeout=60) as client:
        readings = [0]
        scraper.pool.on_change.append(lambda: readings.append(getattr(endpoint.metrics, figure, 0) or 0))

        async def seen_under_load():
            url = f"{server.url}/v2/models/{model}/infer"
            for response in await asyncio.gather(*(client.post(url, json=body) for _ in range(35))):
                response.raise_for_status()
            return max(readings) >= 2

        await eventually(seen_under_load)
        await eventually(lambda: getattr(endpoint.metrics, figure) == 0)


async def test_default_ports_need_no_labels_and_torchserve_takes_its_key(tmp_path):
    with (
        TorchServe(
            tmp_path, "127.0.9.1", 8080, grpc_port=7070, management_port=8081, metrics_port=8082, tokens=True
        ) as a,
        MLServer(tmp_path, "127.0.9.2", 8080, grpc_port=8081, metrics_port=8082) as b,
        Triton(tmp_path, "127.0.9.3", 8000, grpc_port=8001, metrics_port=8002) as c,
    ):
        endpoints = [endpoint_of(s.wait_ready(), port) for s in (a, b, c) for port in (s.port, s.grpc_port)]
        source = f"{{type: metrics-data-source, parameters: {{tokenFile: {a.key_file}}}}}"
        async with scraping(endpoints, source):
            await eventually(lambda: all(endpoint.models and endpoint.metrics for endpoint in endpoints))
        assert [(endpoint.engine, sorted(endpoint.models)) for endpoint in endpoints] == [
            *[("torchserve", ["linear"])] * 2,
            *[("mlserver", ["echo", "plain", "rows"])] * 2,
            *[("triton", ["text"])] * 2,
        ]

        keyless = endpoint_of(a)
        async with scraping([keyless]) as scraper:
            await eventually(lambda: keyless.engine and scraper.poller.poll_errors["models-data-source",].value)
        assert (keyless.engine, keyless.models) == ("torchserve", None)
