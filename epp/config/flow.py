"""Builds admission and the flow-control queue from a config."""

import math

from epp.api.experimental_roles import FairnessPolicy, OrderingPolicy, SaturationDetector, UsageLimitPolicy
from epp.api.limits import Limits
from epp.config.plugins import Plugins
from epp.config.schema import BandSpec, PickerConfig
from epp.requestcontrol.admission import Admission
from epp.requestcontrol.flowcontrol.band import BandSettings, Capacity
from epp.requestcontrol.flowcontrol.settings import FlowSettings
from epp.scheduling.hooks import Hooks
from epp.state.pool import Pool

BAND_REQUESTS = 5000
BAND_BYTES = 1_000_000_000


def build_admission(
    config: PickerConfig, plugins: Plugins, pool: Pool, limits: Limits, hooks: Hooks
) -> tuple[Admission, FlowSettings | None]:
    named = config.flow_control.saturation_detector
    detector = plugins.named(named.plugin_ref if named else "utilization-detector", SaturationDetector)
    admission = Admission(pool, detector, hooks)
    if not config.gate("flowControl"):
        return admission, None
    detector.guards_queue = True
    return admission, _settings(config, plugins, limits, admission, hooks)


def _settings(
    config: PickerConfig, plugins: Plugins, limits: Limits, admission: Admission, hooks: Hooks
) -> FlowSettings:
    spec = config.flow_control
    default_band = spec.default_priority_band or BandSpec()
    empty_pool_ttl = spec.no_endpoint_request_ttl
    return FlowSettings(
        admission=admission,
        hooks=hooks,
        capacity=Capacity(requests=spec.max_requests or math.inf, bytes=_max_bytes(config, limits)),
        bands={band.priority: _band(band, plugins) for band in spec.priority_bands},
        default_band=_band(default_band, plugins),
        negative_band=_band(spec.default_negative_priority_band or default_band, plugins),
        usage_limit=plugins.named(spec.usage_limit_policy_plugin_ref or "static-usage-limit-policy", UsageLimitPolicy),
        ttl=spec.default_request_ttl or math.inf,
        empty_pool_ttl=None if empty_pool_ttl is None else empty_pool_ttl or math.inf,
        eviction_grace=_eviction_grace(admission.detector) if spec.enable_eviction else None,
    )


def _eviction_grace(detector: SaturationDetector) -> float:
    """Our own counts fall at once. A server's metrics must be read again, and are trusted for two seconds."""
    return 0.01 if detector.type_name == "concurrency-detector" else 2.3


def _max_bytes(config: PickerConfig, limits: Limits) -> int:
    """Queued bodies count toward --max-buffered-size. If they filled it, nothing that outranks them could arrive."""
    wanted, half = config.flow_control.max_bytes, limits.buffered_bytes // 2
    if wanted < limits.buffered_bytes:
        return wanted or half
    advice = f"the queue holds {half} bytes, half of --max-buffered-size; raise that flag above this to queue more"
    config.notice(config.document.root.at("flowControl", "maxBytes"), advice)
    return half


def _band(spec: BandSpec, plugins: Plugins) -> BandSettings:
    return BandSettings(
        capacity=Capacity(requests=spec.max_requests or BAND_REQUESTS, bytes=spec.max_bytes or BAND_BYTES),
        fairness=plugins.named(spec.fairness_policy_ref or "global-strict-fairness-policy", FairnessPolicy),
        ordering=plugins.named(spec.ordering_policy_ref or "fcfs-ordering-policy", OrderingPolicy),
        ttl=None if spec.default_request_ttl is None else spec.default_request_ttl or math.inf,
    )
