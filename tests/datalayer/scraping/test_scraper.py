import asyncio
import contextlib
import ssl
import time
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import pytest
from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from epp.api.endpoint import Endpoint, ModelInfo, TensorSpec
from epp.api.errors import SetupError
from epp.api.limits import Limits
from epp.datalayer.scraping import catalog, pacing
from epp.datalayer.scraping.ports import MANAGEMENT_PORT_LABEL, METRICS_PORT_LABEL
from tests.harness.processes import eventually, free_port
from tests.harness.scraping import scraping
from tests.harness.sites import errors, hang, vllm, waiting_is

ENGINE = "llm-d.ai/engine-type"
INDEX = "/v2/repository/index"
QUICK_LISTS = "{type: metrics-data-source, parameters: {modelListInterval: 10ms}}"
TRITON_PAGE = "nv_inference_pending_request_count 6\n"


async def test_follows_the_page_and_the_pool(site):
    first, second = await site({"/metrics": vllm(1)}), await site({"/metrics": vllm(2)})
    old, new = first.endpoint(), second.endpoint()
    async with scraping([old]) as scraper:
        await waiting_is(old, 1)
        first.pages["/metrics"] = vllm(5)
        await waiting_is(old, 5)
        scraper.pool.replace([new])
        await second.is_read("/metrics", 5)
        before = first.hits.total()
        await second.is_read("/metrics", 5)
        assert (first.hits.total(), new.engine, new.metrics.waiting, new.models) == (before, "vllm", 2, None)


async def test_hung_pages_go_stale_and_hold_up_no_other(site):
    healthy = await site({"/metrics": vllm(1)})
    stuck = [await site({"/metrics": vllm(2)}) for _ in range(110)]  # More than aiohttp's usual connection limit.
    endpoints = [each.endpoint() for each in stuck]
    async with scraping([healthy.endpoint(), *endpoints], staleness=0.3, interval=0.05) as scraper:
        await eventually(lambda: all(endpoint.scraped_at for endpoint in endpoints))
        for each in stuck:
            each.pages["/metrics"] = hang
        await eventually(lambda: not any(endpoint.metrics for endpoint in endpoints))
        before = max(each.hits["/metrics"] for each in stuck)
        await healthy.is_read("/metrics", 20)
        assert max(each.hits["/metrics"] for each in stuck) < before + 10
        gauges = scraper.context.metrics.gauges
        assert next(iter(gauges["epp_stale_endpoints"].readers[0]()))[1] >= 110
        assert dict(gauges["epp_scrape_age_seconds"].readers[0]())[endpoints[0].address,] > 0.3


async def endless(request):
    response = web.StreamResponse()
    await response.prepare(request)
    with contextlib.suppress(ConnectionError):
        while True:
            await response.write(vllm(9).encode() * 100)
            await asyncio.sleep(0)
    return response


def raw(answer):
    async def handler(request):
        request.transport.write(answer)
        request.transport.close()
        await hang(request)

    return handler


@pytest.mark.parametrize(
    "rubbish",
    [
        "<html>Hello</html>",
        "",
        "vllm:num_requests_waiting NaN\n",
        vllm(9) + "#" * 50_000,
        endless,
        hang,
        raw(b"\x00\xff not HTTP\r\n\r\n"),
        raw(b"HTTP/1.1 500 Oops\r\ncontent-length: 28\r\n\r\n" + vllm(9).encode()),
        raw(b"HTTP/1.1 200 OK\r\ncontent-length: 900\r\n\r\n" + vllm(9).encode()),
        raw(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\nzz\r\n"),
    ],
    ids=["html", "empty", "nan", "large", "endless", "hang", "not-http", "500", "cut-short", "bad-chunk"],
)
async def test_rubbish_is_counted_and_never_used_and_the_pod_recovers(site, monkeypatch, caplog, rubbish):
    server = await site({"/metrics": vllm(1)})
    endpoint, seen = server.endpoint(), set()
    async with scraping([endpoint], staleness=0.2, context={"limits": Limits(metrics_page_bytes=40_000)}) as scraper:
        scraper.pool.on_change.append(lambda: seen.add(endpoint.metrics and endpoint.metrics.waiting))
        await waiting_is(endpoint, 1)
        with monkeypatch.context() as patch:
            patch.setattr("epp.datalayer.scraping.client.READ_SECONDS", 0.2)
            server.pages["/metrics"] = rubbish
            await eventually(lambda: errors(scraper) >= 2 and endpoint.metrics is None)
        server.pages["/metrics"] = vllm(2)
        await waiting_is(endpoint, 2)
    assert seen == {1, None, 2}
    (warning,) = (
        record for record in caplog.records if record.message.startswith("cannot read") and record.levelno > 20
    )
    assert not hasattr(warning, "stack")  # A known kind of failure, and no crash.


async def test_a_redirect_is_not_followed(site):
    elsewhere = await site({"/metrics": vllm(1)})

    async def redirect(_):
        raise web.HTTPFound(f"http://127.0.0.1:{elsewhere.port}/metrics")

    endpoint = (await site({"/metrics": redirect})).endpoint()
    async with scraping([endpoint]) as scraper:
        await eventually(lambda: errors(scraper))
    assert (endpoint.scraped_at, elsewhere.hits.total()) == (None, 0)


async def test_a_pod_with_no_page_is_asked_ever_more_rarely_and_is_no_error(site):
    bare, busy = await site({}), await site({"/metrics": vllm(1)})
    async with scraping([bare.endpoint(), busy.endpoint()]) as scraper:
        await busy.is_read("/metrics", 100)
    assert 1 <= bare.hits["/metrics"] <= 14 and 1 <= bare.hits[INDEX] <= 14
    assert errors(scraper) == errors(scraper, "models-data-source") == 0


async def test_the_label_wins_over_the_page_and_can_change(site):
    endpoint = (await site({"/metrics": vllm(1) + "sglang:num_queue_reqs 2\n"})).endpoint(**{ENGINE: "sglang"})
    async with scraping([endpoint]):
        await waiting_is(endpoint, 2)
        endpoint.labels = {}
        await waiting_is(endpoint, 1)
        assert endpoint.engine == "vllm"


async def test_trtllm_serve_is_found_on_its_own_path(site):
    server = await site({"/metrics": [{"iter": 1}], "/prometheus/metrics": "trtllm_num_requests_waiting 3\n"})
    endpoint = server.endpoint()
    async with scraping([endpoint]):
        await server.is_read("/prometheus/metrics", 5)
        assert (endpoint.engine, endpoint.metrics.waiting, server.hits["/metrics"]) == ("trtllm-serve", 3, 1)


async def test_a_configured_engine_is_told_by_its_series(site):
    endpoint = (await site({"/metrics": "my_queue 4\n"})).endpoint()
    extractor = (
        "{type: core-metrics-extractor, parameters: {engineConfigs: [{name: mine, queuedRequestsSpec: my_queue}]}}"
    )
    async with scraping([endpoint], extractor):
        await waiting_is(endpoint, 4)
        assert endpoint.engine == "mine"


async def test_the_port_comes_from_the_label_then_the_flag_then_the_source(site):
    own, source, flag, label = [await site({"/stats": vllm(number)}) for number in range(4)]
    plugin = f"{{type: metrics-data-source, parameters: {{port: {source.port}, path: stats}}}}"
    labels = {METRICS_PORT_LABEL: str(label.port)}
    for expected, endpoint, port in (
        (1, own.endpoint(), 0),
        (2, own.endpoint(), flag.port),
        (3, own.endpoint(**labels), flag.port),
    ):
        async with scraping([endpoint], plugin, port=port):
            await waiting_is(endpoint, expected)


@pytest.mark.parametrize("labels", [{}, {ENGINE: "triton"}])
async def test_default_ports_are_tried_only_beside_a_default_api_port(site, labels):
    host = "127.0.9.4"
    usual, moved = await site({}, host, 8000), await site({}, host)
    metrics = await site({"/metrics": TRITON_PAGE}, host, 8002)
    async with scraping([moved.endpoint(**labels)]):
        await moved.is_read("/metrics", 3)
    assert metrics.hits.total() == 0
    async with scraping([endpoint := usual.endpoint(**labels)]):
        await waiting_is(endpoint, 6)


async def test_a_data_parallel_neighbour_on_tritons_metrics_port_is_not_mistaken_for_the_pod(site):
    rank_0, rank_2 = await site({}, "127.0.9.5", 8000), await site({"/metrics": vllm(9)}, "127.0.9.5", 8002)
    async with scraping([endpoint := rank_0.endpoint()]):
        await rank_2.is_read("/metrics", 2)
    assert (endpoint.scraped_at, endpoint.engine) == (None, "")


async def test_without_defaults_nothing_is_read(site):
    server = await site({"/metrics": vllm(1), "/v1/models": {"data": []}})
    source = "{type: models-data-source, parameters: {interval: 10ms}}"
    async with scraping([server.endpoint()], source, inject_defaults=False):
        await server.is_read("/v1/models", 5)
    assert set(server.hits) == {"/v1/models"}


async def test_each_pod_has_its_own_token(site, tmp_path):
    async def guarded(request):
        known = request.headers.get("authorization") == "Bearer sesame"
        return web.Response(text=vllm(1)) if known else web.Response(status=401)

    endpoint = (await site({"/metrics": guarded})).endpoint()
    source = f"{{type: metrics-data-source, parameters: {{tokenFile: '{tmp_path}/{{pod}}'}}}}"
    async with scraping([endpoint], source) as scraper:
        await eventually(lambda: errors(scraper))
        (tmp_path / endpoint.name).write_bytes(b"\xef\xbb\xbfsesame\r\n")
        await waiting_is(endpoint, 1)


@pytest.mark.parametrize(
    ("parameters", "flags", "cause"),
    [
        ("tokenFile: /no/such/file", {}, "tokenFile"),
        ("scheme: https, caCertPath: /no/such/file", {}, "caCertPath"),
        ("", {"cpu_budget": 0}, "--scrape-cpu-budget"),
        ("", {"port": 70_000}, "--model-server-metrics-port"),
    ],
)
async def test_mistakes_stop_start_up(parameters, flags, cause):
    with pytest.raises(SetupError, match=cause):
        async with scraping([], f"{{type: metrics-data-source, parameters: {{{parameters}}}}}", **flags):
            pass


async def test_tls(site, tmp_path):
    server, client, stranger = (certificate(tmp_path, name) for name in ("server", "client", "stranger"))
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=client)
    tls.load_cert_chain(server)
    tls.verify_mode = ssl.CERT_REQUIRED
    secure = await site({"/metrics": vllm(1)}, tls=tls)

    async def is_read(parameters, **flags):
        source = f"{{type: metrics-data-source, parameters: {{scheme: https, {parameters}}}}}"
        async with scraping([endpoint := secure.endpoint()], source, **flags) as scraper:
            await eventually(lambda: endpoint.scraped_at or errors(scraper))
        return endpoint.scraped_at is not None

    assert await is_read(f"clientCertPath: {client}")
    assert await is_read(f"clientCertPath: {client}, caCertPath: {server}")
    assert not await is_read(f"caCertPath: {server}")
    assert not await is_read(f"clientCertPath: {client}, caCertPath: {stranger}")
    assert not await is_read(f"clientCertPath: {client}", insecure_skip_verify=False)


def certificate(folder, name):
    """A self-signed certificate for 127.0.0.1, and its key, in one file."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name.from_rfc4514_string(f"CN={name}")
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), False)
    path = folder / f"{name}.pem"
    path.write_bytes(
        builder.sign(key, hashes.SHA256()).public_bytes(Encoding.PEM)
        + key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    )
    return path


async def test_only_a_pod_that_cannot_be_reached_goes_through_the_api_server_and_gently(site):
    near = await site({"/metrics": vllm(1)})
    far = Endpoint(name="far", host="127.0.0.1", port=free_port())
    calls = []

    async def proxy(endpoint, method, scheme, port, path, body, max_bytes):
        calls.append(((endpoint, method, scheme, port, path, body), time.monotonic()))
        return 200, vllm(7).encode()

    async with scraping([near.endpoint(), far], proxy=proxy):
        await waiting_is(far, 7)
        pages = await eventually(lambda: len(found := [c for c in calls if c[0][4] == "/metrics"]) > 1 and found)
    assert {call[0] for call, _ in calls} == {far}
    assert pages[0][0] == (far, "GET", "http", far.port, "/metrics", None)
    assert pages[1][1] - pages[0][1] > 0.9


async def test_the_budget_sets_the_pace_and_says_when_it_is_too_slow(site, monkeypatch, caplog):
    monkeypatch.setattr(pacing.CpuMeter, "cost", 0.001)
    sites = [await site({"/metrics": vllm(1)}) for _ in range(4)]
    started = time.monotonic()
    async with scraping([each.endpoint() for each in sites], cpu_budget=0.02, staleness=0.1):
        await sites[0].is_read("/metrics", 4)
    assert time.monotonic() - started >= 3 * 0.001 * 4 / 0.02
    assert caplog.text.count("raise --scrape-cpu-budget") == 1


def ready(name, version="1", state="READY"):
    return {"name": name, "version": version, "state": state}


async def test_the_repository_index_is_followed_and_an_unreadable_one_is_forgotten(site):
    index = [ready("a"), ready("a", "2"), ready("a", "3", "UNAVAILABLE"), ready("b", state="LOADING"), {"name": "c"}]
    server = await site({"/metrics": TRITON_PAGE, INDEX: index})
    endpoint = server.endpoint()
    async with scraping([endpoint], QUICK_LISTS):
        await eventually(lambda: endpoint.models)
        assert (endpoint.models, endpoint.loading_models) == ({"a": ModelInfo(versions=frozenset("12"))}, {"b"})
        server.pages[INDEX] = [ready("b")]
        await eventually(lambda: set(endpoint.models) == {"b"} and not endpoint.loading_models)
        for rubbish in ("[" * 100_000, {"error": "no"}, [{"name": 1}], None):
            server.pages[INDEX] = rubbish
            await eventually(lambda: endpoint.models is None)
            server.pages[INDEX] = []
            await eventually(lambda: endpoint.models == {})


async def test_details_are_read_once_in_a_while_and_a_few_at_a_time(site, monkeypatch):
    names = [f"m{number}" for number in range(40)]
    metadata = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, 2]}]}
    batching = {"preferred_batch_size": [8, 4], "max_queue_delay_microseconds": 2500}
    config = {"max_batch_size": 16, "dynamic_batching": batching, "input": [{"name": "x", "optional": True}]}
    pages = {f"/v2/models/{name}": metadata for name in names[20:]} | {"/v2/models/m39/config": config}
    server = await site(pages | {"/metrics": TRITON_PAGE, INDEX: [ready(name) for name in names]})
    endpoint = server.endpoint()
    monkeypatch.setattr(catalog, "DETAIL_SECONDS", 600)
    async with scraping([endpoint], QUICK_LISTS):
        # The twenty whose metadata is missing do not keep the others waiting.
        await eventually(lambda: sum(bool(info.inputs) for info in (endpoint.models or {}).values()) == 20)
        await server.is_read(INDEX, 3)
    inputs = (TensorSpec("x", "FP32", (-1, 2), optional=True),)
    assert endpoint.models["m39"] == ModelInfo(
        versions=frozenset("1"), inputs=inputs, batch_size=4, batch_window=0.0025
    )
    assert (len(endpoint.models), server.hits["/v2/models/m39"]) == (40, 1)


async def test_a_model_that_is_loaded_again_does_not_get_its_old_signature_back(site, monkeypatch):
    def taking(name):
        return {"inputs": [{"name": name, "datatype": "FP32", "shape": [1]}]}

    server = await site({"/metrics": TRITON_PAGE, INDEX: [ready("m")], "/v2/models/m": taking("old")})
    endpoint = server.endpoint()
    monkeypatch.setattr(catalog, "DETAIL_SECONDS", 600)
    async with scraping([endpoint], QUICK_LISTS) as scraper:
        await eventually(lambda: endpoint.models and endpoint.models["m"].inputs)
        server.pages["/v2/models/m"] = taking("new")
        scraper.pool.report_models(endpoint, {"m": ModelInfo()}, frozenset())
        assert (await eventually(lambda: endpoint.models["m"].inputs))[0].name == "new"


async def test_another_engine_that_takes_over_a_torchserves_address_is_read(site):
    server = await site({"/metrics": 'ts_inference_requests_total{model_name="m"} 1\n'})
    endpoint = server.endpoint()
    async with scraping([endpoint]):
        await eventually(lambda: endpoint.engine == "torchserve")
        server.pages["/metrics"] = vllm(4)
        await waiting_is(endpoint, 4)
    assert endpoint.engine == "vllm"


async def test_torchserves_queue_and_workers_come_from_every_page_of_its_management_api(site):
    def version(number, status, pending):
        queue = {"pendingRequests": pending}
        return {"modelVersion": number, "minWorkers": 1, "workers": [{"status": status}], "jobQueueStatus": queue}

    async def listing(request):
        start = int(request.query["next_page_token"])
        return web.json_response({"models": [{"modelName": f"m{n}"} for n in range(start, min(start + 100, 102))]})

    management = await site(
        {
            "/models": listing,
            "/models/m0/all": [version("1.0", "READY", 2), version("2.0", "UNLOADING", 1)],
            "/models/m101/all": [version("1.0", "UNLOADING", 4)],
        }
    )
    endpoint = (await site({})).endpoint(**{MANAGEMENT_PORT_LABEL: str(management.port)})
    async with scraping([endpoint]):
        await waiting_is(endpoint, 7)
    assert (endpoint.engine, endpoint.models) == ("torchserve", {"m0": ModelInfo(versions=frozenset({"1.0"}))})
    assert endpoint.loading_models == {"m0", "m101"}


async def test_a_custom_metric_does_not_cost_torchserve_its_queue(site):
    version = {"workers": [{"status": "READY"}], "jobQueueStatus": {"pendingRequests": 3}}
    management = await site({"/models": {"models": [{"modelName": "m"}]}, "/models/m/all": [version]})
    server = await site({"/metrics": 'CPUUtilization{Level="Host"} 40\n'})
    endpoint = server.endpoint(**{MANAGEMENT_PORT_LABEL: str(management.port)})
    configs = "[{name: torchserve, customMetrics: [{attributeKey: cpu, metricSpec: CPUUtilization}]}]"
    async with scraping([endpoint], f"{{type: core-metrics-extractor, parameters: {{engineConfigs: {configs}}}}}"):
        await waiting_is(endpoint, 3)
        await server.is_read("/metrics", 1)
        assert (endpoint.metrics.waiting, endpoint.metrics.extra) == (3, {"cpu": 40})


async def test_a_vllm_list_is_read_with_or_without_the_models_source(site):
    server = await site(
        {"/metrics": vllm(1), "/v1/models": {"data": [{"id": "base"}, {"id": "lora", "parent": "base"}]}}
    )
    endpoint = server.endpoint()
    async with scraping([endpoint]):
        assert set(await eventually(lambda: endpoint.models)) == {"base", "lora"}
    async with scraping([endpoint := server.endpoint()], "{type: models-data-source}", "{type: models-data-extractor}"):
        assert set(await eventually(lambda: endpoint.models)) == {"base", "lora"}


async def test_a_quiet_pod_is_read_less_often_than_one_with_a_queue_unless_the_interval_was_chosen(site):
    quiet, queued = await site({"/metrics": vllm(0)}), await site({"/metrics": vllm(5)})
    async with scraping([quiet.endpoint(), queued.endpoint()]):
        await queued.is_read("/metrics", 60)
        assert quiet.hits["/metrics"] < queued.hits["/metrics"] / 2
        quiet.pages["/metrics"] = vllm(1)
        await quiet.is_read("/metrics", 30)
    quiet.pages["/metrics"] = vllm(0)
    quiet.hits.clear(), queued.hits.clear()
    async with scraping([quiet.endpoint(), queued.endpoint()], steady=True):
        await queued.is_read("/metrics", 60)
        assert quiet.hits["/metrics"] > queued.hits["/metrics"] / 2
