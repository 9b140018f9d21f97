"""A stand-in for the controllers of Envoy Gateway 1.9 and Envoy AI Gateway 1.1, which need a whole cluster.

It turns Kubernetes objects into the Envoy config that they would make, with their defaults, so a missing policy shows
as it would there. tests/deploy/test_captures.py compares the result with their real output.
"""

import json

from epp.api.units import parse_quantity
from tests.harness import envoy
from tests.harness import gateway_filters as filters
from tests.harness.chart import merged
from tests.harness.envoy import message, typed

_WINDOWS = {"initial_stream_window_size": 1 << 16, "initial_connection_window_size": 1 << 20}
_BREAKERS = {
    "maxConnections": "max_connections",
    "maxPendingRequests": "max_pending_requests",
    "maxParallelRequests": "max_requests",
}
_PATH_MATCHES = {"PathPrefix": "path_separated_prefix", "Exact": "path"}
_ONE_LISTENER = {"spec": {"listeners": [{"name": "http", "port": 80}]}}


def envoy_gateway(release, port, picker_ports, hosts=()):
    """An Envoy bootstrap for every object in `release`, on a Gateway with one plain listener unless it has another.

    `hosts` are the model servers' pod IPs. Both they and `picker_ports` may be dicts, by the name of the Service.
    """
    config = Translation(release.objects, picker_ports, hosts)
    listener = {
        "address": envoy.socket_address(f"127.0.0.1:{port}"),
        "per_connection_buffer_limit_bytes": config.buffer_limit,
        "filter_chains": [{"filters": [config.connection_manager]}],
    }
    text = json.dumps({"static_resources": {"listeners": [listener], "clusters": list(config.clusters.values())}})
    # The first cluster is a picker's, which tests look up by this name.
    return json.loads(text.replace(json.dumps(next(iter(config.clusters))), '"picker"'))


def ai_gateway(release, port, picker_ports):
    """Envoy AI Gateway extends Envoy Gateway, and takes over the routes that lead to an InferencePool."""
    return envoy_gateway(release, port, picker_ports)


class Translation:
    """One port of a Gateway: `buffer_limit`, `connection_manager` with its routes inline, and `clusters` by name."""

    def __init__(self, objects, picker_ports, hosts):
        self._objects, self._picker_ports, self._hosts = objects, picker_ports, hosts
        self._listeners = next(self._all("Gateway"), _ONE_LISTENER)["spec"]["listeners"]
        self.clusters, self._filters, self._pool_filters = {}, {}, []
        self._client = self._client_policy()
        self.buffer_limit = _buffer_limit(self._client)
        routes = {}
        for route in self._all("HTTPRoute", "GRPCRoute"):
            for hostname in route["spec"].get("hostnames", ["*"]):
                routes.setdefault(hostname, []).extend(self._routes(route))
        self.connection_manager = self._connection_manager(routes)

    def _all(self, *kinds):
        return (item for item in self._objects if item["kind"] in kinds)

    def _named(self, kind, name):
        (item,) = (item for item in self._all(kind) if item["metadata"]["name"] == name)
        return item

    def _attached(self, kind, target_kind, name=None):
        """The oldest policy of this kind on the target, which is the first."""
        for policy in self._all(kind):
            if any(t["kind"] == target_kind and name in (None, t["name"]) for t in policy["spec"]["targetRefs"]):
                return policy
        return None

    def _policy(self, kind, route):
        """A route's policy replaces the Gateway's, unless it asks to be merged. Lists are never merged."""
        own, inherited = self._attached(kind, route["kind"], route["metadata"]["name"]), self._attached(kind, "Gateway")
        if own and inherited and "mergeType" in own["spec"]:
            return merged(inherited, own)
        return own or inherited or {"spec": {}}

    def _client_policy(self):
        policy = self._attached("ClientTrafficPolicy", "Gateway")
        invalid = policy and len(self._listeners) > 1 and "sectionName" in policy["spec"]["targetRefs"][0]
        return policy["spec"] if policy and not invalid else {}

    def _routes(self, route):
        (rule,) = route["spec"]["rules"]
        name = "{}/{}/{}/rule/0".format(route["kind"].lower(), *_identity(route))
        traffic = self._policy("BackendTrafficPolicy", route)["spec"]
        extension = self._policy("EnvoyExtensionPolicy", route)
        uses = [
            *filters.security(self._policy("SecurityPolicy", route)["spec"], lambda name: self._named("Secret", name)),
            *filters.lua(extension["spec"]),
            *self._processors(extension),
            *filters.rate_limit(traffic),
            *(filters.GRPC if route["kind"] == "GRPCRoute" else ()),
        ]
        self._filters |= {use.filter["name"]: use.filter for use in uses}
        per_filter = {use.filter["name"]: use.on_route for use in uses if use.on_route}
        action = self._action(name, route, rule, traffic)
        matches = rule.get("matches", [{}])
        if rule["backendRefs"][0].get("kind") == "InferencePool":
            picker = self._pool(name, rule["backendRefs"][0]["name"], traffic)
            section = route["spec"]["parentRefs"][0].get("sectionName")
            # One copy of the filter for each Envoy route that leads to the pool.
            self._pool_filters += [picker] * len(matches) * (1 if section else len(self._listeners))
            fields = {"route": action | {"auto_host_rewrite": False}, "pool": picker["name"]}
        elif self._service(name, route, rule["backendRefs"], traffic):
            fields = {"route": action}
        else:
            fields = {"direct_response": {"status": 503}}
        return [{"match": _match(match), "typed_per_filter_config": dict(per_filter), **fields} for match in matches]

    def _action(self, cluster, route, rule, traffic):
        timeouts = traffic.get("timeout", {}).get("http", {})
        action = {"cluster": cluster}
        if timeout := rule.get("timeouts", {}).get("request") or timeouts.get("requestTimeout"):
            action["timeout"] = timeout
        if "streamIdleTimeout" in timeouts:
            action["idle_timeout"] = timeouts["streamIdleTimeout"]
        elif timeout == "0s" and "timeout" not in self._client:
            action["idle_timeout"] = "0s"
        if retry := traffic.get("retry"):
            others = typed(
                "envoy.retry_host_predicates.previous_hosts", "retry.host.previous_hosts.v3.PreviousHostsPredicate"
            )
            action["retry_policy"] = {
                "retry_on": ",".join(retry["retryOn"]["triggers"]),
                "num_retries": retry["numRetries"],
                "retry_host_predicate": [others],
                "host_selection_retry_max_attempts": "5",
            }
        if route["kind"] == "HTTPRoute":
            action["upgrade_configs"] = [{"upgrade_type": "websocket"}]
        return action

    def _service_port(self, reference):
        ports = self._named("Service", reference["name"])["spec"]["ports"]
        (port,) = (port for port in ports if port["port"] == reference["port"])
        return port

    def _pickers(self, name, reference):
        self._service_port(reference)
        return _members(name, {f"127.0.0.1:{port}": "HEALTHY" for port in _of(self._picker_ports, reference["name"])})

    def _processors(self, policy):
        for index, processor in enumerate(policy["spec"].get("extProc", [])):
            (reference,) = processor["backendRefs"]
            namespace, policy_name = _identity(policy)
            name = f"envoyextensionpolicy/{namespace}/{policy_name}/extproc/{index}"
            self.clusters[name] = {
                **_cluster(name, processor.get("backendSettings", {}), http2=True),
                **_least_request(locality_lb_config={"locality_weighted_lb_config": {}}),
                **self._pickers(name, reference),
                **(_tls() if self._attached("BackendTLSPolicy", "Service", reference["name"]) else {}),
            }
            yield filters.processor(name, f"{reference['name']}.{namespace}:{reference['port']}", processor)

    def _service(self, name, route, references, traffic):
        """Adds the cluster, and says whether it has any endpoint."""
        service, ports = references[0]["name"], [self._service_port(reference) for reference in references]
        hosts = dict.fromkeys(_of(self._hosts, service), "HEALTHY")
        for extra in self._all("EndpointSlice"):
            if extra["metadata"]["labels"]["kubernetes.io/service-name"] == service:
                assert [port["name"] for port in extra["ports"]] == [port["name"] for port in ports]
                for endpoint in extra["endpoints"]:
                    hosts[endpoint["addresses"][0]] = "HEALTHY" if endpoint["conditions"]["ready"] else "DRAINING"
        if hosts:
            http2 = route["kind"] == "GRPCRoute" or ports[0].get("appProtocol") == "kubernetes.io/h2c"
            balancer = _least_request()
            if override := traffic.get("loadBalancer", {}).get("endpointOverride"):
                sources, fallback = override["extractFrom"], balancer["load_balancing_policy"]
                balancer = _balancer("override_host", override_host_sources=sources, fallback_policy=fallback)
            members = {f"{host}:{port['port']}": health for host, health in hosts.items() for port in ports}
            self.clusters[name] = _cluster(name, traffic, http2) | balancer | _members(name, members)
        return bool(hosts)

    def _pool(self, name, pool_name, traffic):
        """Adds the clusters of the picker and of the pool, and returns the picker's filter. appProtocol is ignored."""
        pool = self._named("InferencePool", pool_name)
        picker, namespace = pool["spec"]["endpointPickerRef"], _identity(pool)[0]
        reference = {"name": picker["name"], "port": picker["port"]["number"]}
        suffix = f"{pool_name}_{namespace}_ext_proc"
        cluster = f"envoy.clusters.endpointpicker_{suffix}"
        self.clusters[cluster] = {
            "name": cluster,
            "connect_timeout": "10s",
            "lb_policy": "LEAST_REQUEST",
            **_protocol(explicit_http_config={"http2_protocol_options": {}}),
            **_tls(),
            **self._pickers(cluster, reference),
        }
        self.clusters[name] = _cluster(name, traffic, http2=False) | {
            "connect_timeout": "10s",
            "type": "ORIGINAL_DST",
            "lb_policy": "CLUSTER_PROVIDED",
            "original_dst_lb_config": {"use_http_header": True, "http_header_name": envoy.DESTINATION},
        }
        authority = f"{reference['name']}.{namespace}.svc:{reference['port']}"
        return filters.pool_picker(suffix, cluster, authority, pool["metadata"].get("annotations", {}))

    def _connection_manager(self, routes):
        for route in (route for listed in routes.values() for route in listed):
            others = {picker["name"] for picker in self._pool_filters} - {route.pop("pool", None)}
            route["typed_per_filter_config"] |= dict.fromkeys(others, filters.PROCESSOR_OFF)
        hosts = [
            {"name": hostname, "domains": [hostname], "routes": sorted(listed, key=_precedence)}
            for hostname, listed in routes.items()
        ]
        moves = next(self._all("EnvoyProxy"), {"spec": {}})["spec"].get("filterOrder", [])
        client, settings = self._client, {}
        if idle := client.get("timeout", {}).get("http", {}).get("streamIdleTimeout"):
            settings["stream_idle_timeout"] = idle
        window = parse_quantity(client.get("http2", {}).get("initialStreamWindowSize", "64Ki"))
        underscores = client.get("headers", {}).get("withUnderscoresAction") == "Allow"
        slashes = client.get("path", {}).get("escapedSlashesAction") == "KeepUnchanged"
        return typed(
            "envoy.filters.network.http_connection_manager",
            "filters.network.http_connection_manager.v3.HttpConnectionManager",
            stat_prefix="http-10080",
            route_config={"virtual_hosts": hosts, "ignore_port_in_host_matching": True},
            http_filters=[*filters.in_order(self._filters.values(), moves), *self._pool_filters, filters.ROUTER],
            http2_protocol_options={"max_concurrent_streams": 100, **_WINDOWS, "initial_stream_window_size": window},
            common_http_protocol_options={} if underscores else {"headers_with_underscores_action": "REJECT_REQUEST"},
            path_with_escaped_slashes_action="KEEP_UNCHANGED" if slashes else "UNESCAPE_AND_REDIRECT",
            use_remote_address=True,
            normalize_path=True,
            merge_slashes=True,
            server_header_transformation="PASS_THROUGH",
            **settings,
        )


def _identity(item):
    return item["metadata"].get("namespace", "default"), item["metadata"]["name"]


def _of(given, service):
    return given[service] if isinstance(given, dict) else given


def _match(match):
    path = match.get("path", {"value": "/"})
    result = {"prefix": "/"} if path["value"] == "/" else {_PATH_MATCHES[path.get("type", "PathPrefix")]: path["value"]}
    if "headers" in match:
        result["headers"] = [{"name": h["name"], "string_match": {"exact": h["value"]}} for h in match["headers"]]
    return result


def _precedence(route):
    match = route["match"]
    return "path" not in match, -len(match.get("path_separated_prefix", "")), -len(match.get("headers", []))


def _buffer_limit(policy):
    return parse_quantity(policy.get("connection", {}).get("bufferLimit", "32Ki"))


def _cluster(name, policy, http2):
    timeouts = policy.get("timeout", {})
    limits = {_BREAKERS[key]: limit for key, limit in policy.get("circuitBreaker", {}).items()}
    options = {}
    if idle := timeouts.get("http", {}).get("connectionIdleTimeout"):
        options["common_http_protocol_options"] = {"idle_timeout": idle}
    if policy.get("useClientProtocol"):
        options["use_downstream_protocol_config"] = {"http_protocol_options": {}, "http2_protocol_options": _WINDOWS}
    elif http2:
        options["explicit_http_config"] = {"http2_protocol_options": _WINDOWS}
    elif options:
        options["explicit_http_config"] = {"http_protocol_options": {}}
    return {
        "name": name,
        "connect_timeout": timeouts.get("tcp", {}).get("connectTimeout", "10s"),
        "per_connection_buffer_limit_bytes": _buffer_limit(policy),
        "circuit_breakers": {"thresholds": [limits | {"max_retries": 1024}]},
        "ignore_health_on_host_removal": True,
        **(_protocol(**options) if options else {}),
    }


def _protocol(**options):
    kind = "upstreams.http.v3.HttpProtocolOptions"
    return {"typed_extension_protocol_options": {f"envoy.extensions.{kind}": message(kind, **options)}}


def _tls():
    """Unverified, as Envoy AI Gateway's is. Envoy Gateway would check the certificate."""
    context = {"common_tls_context": {"validation_context": {}}}
    return {
        "transport_socket": typed(
            "envoy.transport_sockets.tls", "transport_sockets.tls.v3.UpstreamTlsContext", **context
        )
    }


def _balancer(name, **settings):
    package = f"load_balancing_policies.{name}"
    policy = typed(f"envoy.{package}", f"{package}.v3.{name.title().replace('_', '')}", **settings)
    return {"load_balancing_policy": {"policies": [{"typed_extension_config": policy}]}}


def _least_request(**settings):
    return _balancer("least_request", **settings)


def _members(name, health_by_address):
    members = [
        {"endpoint": {"address": envoy.socket_address(address)}, "health_status": health}
        for address, health in health_by_address.items()
    ]
    locality = {"locality": {"region": name}, "load_balancing_weight": 1, "lb_endpoints": members}
    return {"load_assignment": {"cluster_name": name, "endpoints": [locality]}}
