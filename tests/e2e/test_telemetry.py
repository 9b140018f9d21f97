"""Metrics, explanations and traces of requests that pass through a real Envoy."""

import json
import re

import grpc
from aiohttp import web
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from tests.harness.data import reference
from tests.harness.processes import eventually
from tests.harness.telemetry import run_command

COMPLETION = {"model": "m", "prompt": "a secret prompt"}
VLLM_PAGE = "vllm:num_requests_waiting 1\nvllm:num_requests_running 2\nvllm:kv_cache_usage_perc 0.25\n"
ADDED_BY_PROMETHEUS = {"pod"}


async def fail(request):
    return web.Response(status=500)


def queries_in(node):
    if isinstance(node, dict) and "expr" in node:
        yield node["expr"]
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from queries_in(child)


async def test_everything_that_the_go_pickers_dashboard_queries_is_served(stack):
    dashboard = json.loads(reference("upstream/grafana-dashboard.json").read_text())
    (backend,) = await stack.backends(1)
    backend.metrics = VLLM_PAGE
    picker, client = await stack.gateway(
        [backend], config="{featureGates: [flowControl], plugins: [{type: prefix-cache-scorer}]}"
    )
    assert (await client.post("/v1/completions", json=COMPLETION)).status_code == 200
    backend.handler = fail
    assert (await client.post("/v1/completions", json=COMPLETION)).status_code == 500
    unseen = COMPLETION | {"prompt": "unseen " * 100}
    assert (await client.post("/v1/completions", json=unseen, headers={"prefer": "if-available"})).status_code == 412
    await eventually(lambda: picker.metric("inference_pool_average_queue_size") == 1)

    samples, checked = picker.samples(), set()
    for query in queries_in(dashboard):
        grouped_by = {
            label.strip() for group in re.findall(r"\b(?:by|on) ?\((.*?)\)", query) for label in group.split(",")
        }
        for name, selector in re.findall(r"\b(inference_(?:pool|objective|extension)_\w+)(\{.*?\})?", query):
            wanted = grouped_by - ADDED_BY_PROMETHEUS - (set() if name.endswith("_bucket") else {"le"})
            matching = dict(re.findall(r'(\w+)="(.*?)"', selector)).items()
            series = [s.labels for s in samples if s.name == name and matching <= s.labels.items()]
            assert any(all(labels.get(label) for label in wanted) for labels in series), f"{name} in {query}"
            checked.add(name)
    assert len(checked) == 18


async def test_explain_and_status_read_a_running_picker(stack, capsys):
    backends = await stack.backends(2)
    picker, client = await stack.gateway(backends, "-v=4")
    answer = (await client.post("/v1/completions", json=COMPLETION, headers={"x-request-id": "secret-id"})).json()

    _, printed = await run_command(capsys, "explain", "secret-id", "--url", picker.metrics_url, "--json")
    decision = json.loads(printed)
    assert decision["headers"]["x-gateway-destination-endpoint"] == answer["served_by"]
    _, printed = await run_command(capsys, "status", "--url", picker.metrics_url)
    assert all(backend.address in printed for backend in backends)
    await eventually(lambda: decision["reference"] in picker.log)
    assert "secret" not in picker.log


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans, self.services = {}, set()

    async def Export(self, request, context):
        for batch in request.resource_spans:
            self.services.add(attributes_of(batch.resource)["service.name"])
            self.spans |= {span.trace_id.hex(): span for scope in batch.scope_spans for span in scope.spans}
        return trace_service_pb2.ExportTraceServiceResponse()


def attributes_of(owner):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in owner.attributes}


async def test_the_callers_trace_is_continued(stack):
    collector, server = Collector(), grpc.aio.server()
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    stack.exits.push_async_callback(server.stop, 0)
    (backend,) = await stack.backends(1)
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}", "OTEL_BSP_SCHEDULE_DELAY": "20"}
    picker, client = await stack.gateway([backend], env=env)
    unsampled, sampled, refused, caller = "a" * 32, "b" * 32, "c" * 32, "1" * 16

    async def upstream_traceparent(**headers):
        answer = await client.post("/v1/completions", json=COMPLETION, headers=headers)
        return answer.json()["headers"]["traceparent"].split("-")

    assert (await upstream_traceparent(traceparent=f"00-{unsampled}-{caller}-00"))[1::2] == [unsampled, "00"]
    upstream = await upstream_traceparent(traceparent=f"00-{sampled}-{caller}-01", tracestate="secret nonsense")
    fresh = (await upstream_traceparent(traceparent="nonsense"))[1]
    await client.post("/v1/completions", content=b"{", headers={"traceparent": f"00-{refused}-{caller}-01"})
    await eventually(lambda: len(collector.spans) >= 3)

    assert (set(collector.spans), collector.services) == ({sampled, fresh, refused}, {"epp"})
    span = collector.spans[sampled]
    assert (span.parent_span_id.hex(), ["00", sampled, span.span_id.hex(), "01"]) == (caller, upstream)
    expected = {"epp.endpoint": backend.address, "http.response.status_code": 200, "gen_ai.usage.output_tokens": 3}
    assert expected.items() <= attributes_of(span).items()
    assert collector.spans[refused].status.message == "BadRequest"
    assert "secret" not in str(collector.spans) + picker.log
