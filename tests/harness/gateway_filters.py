"""The HTTP filters that the gateways make from their policies, for tests/harness/gateways.py."""

from typing import NamedTuple

from tests.harness.envoy import DUPLEX, message, typed

_PREFIX = "envoy.filters.http."
_ORDER = ["cors", "api_key_auth", "lua", "ext_proc", "local_ratelimit", "grpc_web", "grpc_stats"]
_BODY_MODES = {None: "NONE", "Buffered": "BUFFERED", "Streamed": "STREAMED", "FullDuplexStreamed": DUPLEX}
_SECONDS = {"Second": 1, "Minute": 60, "Hour": 3600}
_ON = {"@type": "type.googleapis.com/envoy.config.route.v3.FilterConfig", "config": {}}
_OFF_BY_DEFAULT = {"disabled": True}


class Use(NamedTuple):
    """A filter of the listener, and its settings on the route that uses it."""

    filter: dict
    on_route: dict | None = None


def _filter(name, kind, **settings):
    return typed(_PREFIX + name, f"filters.http.{name.partition('/')[0]}.v3.{kind}", **settings)


ROUTER = _filter("router", "Router", suppress_envoy_headers=True)
PROCESSOR_OFF = message("filters.http.ext_proc.v3.ExtProcPerRoute", disabled=True)
GRPC = [
    Use(_filter("grpc_web", "GrpcWeb")),
    Use(_filter("grpc_stats", "FilterConfig", emit_filter_state=True, stats_for_all_methods=True)),
]


def in_order(filters, moves):
    """Envoy Gateway's own order, and then the `before` entries of an EnvoyProxy's `filterOrder`."""

    def kind(item):
        return item["name"].partition("/")[0]

    ordered = sorted(filters, key=lambda item: (_ORDER.index(kind(item).removeprefix(_PREFIX)), item["name"]))
    for move in moves:
        rest = [item for item in ordered if kind(item) != move["name"]]
        if move["before"] in (kinds := list(map(kind, rest))):
            place = kinds.index(move["before"])
            ordered = [*rest[:place], *(item for item in ordered if kind(item) == move["name"]), *rest[place:]]
    return ordered


def security(policy, secret):
    if cors := policy.get("cors"):
        on_route = message(
            "filters.http.cors.v3.CorsPolicy",
            allow_origin_string_match=[{"exact": origin} for origin in cors["allowOrigins"]],
            allow_methods=", ".join(cors["allowMethods"]),
            allow_headers=", ".join(cors["allowHeaders"]),
            allow_credentials=False,
            forward_not_matching_preflights=False,
        )
        yield Use(_filter("cors", "Cors"), on_route)
    if auth := policy.get("apiKeyAuth"):
        keys = secret(auth["credentialRefs"][0]["name"])["stringData"]
        settings = {
            "credentials": [{"key": key, "client": client} for client, key in keys.items()],
            "key_sources": [{"header": header} for header in auth["extractFrom"][0]["headers"]],
        }
        if "forwardClientIDHeader" in auth:
            settings["forwarding"] = {"header": auth["forwardClientIDHeader"]}
        on_route = message("filters.http.api_key_auth.v3.ApiKeyAuthPerRoute", **settings)
        yield Use(_filter("api_key_auth", "ApiKeyAuth", **settings) | _OFF_BY_DEFAULT, on_route)


def rate_limit(policy):
    for rule in policy.get("rateLimit", {}).get("local", {}).get("rules", []):
        requests, seconds = rule["limit"]["requests"], _SECONDS[rule["limit"]["unit"]]
        always, named = {"default_value": {"numerator": 100}}, {"stat_prefix": "http_local_rate_limiter"}
        on_route = message(
            "filters.http.local_ratelimit.v3.LocalRateLimit",
            token_bucket={"max_tokens": requests, "tokens_per_fill": requests, "fill_interval": f"{seconds}s"},
            filter_enabled=always,
            filter_enforced=always,
            **named,
        )
        yield Use(_filter("local_ratelimit", "LocalRateLimit", **named), on_route)


def lua(policy):
    for index, script in enumerate(policy.get("lua", [])):
        source = {"inline_string": script["inline"]}
        yield Use(_filter(f"lua/{index}", "Lua", default_source_code=source) | _OFF_BY_DEFAULT, _ON)


def processor(cluster, authority, entry):
    """Envoy Gateway's filter for one entry of an EnvoyExtensionPolicy's `extProc`."""
    modes = entry["processingMode"]
    settings = {"processing_mode": {}, "message_timeout": entry.get("messageTimeout", "0.2s")}
    for side in ("request", "response"):
        body = _BODY_MODES[modes.get(side, {}).get("body")]
        settings["processing_mode"] |= {
            f"{side}_header_mode": "SEND" if side in modes else "SKIP",
            f"{side}_body_mode": body,
            f"{side}_trailer_mode": "SEND" if body == DUPLEX else "SKIP",
        }
        if attributes := modes.get(side, {}).get("attributes"):
            settings[f"{side}_attributes"] = attributes
    if modes.get("allowModeOverride"):
        settings["allow_mode_override"] = True
    if namespaces := entry.get("metadata"):
        settings["metadata_options"] = {
            "forwarding_namespaces": {"untyped": namespaces["accessibleNamespaces"]},
            "receiving_namespaces": {"untyped": namespaces["writableNamespaces"]},
        }
    service = {"envoy_grpc": {"cluster_name": cluster, "authority": authority}, "timeout": "10s"}
    return Use(
        _filter(f"ext_proc/{cluster}", "ExternalProcessor", grpc_service=service, **settings) | _OFF_BY_DEFAULT, _ON
    )


def pool_picker(name, cluster, authority, annotations):
    """Envoy AI Gateway's filter for an InferencePool."""
    notes = {key.removeprefix("aigateway.envoyproxy.io/"): value for key, value in annotations.items()}
    body = "BUFFERED" if notes.get("processing-body-mode") == "buffered" else DUPLEX
    parts = {"header": "SEND", "body": body, "trailer": "SEND"}
    return _filter(
        f"ext_proc/endpointpicker/{name}",
        "ExternalProcessor",
        grpc_service={"envoy_grpc": {"cluster_name": cluster, "authority": authority}},
        processing_mode={f"{side}_{part}_mode": parts[part] for side in ("request", "response") for part in parts},
        message_timeout="300s",
        **({"allow_mode_override": True} if notes.get("allow-mode-override") == "true" else {}),
    )
