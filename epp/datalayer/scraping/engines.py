"""What each kind of model server calls its figures, and where it keeps them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Literal

from epp.api.endpoint import Counters, ServerMetrics
from epp.datalayer.scraping.errors import Unreadable
from epp.datalayer.scraping.page import Finder, Samples, Series

METRICS_PATH = "/metrics"

_START_TIME = Series(b"process_start_time_seconds")


@dataclass(frozen=True, slots=True)
class Ports:
    """A server's default ports."""

    http: int
    grpc: int
    metrics: int
    management: int = 0


@dataclass(frozen=True, kw_only=True)
class EngineMapping:
    """How to read one kind of model server. What plugins need to know of it is in `epp.api.engines`."""

    name: str
    marks: tuple[bytes, ...] = ()
    """Text that this engine's page holds."""
    foreign_marks: tuple[bytes, ...] = ()
    """Text that shows a page with those marks to be another engine's."""
    path: str = METRICS_PATH
    ports: Ports | None = None
    """None when everything is on the API's port."""
    model_list: Literal["repository", "management", "openai", None] = None
    min_interval: float = 0.0
    """For a server to which a scrape is costly."""

    waiting: Series | None = None
    running: Series | None = None
    kv_cache_usage: Series | None = None
    adapters: Series | None = None
    """Its value is a timestamp, and earlier label sets stay on the page."""
    awake: Series | None = None
    cache_info: Series | None = None
    block_size_label: str = "block_size"
    block_count_label: str = "num_gpu_blocks"
    block_size: Series | None = None
    block_count: Series | None = None
    extra: Mapping[str, Series] = field(default_factory=dict)
    prompt_count_includes_cached: bool = True

    @cached_property
    def series(self) -> list[Series]:
        return [value for value in (*vars(self).values(), *self.extra.values()) if isinstance(value, Series)]

    @cached_property
    def _finder(self) -> Finder:
        return Finder([_START_TIME, *self.series], history=self.adapters)

    def default_ports(self, port: int) -> Ports | None:
        """None for a server that has moved its API: the defaults may then belong to a neighbour on the same host."""
        return self.ports if self.ports and port in (self.ports.http, self.ports.grpc) else None

    def wrote(self, page: bytes, *, wrote_the_last: bool = False) -> bool:
        """To find that a mark is absent costs a search of the whole page, so foreign ones are looked for only once."""
        foreign = () if wrote_the_last else self.foreign_marks
        return any(mark in page for mark in self.marks) and not any(mark in page for mark in foreign)

    def read(self, page: bytes) -> ServerMetrics:
        samples = self._finder.find(page)
        if samples.keys() <= {_START_TIME.name}:
            raise Unreadable(f"the page has none of the series of engine {self.name!r}")
        usage = _amount(self.kv_cache_usage, samples)
        adapters = max(self.adapters.matching(samples), key=lambda s: s.value, default=None) if self.adapters else None
        queues = self.waiting.matching(samples) if self.waiting else ()
        block_size, block_count = self._cache_size(samples)
        extra = {key: value for key, series in self.extra.items() if (value := series.value(samples)) is not None}
        return ServerMetrics(
            waiting=_amount(self.waiting, samples),
            running=_amount(self.running, samples),
            kv_cache_usage=None if usage is None else min(usage, 1.0),
            block_size=block_size or None,
            block_count=block_count or None,
            max_adapters=_whole(adapters.label("max_lora")) if adapters else 0,
            running_adapters=_names(adapters.label("running_lora_adapters") if adapters else ""),
            waiting_adapters=_names(adapters.label("waiting_lora_adapters") if adapters else ""),
            extra=extra,
            counters=self._counters(extra),
            base_model=queues[0].label("model_name") if queues else "",
            started_at=_START_TIME.value(samples),
            asleep=self.awake is not None and any(not sample.value for sample in self.awake.matching(samples)),
        )

    def _cache_size(self, samples: Samples) -> tuple[int, int]:
        """The tokens in a block, and the blocks in all ranks' caches. 0 is unknown."""
        infos = self.cache_info.matching(samples) if self.cache_info else ()

        def figure(gauge: Series | None, label: str) -> int:
            return int(_amount(gauge, samples) or 0) or (_whole(infos[0].label(label)) if infos else 0)

        size, count = figure(self.block_size, self.block_size_label), figure(self.block_count, self.block_count_label)
        # A hybrid model needs several blocks for the same tokens. vLLM gives this figure for each rank.
        tokens = sum(_whole(info.label("kv_cache_size_tokens")) for info in infos)
        is_configured = self.block_count is not None or self.block_count_label != EngineMapping.block_count_label
        return size, tokens // size if tokens and size and not is_configured else count

    def _counters(self, extra: Mapping[str, float]) -> Counters:
        counters = Counters.from_extra(extra)
        computed, cached = counters.prompt_tokens, counters.cached_tokens
        if self.prompt_count_includes_cached or computed is None:
            return counters
        return replace(counters, computed_tokens=computed, prompt_tokens=None if cached is None else computed + cached)


def _amount(series: Series | None, samples: Samples) -> float | None:
    value = series.value(samples) if series else None
    return None if value is None or value < 0 else value


def _whole(text: str) -> int:
    return int(text) if text.isdecimal() and len(text) < 19 else 0


def _names(text: str) -> frozenset[str]:
    return frozenset(filter(None, map(str.strip, text.split(","))))


_one = Series.parse
_sum = partial(Series.parse, combine="sum")
_sum_of_ranks = partial(Series.parse, combine="sum", by_rank=True)
_mean_of_ranks = partial(Series.parse, combine="mean", by_rank=True)


def _totals(*, histograms: Mapping[str, str], **counters: str | Series) -> dict[str, Series]:
    """A histogram gives two keys: `ttft_seconds` gives `ttft_seconds_total` and `ttft_seconds_count`."""
    for key, name in histograms.items():
        counters |= {f"{key}_total": f"{name}_sum", f"{key}_count": f"{name}_count"}
    return {key: _sum(each) if isinstance(each, str) else each for key, each in counters.items()}


_TRITON_PORTS = Ports(http=8000, grpc=8001, metrics=8002)

BUILT_IN = (
    EngineMapping(
        name="vllm",
        marks=(b"vllm:",),
        model_list="openai",
        foreign_marks=(b"\nnv_inference_",),  # Triton's vLLM backend copies a few of vLLM's series.
        # With data parallelism behind one port, each engine core has its own series.
        waiting=_sum("vllm:num_requests_waiting"),
        running=_sum("vllm:num_requests_running"),
        kv_cache_usage=Series(b"vllm:kv_cache_usage_perc", combine="mean", older_name=b"vllm:gpu_cache_usage_perc"),
        adapters=_one("vllm:lora_requests_info"),
        awake=_one("vllm:engine_sleep_state{sleep_state=awake}"),
        cache_info=_one("vllm:cache_config_info"),
        extra=_totals(
            prompt_tokens_total="vllm:prompt_tokens_total",
            generation_tokens_total="vllm:generation_tokens_total",
            prefix_hit_tokens_total=Series(
                b"vllm:prompt_tokens_cached_total", combine="sum", older_name=b"vllm:prefix_cache_hits_total"
            ),
            steps_total="vllm:iteration_tokens_total_count",
            histograms={
                "prefill_seconds": "vllm:request_prefill_time_seconds",
                "ttft_seconds": "vllm:time_to_first_token_seconds",
                "inter_token_seconds": "vllm:inter_token_latency_seconds",
            },
        ),
    ),
    EngineMapping(
        name="sglang",
        marks=(b"sglang:",),
        waiting=_sum_of_ranks("sglang:num_queue_reqs"),
        running=_sum_of_ranks("sglang:num_running_reqs"),
        kv_cache_usage=_mean_of_ranks("sglang:token_usage"),
        block_size=_one("sglang:page_size"),
        block_count=_sum_of_ranks("sglang:num_pages"),
        cache_info=_one("sglang:cache_config_info"),  # The Go picker's mapping reads this, where a server has it.
        block_size_label="page_size",
        block_count_label="num_pages",
        extra=_totals(
            prompt_tokens_total="sglang:prompt_tokens_total",
            generation_tokens_total="sglang:generation_tokens_total",
            prefix_hit_tokens_total="sglang:cached_tokens_total",
            histograms={
                "ttft_seconds": "sglang:time_to_first_token_seconds",
                "inter_token_seconds": "sglang:inter_token_latency_seconds",
            },
        ),
    ),
    EngineMapping(
        name="trtllm-serve",
        marks=(b"trtllm_",),
        path="/prometheus/metrics",
        waiting=_sum_of_ranks("trtllm_num_requests_waiting"),
        running=_sum_of_ranks("trtllm_num_requests_running"),
        kv_cache_usage=_mean_of_ranks("trtllm_kv_cache_utilization"),
        block_size=_one("trtllm_kv_cache_tokens_per_block"),
        block_count=_sum_of_ranks("trtllm_kv_cache_max_blocks"),
        extra=_totals(
            prompt_tokens_total="trtllm_prompt_tokens_total",
            generation_tokens_total="trtllm_generation_tokens_total",
            prefix_hit_tokens_total="trtllm_prompt_cached_tokens_total",
            histograms={
                "ttft_seconds": "trtllm_time_to_first_token_seconds",
                "inter_token_seconds": "trtllm_time_per_output_token_seconds",
            },
        ),
    ),
    EngineMapping(
        name="triton-tensorrt-llm",
        marks=(b"nv_trt_llm_",),
        ports=_TRITON_PORTS,
        model_list="repository",
        waiting=_sum("nv_trt_llm_request_metrics{request_type=waiting}"),
        running=_sum("nv_trt_llm_request_metrics{request_type=scheduled}"),
        kv_cache_usage=_one("nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type=fraction}"),
        block_size=_one("nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type=tokens_per}"),
        block_count=_one("nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type=max}"),
    ),
    EngineMapping(
        name="triton",
        marks=(b"nv_inference_", b"nv_cpu_", b"nv_gpu_"),
        ports=_TRITON_PORTS,
        model_list="repository",
        # Triton has no gauge of running requests: nv_inference_exec_count only ever grows.
        waiting=_sum("nv_inference_pending_request_count"),
        extra=_totals(  # From its vLLM backend.
            prompt_tokens_total="vllm:prompt_tokens_total",
            generation_tokens_total="vllm:generation_tokens_total",
            histograms={"ttft_seconds": "vllm:time_to_first_token_seconds"},
        ),
    ),
    EngineMapping(
        name="llamacpp",
        marks=(b"llamacpp:",),
        waiting=_one("llamacpp:requests_deferred"),
        running=_one("llamacpp:requests_processing"),
        prompt_count_includes_cached=False,
        extra=_totals(
            prompt_tokens_total="llamacpp:prompt_tokens_total",
            prefix_hit_tokens_total="llamacpp:prompt_tokens_cached_total",
            generation_tokens_total="llamacpp:tokens_predicted_total",
            steps_total="llamacpp:n_decode_total",
            prefill_seconds_total="llamacpp:prompt_seconds_total",
            inter_token_seconds_total="llamacpp:tokens_predicted_seconds_total",
            inter_token_seconds_count="llamacpp:tokens_predicted_total",
            histograms={},
        ),
    ),
    EngineMapping(
        name="mlserver",
        marks=(b'app_name="mlserver"', b"parallel_request_queue", b"model_infer_request_"),
        ports=Ports(http=8080, grpc=8081, metrics=8082),
        model_list="repository",
        min_interval=0.5,  # It renders the page on the event loop that serves requests.
        # Queued and running REST calls together. Its gRPC counters drift upward with every error.
        running=_sum("rest_server_requests_in_progress{method=POST}"),
    ),
    EngineMapping(
        name="torchserve",
        marks=(b"ts_inference_", b'Level="Host"'),
        ports=Ports(http=8080, grpc=7070, metrics=8082, management=8081),
        model_list="management",  # Which also has the queue; the page does not.
        min_interval=0.5,
    ),
)
