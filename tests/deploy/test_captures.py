"""The stand-in controller, against the Envoy config that the real ones made from the same objects."""

import json

import pytest

from tests.harness import data
from tests.harness.chart import Release
from tests.harness.gateways import Translation
from tests.harness.kube import manifest

CAPTURES = data.reference("captures/gateways")
# Everything else is compared. These are labels, logs, and how Envoy comes by its routes and endpoints.
IGNORED = {
    "metadata",
    "access_log",
    "rds",
    "route_config",
    "eds_cluster_config",
    "load_assignment",
    "dns_lookup_family",
}
KEYS = manifest("v1", "Secret", "api-keys", stringData={"[redacted]": "[redacted]"})


def essentials(node):
    if isinstance(node, list):
        return [essentials(item) for item in node]
    if not isinstance(node, dict):
        return node
    unset = [("typed_per_filter_config", {}), ("common_lb_config", {}), ("type", "EDS"), ("type", "STRICT_DNS")]
    return {key: essentials(value) for key, value in node.items() if key not in IGNORED and (key, value) not in unset}


def routing(route_config):
    return route_config["ignore_port_in_host_matching"], {
        tuple(host["domains"]): [essentials(route) | {"name": None} for route in host["routes"]]
        for host in route_config["virtual_hosts"]
    }


def healthy(assignment):
    members = [member for locality in assignment["endpoints"] for member in locality["lb_endpoints"]]
    return {
        tuple(member["endpoint"]["address"]["socket_address"].values()): member["health_status"] == "HEALTHY"
        for member in members
    }


def both(name, edit=lambda objects: objects):
    real = json.loads((CAPTURES / f"{name}.json").read_text())
    objects = edit(Release((CAPTURES / f"{name}.yaml").read_text()).objects)
    hosts = [] if "no-pods" in name else ["10.77.1.11", "10.77.1.12", "10.77.1.13"]
    (listener,) = real["listeners"]
    (manager,) = listener["default_filter_chain"]["filters"]
    # Envoy AI Gateway copies a session header for its own logs.
    chain = manager["typed_config"]["http_filters"]
    chain[:] = [item for item in chain if item["name"] != "envoy.filters.http.header_to_metadata"]
    return real, listener, manager, Translation([*objects, KEYS], [9002], hosts)


@pytest.mark.parametrize(
    "name", sorted({path.stem for path in CAPTURES.glob("*.json")} - {"ai-gateway-aigatewayroute"})
)
def test_the_stand_in_makes_what_the_controllers_made(name):
    real, listener, manager, ours = both(name)
    assert ours.buffer_limit == listener["per_connection_buffer_limit_bytes"]
    assert essentials(ours.connection_manager) == essentials(manager)
    assert routing(ours.connection_manager["typed_config"]["route_config"]) == routing(*real["routes"])
    clusters = {cluster["name"]: cluster for cluster in real["clusters"] if cluster["name"] != "ai-gateway-extproc-uds"}
    assert essentials(ours.clusters) == essentials(clusters)
    for assignment in real["endpoints"]:
        if name.startswith("envoy-gateway") and "/rule/" in assignment["cluster_name"]:
            assert healthy(ours.clusters[assignment["cluster_name"]]["load_assignment"]) == healthy(assignment)


def test_an_ai_gateway_route_calls_the_picker_as_a_plain_route_does():
    """Its other filters call a processor of that gateway's own, which the stand-in does not have."""

    def as_plain_route(objects):
        return [item | {"kind": "HTTPRoute"} if item["kind"] == "AIGatewayRoute" else item for item in objects]

    def pickers(manager):
        return [item for item in manager["typed_config"]["http_filters"] if "/endpointpicker/" in item["name"]]

    _, _, manager, ours = both("ai-gateway-aigatewayroute", as_plain_route)
    assert len(pickers(manager)) == 1
    assert pickers(ours.connection_manager) == pickers(manager)
