"""The plugin that says what each engine calls its metrics."""

from dataclasses import replace
from typing import Annotated

from pydantic import AfterValidator, Field

from epp.api import plugin
from epp.api.endpoint import Endpoint
from epp.datalayer.scraping.engines import BUILT_IN, EngineMapping
from epp.datalayer.scraping.page import Series

ENGINE_LABELS = ("llm-d.ai/engine-type", "inference.networking.k8s.io/engine-type")


def _series(spec: str) -> Series | None:
    return Series.parse(spec) if spec.strip() else None


def _checked(spec: str) -> str:
    _series(spec)
    return spec


Spec = Annotated[str, AfterValidator(_checked)]


class CustomMetric(plugin.Params):
    attribute_key: str = Field(min_length=1)
    """Its key in `endpoint.metrics.extra`."""
    metric_spec: Spec


class EngineConfig(plugin.Params):
    """Each spec is `name` or `name{label=value,...}`. An empty one is not read, unless only `customMetrics` is set."""

    name: str = Field(min_length=1)
    queued_requests_spec: Spec = ""
    running_requests_spec: Spec = ""
    kv_usage_spec: Spec = ""
    lora_spec: Spec = ""
    cache_info_spec: Spec = ""
    cache_block_size_label_name: str = ""
    cache_num_blocks_label_name: str = ""
    cache_block_size_spec: Spec = ""
    cache_num_blocks_spec: Spec = ""
    custom_metrics: list[CustomMetric] = Field(default_factory=list)

    def applied_to(self, base: EngineMapping) -> EngineMapping:
        """Any spec replaces all of the mapping. What no spec can name, such as ports and counters, stays."""
        custom = {each.attribute_key: series for each in self.custom_metrics if (series := _series(each.metric_spec))}
        if base.marks and custom and self.model_fields_set <= {"name", "custom_metrics"}:
            return replace(base, extra={**base.extra, **custom})
        engine = replace(
            base,
            waiting=_series(self.queued_requests_spec),
            running=_series(self.running_requests_spec),
            kv_cache_usage=_series(self.kv_usage_spec),
            adapters=_series(self.lora_spec),
            cache_info=_series(self.cache_info_spec),
            block_size_label=self.cache_block_size_label_name or EngineMapping.block_size_label,
            block_count_label=self.cache_num_blocks_label_name or EngineMapping.block_count_label,
            block_size=_series(self.cache_block_size_spec),
            block_count=_series(self.cache_num_blocks_spec),
            extra={**base.extra, **custom},
        )
        named = (series.name for series in engine.series if series not in base.series)
        return replace(engine, marks=(*base.marks, *named))


class MetricsExtractor(plugin.Plugin):
    """Reads the queue, running requests, KV-cache use and LoRA adapters from a metrics page, by engine."""

    type_name = "core-metrics-extractor"

    class Params(plugin.Params):
        engine_label_key: str = ""
        """The pod label that names the engine; otherwise `llm-d.ai/engine-type` or its older spelling."""
        default_engine: str = "vllm"
        """Tried first for a pod with no label. If the page is another engine's, that one is used."""
        engine_configs: list[EngineConfig] = Field(default_factory=list)
        """Further engines, or replacements for built-in ones. One with only `customMetrics` adds to a built-in one."""

    params: Params

    def setup(self) -> None:
        built_in = {engine.name: engine for engine in BUILT_IN}
        configured: dict[str, EngineMapping] = {}
        for config in self.params.engine_configs:
            if config.name == "default":
                raise ValueError("the engine name 'default' is reserved; name it, and set defaultEngine")
            if config.name in configured:
                raise ValueError(f"engineConfigs has {config.name!r} twice")
            configured[config.name] = config.applied_to(built_in.get(config.name) or EngineMapping(name=config.name))
        known = built_in | configured
        default = self.params.default_engine or "vllm"
        if default not in known:
            raise ValueError(f"defaultEngine {default!r} is not one of {', '.join(known)}")
        self.engines = {default: known[default]} | known
        """In the order in which they are matched against a page."""
        key = self.params.engine_label_key
        self._labels = ENGINE_LABELS if key in ("", ENGINE_LABELS[0]) else (key,)

    def labelled(self, endpoint: Endpoint) -> EngineMapping | None:
        name = next((endpoint.labels[label] for label in self._labels if label in endpoint.labels), "")
        return self.engines.get(name)
