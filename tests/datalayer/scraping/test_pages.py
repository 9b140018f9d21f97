import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Gauge, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from epp import ServerMetrics
from epp.api.errors import SetupError
from epp.datalayer.scraping.engines import BUILT_IN
from epp.datalayer.scraping.errors import Unreadable
from epp.datalayer.scraping.page import MAX_SAMPLES, Finder, Series
from epp.datalayer.sources.extractor import MetricsExtractor
from epp.experimental import Counters
from epp.testing import make_endpoint, make_plugin
from tests.harness.data import reference

VLLM = """\
# HELP vllm:num_requests_waiting 99 is not a sample
vllm:num_requests_waiting_by_reason{engine="0",reason="capacity"} 50
vllm:num_requests_waiting{engine="0"} 3.0
vllm:num_requests_waiting{engine="1"} 4.0
vllm:num_requests_running{engine="0"} 2
vllm:kv_cache_usage_perc{engine="0"} 0.25
vllm:kv_cache_usage_perc{engine="1"} 0.75
vllm:prefix_cache_hits_total 64
vllm:time_to_first_token_seconds_bucket{le="1"} 9
vllm:time_to_first_token_seconds_sum 1.5
vllm:time_to_first_token_seconds_count 3
vllm:lora_requests_info{max_lora="4",running_lora_adapters="a, b",waiting_lora_adapters="c"} 1.7000000002e+09
vllm:lora_requests_info{max_lora="4",running_lora_adapters="old",waiting_lora_adapters=""} 1.7000000001e+09
vllm:cache_config_info{mamba_block_size="None",block_size="16",num_gpu_blocks="900"} 1.0
"""
PAGES = {
    "vllm": (
        VLLM,
        ServerMetrics(
            waiting=7,
            running=2,
            kv_cache_usage=0.5,
            block_size=16,
            block_count=900,
            max_adapters=4,
            running_adapters=frozenset("ab"),
            waiting_adapters=frozenset("c"),
            extra={"prefix_hit_tokens_total": 64, "ttft_seconds_total": 1.5, "ttft_seconds_count": 3},
        ),
    ),
    "sglang": (
        'sglang:num_queue_reqs{tp_rank="0"} 5\nsglang:num_queue_reqs{tp_rank="1"} 5\nsglang:num_running_reqs 6\n'
        'sglang:token_usage 0.3\nsglang:cache_config_info{num_pages="70",page_size="1"} 1\n',
        ServerMetrics(waiting=5, running=6, kv_cache_usage=0.3, block_size=1, block_count=70),
    ),
    "trtllm-serve": (
        "trtllm_num_requests_waiting 1\ntrtllm_num_requests_running 2\ntrtllm_kv_cache_utilization 0.4\n"
        "trtllm_kv_cache_tokens_per_block 32\ntrtllm_kv_cache_max_blocks 500\n",
        ServerMetrics(waiting=1, running=2, kv_cache_usage=0.4, block_size=32, block_count=500),
    ),
    "triton-tensorrt-llm": (
        'nv_inference_pending_request_count{model="m"} 9\n'
        + "".join(
            f'nv_trt_llm_request_metrics{{model="m",request_type="{kind}"}} {value}\n'
            for kind, value in {"max": 64, "scheduled": 8, "waiting": 3}.items()
        )
        + "".join(
            f'nv_trt_llm_kv_cache_block_metrics{{kv_cache_block_type="{kind}",model="m"}} {value}\n'
            for kind, value in {"used": 1, "fraction": 0.1, "tokens_per": 64, "max": 200}.items()
        ),
        ServerMetrics(waiting=3, running=8, kv_cache_usage=0.1, block_size=64, block_count=200),
    ),
    "triton": (
        'nv_inference_exec_count{model="a"} 900\nnv_inference_pending_request_count{model="a"} 1\n'
        'nv_inference_pending_request_count{model="b"} 2\n',
        ServerMetrics(waiting=3),
    ),
    "mlserver": (
        'rest_server_requests_in_progress{app_name="mlserver",method="GET"} 1\n'
        'rest_server_requests_in_progress{app_name="mlserver",method="POST"} 5\n',
        ServerMetrics(running=5),
    ),
    "llamacpp": (
        "llamacpp:requests_processing 1\nllamacpp:requests_deferred 2\nllamacpp:n_decode_total 30",
        ServerMetrics(waiting=2, running=1, extra={"steps_total": 30}),
    ),
}


def engine_of(page):
    return next(engine for engine in BUILT_IN if engine.wrote(page))


def value(spec, page):
    series = Series.parse(spec)
    return series.value(Finder([series]).find(page))


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("name", PAGES)
def test_a_page_names_its_engine_and_gives_its_figures(name, line_end):
    page = PAGES[name][0].replace("\n", line_end).encode()
    assert (engine_of(page).name, engine_of(page).read(page)) == (name, PAGES[name][1])


@pytest.mark.parametrize(
    ("capture", "name", "waiting", "running"),
    [
        ("vllm-load", "vllm", 4, 2),
        ("vllm-load-lora", "vllm", 2, 2),
        ("llamacpp-load", "llamacpp", 4, 2),
        ("triton-load", "triton", 10, None),
        ("triton-overflow", "triton", 16, None),
        ("mlserver-load-rest", "mlserver", None, 9),
        ("mlserver-load-grpc", "mlserver", None, 0),
    ],
)
def test_real_pages_read_as_prometheus_reads_them(capture, name, waiting, running):
    page = reference(f"captures/{capture}.prom").read_bytes()
    engine = engine_of(page)
    metrics = engine.read(page)
    assert (engine.name, metrics.waiting, metrics.running) == (name, waiting, running)
    samples = [sample for family in text_string_to_metric_families(page.decode()) for sample in family.samples]
    assert metrics.extra == {
        key: sum(sample.value for sample in samples if sample.name == series.name.decode())
        for key, series in engine.extra.items()
        if series.name in page
    }


def test_real_adapters_cache_figures_and_torchserve():
    page = reference("captures/vllm-load-lora.prom").read_bytes()
    metrics = engine_of(page).read(page)
    assert (metrics.max_adapters, metrics.running_adapters, metrics.block_size) == (1, {"a"}, 32)
    assert engine_of(reference("captures/torchserve-load.prom").read_bytes()).name == "torchserve"


@pytest.mark.parametrize(
    ("spec", "page", "expected"),
    [
        ("m", b"m 1\nm 2\n", 1),
        ("m", b"m 1 100\nm 2 200\nm 3 150\n", 2),
        ("m", b"mm 1\nm_total 2\n# m 3\n", None),
        ("m", b"m NaN\nm +Inf\nm 1e300\nm one\nm\nm 4\n", 4),
        ("m", b'm{a="} 7"} 1\n', 1),
        ("m", b'm{a="x # y"} 1\n', 1),
        ("m", b'm{a="b"} 1 # {trace="x"} 9\n', 1),
        ('m{a="x y", b=2}', b'm{a="x y",b="1",} 1\nm{a="x y", b="2",} 2\n', 2),
        ("m{a=x}", b'm{ba="x"} 1\nm{a="xx"} 2\nm{b="a=\\"x\\""} 3\n', None),
    ],
)
def test_series_matching(spec, page, expected):
    assert value(spec, page) == expected


AWKWARD_TEXT = st.lists(st.sampled_from('abé\\"\n,}{ #=n'), max_size=30).map("".join)


@given(AWKWARD_TEXT, AWKWARD_TEXT, st.floats(-1e15, 1e15))
def test_whatever_prometheus_writes_is_read_back(before, wanted, number):
    registry = CollectorRegistry()
    Gauge("m", "help", ["a", "b"], registry=registry).labels(before, wanted).set(number)
    (sample,) = Finder([Series(b"m")]).find(generate_latest(registry))[b"m"]
    assert (sample.label("a"), sample.label("b"), sample.value) == (before, wanted, number)


@given(st.integers(0, len(VLLM)), st.integers(0, 20), st.binary(max_size=20) | st.sampled_from([b"-", b"9" * 5000]))
def test_a_damaged_page_gives_sane_figures_or_none(start, length, rubbish):
    with contextlib.suppress(Unreadable):
        metrics = BUILT_IN[0].read(VLLM.encode()[:start] + rubbish + VLLM.encode()[start + length :])
        assert 0 <= (metrics.kv_cache_usage or 0) <= 1
        assert all(0 <= (figure or 0) < 1e19 for figure in (metrics.waiting, metrics.running, metrics.block_count))


def test_a_flood_of_samples_is_refused():
    with pytest.raises(Unreadable):
        value("m", b"m 1\n" * (MAX_SAMPLES + 1))


def read(page):
    return engine_of(page.encode()).read(page.encode())


@pytest.mark.parametrize(
    ("ranks", "waiting", "usage", "blocks"),
    [
        ([(f'tp_rank="{n}",moe_ep_rank="{n}"', 6, 0.5) for n in range(4)], 6, 0.5, 100),
        ([(f'dp_rank="{n}",tp_rank="{n}"', queue, n / 4) for n, queue in enumerate((0, 20, 7, 13))], 40, 0.375, 400),
        ([(f'dp_rank="{n // 2}",tp_rank="{n}"', (2, 9)[n // 2], 0.5) for n in range(4)], 11, 0.5, 200),
        (
            [(f'dp_rank="0",priority="{name}"', queue, 0.5) for name, queue in (("1", 2), ("", 5), ("2", 3))],
            5,
            0.5,
            100,
        ),
    ],
    ids=["tensor-parallel", "data-parallel", "both", "by priority"],
)
@pytest.mark.parametrize(
    "names",
    [
        "sglang:num_queue_reqs sglang:token_usage sglang:page_size sglang:num_pages",
        "trtllm_num_requests_waiting trtllm_kv_cache_utilization trtllm_kv_cache_tokens_per_block "
        "trtllm_kv_cache_max_blocks",
    ],
    ids=["sglang", "trtllm"],
)
def test_each_data_parallel_rank_counts_once(names, ranks, waiting, usage, blocks):
    lines = [
        f"{name}{{{labels}}} {figure}\n"
        for labels, queue, used in ranks
        for name, figure in zip(names.split(), (queue, used, 16, 100), strict=True)
    ]
    metrics = read("".join(lines))
    assert (metrics.waiting, metrics.kv_cache_usage, metrics.block_size, metrics.block_count) == (
        *(waiting, usage, 16, blocks),
    )


def test_the_newest_adapters_are_found_among_any_number_of_old_ones():
    line = 'vllm:lora_requests_info{{max_lora="4",running_lora_adapters="{}",waiting_lora_adapters=""}} {}\n'.format
    old = "".join(line(f"old-{n}", 1.6e9 + n) for n in range(MAX_SAMPLES))
    metrics = read(old + line("broken", "NaN") * 20 + VLLM + old)
    assert (metrics.waiting, metrics.running_adapters) == (7, {"a", "b"})


@pytest.mark.parametrize(("tokens", "blocks"), [("None", 900), ("1600", 200)])
def test_a_hybrid_models_cache_holds_what_vllm_says_and_not_blocks_times_size(tokens, blocks):
    labels = f'block_size="16",kv_cache_size_tokens="{tokens}",num_gpu_blocks="900"'
    assert read("".join(f'vllm:cache_config_info{{engine="{n}",{labels}}} 1\n' for n in range(2))).block_count == blocks


def test_tritons_vllm_backend_is_triton():
    page = (
        '# TYPE vllm:prompt_tokens_total counter\nvllm:prompt_tokens_total{model="m",version="1"} 10\n'
        'nv_inference_pending_request_count{model="m",version="1"} 3\n'
    )
    assert (engine_of(page.encode()).name, read(page).waiting, read(page).counters.prompt_tokens) == ("triton", 3, 10)


@pytest.mark.parametrize(
    ("page", "prompt", "computed", "cached"),
    [
        ("vllm:prompt_tokens_total 100\nvllm:prompt_tokens_cached_total 60\n", 100, 40, 60),
        ("sglang:prompt_tokens_total 100\nsglang:cached_tokens_total 60\n", 100, 40, 60),
        ("llamacpp:prompt_tokens_total 40\nllamacpp:prompt_tokens_cached_total 60\n", 100, 40, 60),
        ("llamacpp:prompt_tokens_total 40\n", None, 40, None),
    ],
)
def test_counters_have_one_meaning_on_every_engine(page, prompt, computed, cached):
    metrics = read(page)
    assert metrics.counters == Counters(prompt_tokens=prompt, computed_tokens=computed, cached_tokens=cached)
    assert metrics.extra["prompt_tokens_total"] == float(page.split()[1])


def test_a_real_page_gives_its_model_start_time_and_cache():
    metrics = read(reference("captures/vllm-0.35-metrics.prom").read_text())
    assert (metrics.base_model, metrics.started_at, metrics.asleep) == ("smol", 1.79821317392e09, False)
    assert (metrics.block_size * metrics.block_count, metrics.counters.computed_tokens) == (2080, 1370)


def test_a_page_with_only_a_start_time_is_unreadable():
    with pytest.raises(Unreadable):
        BUILT_IN[0].read(b"process_start_time_seconds 1\n")


def test_a_custom_metric_alone_adds_to_the_mapping():
    mine = {"name": "vllm", "customMetrics": [{"attributeKey": "memory", "metricSpec": "process_memory"}]}
    engine = make_plugin(MetricsExtractor, {"engineConfigs": [mine]}).engines["vllm"]
    metrics = engine.read(f"{VLLM}process_memory 5\n".encode())
    assert (metrics.waiting, metrics.max_adapters, metrics.block_count, metrics.extra["memory"]) == (7, 4, 900, 5)
    assert not engine.wrote(b"sglang:num_queue_reqs 1\nprocess_memory 5\n")


def test_a_configured_engine_replaces_the_whole_mapping():
    mine = {
        "name": "vllm",
        "queuedRequestsSpec": "vllm:num_requests_waiting{engine=1}",
        "customMetrics": [{"attributeKey": "blocked", "metricSpec": "vllm:num_requests_waiting_by_reason"}],
    }
    metrics = make_plugin(MetricsExtractor, {"engineConfigs": [mine]}).engines["vllm"].read(VLLM.encode())
    assert (metrics.waiting, metrics.running, metrics.max_adapters, metrics.extra["blocked"]) == (4, None, 0, 50)


def test_engine_labels():
    def engine(labels, **parameters):
        found = make_plugin(MetricsExtractor, parameters).labelled(make_endpoint(labels=labels))
        return found and found.name

    old, new = {"inference.networking.k8s.io/engine-type": "sglang"}, {"llm-d.ai/engine-type": "triton"}
    assert (engine(old), engine(old | new), engine({"llm-d.ai/engine-type": "other"})) == ("sglang", "triton", None)
    assert engine(new | {"kind": "mlserver"}, engineLabelKey="kind") == "mlserver"


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"defaultEngine": "vlm"}, "not one of vllm, sglang"),
        ({"engineConfigs": [{"name": "default"}]}, "reserved"),
        ({"engineConfigs": [{"name": "a"}, {"name": "a"}]}, "twice"),
        ({"engineConfigs": [{"name": "a", "kvUsageSpec": "m{a}"}]}, "is not a metric"),
    ],
)
def test_mistakes_in_the_extractors_parameters(parameters, cause):
    with pytest.raises((SetupError, ValueError), match=cause):
        make_plugin(MetricsExtractor, parameters)
