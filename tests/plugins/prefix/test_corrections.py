"""What the approximate index learns from the usage in responses."""

import itertools
from random import Random

import pytest

import epp
from epp.plugins.parsers.responses import UsageReader
from epp.plugins.prefix.producer import ApproxPrefixCacheProducer
from epp.testing import make_endpoint
from tests.harness.inprocess import make_director
from tests.harness.prefixes import counted, held, serve

TOTALS = [f"epp_prefix_{name}_tokens_total" for name in ("prompt", "predicted", "reported", "sent", "expected")]


@pytest.fixture
def director():
    return make_director("plugins: [{type: prefix-cache-scorer}]", 1, now=itertools.count().__next__)


def document(name):
    return {"model": "m", "prompt": f"{name:8}" * 512}


def ask(director, name, cached=0, tokens=1024):
    serve(director, document(name), prompt_tokens=tokens, cached_tokens=cached)


def known(director, names):
    return "".join(name for name in names if held(director, document(name)) == [1])


def test_predicted_and_reported_hits_are_counted_by_endpoint_while_it_is_in_the_pool(director):
    ask(director, "a", tokens=2000)
    ask(director, "a", cached=1500, tokens=2000)
    serve(director, document("a"), prompt_tokens=2000)
    assert [counted(director, name, "pod-0") for name in TOTALS] == [4000, 2000, 1500, 3072, 2048]
    director.pool.replace([])
    assert [counted(director, name) for name in TOTALS] == [0] * 5


@pytest.mark.parametrize(("bytes_per_token", "documents"), [(2, 4), (4, 8), (8, 16)])
def test_capacity_is_in_the_servers_tokens(director, bytes_per_token, documents):
    director.pool.record_metrics(*director.pool.endpoints, epp.ServerMetrics(block_size=16, block_count=540), 0)
    for number in range(100):
        serve(director, document(number), prompt_tokens=4096 // bytes_per_token)
    assert sum(held(director, document(number)) == [1] for number in range(100)) == documents


def test_a_count_that_cannot_be_the_prompts_teaches_nothing(director):
    for name in "abab":
        ask(director, name, tokens=90_000)
    producer = director.context.require(ApproxPrefixCacheProducer)
    assert (producer.mirror(*director.pool.endpoints).capacity, known(director, "ab")) == (2_000_000, "ab")


def test_two_misses_forget_all_that_is_older_than_both(director):
    for name in "abcdefg":
        ask(director, name)
    ask(director, "e")
    assert known(director, "abcdefg") == "abcdefg"
    ask(director, "c")
    assert known(director, "abcdefg") == "cdefg"


def test_a_hit_on_something_as_old_shows_that_a_miss_was_no_eviction(director):
    for name in "abcdefg":
        ask(director, name)
    for name, cached in (("e", 0), ("b", 1008), ("f", 0)):
        ask(director, name, cached)
    assert known(director, "abcdefg") == "abcdefg"


def test_the_capacity_of_a_server_that_reports_none_is_learned(director):
    cache, random = {}, Random(0)

    def shares(requests):
        before = [counted(director, name) for name in TOTALS]
        for name in random.choices(range(40), k=requests):
            ask(director, name, cached=1008 if cache.pop(name, False) else 0)
            cache[name] = True
            if len(cache) > 10:
                del cache[next(iter(cache))]
        prompt, predicted, reported, *_ = (
            counted(director, name) - was for name, was in zip(TOTALS, before, strict=True)
        )
        return predicted / prompt, reported / prompt

    shares(150)
    predicted, reported = shares(300)
    assert abs(predicted - reported) < 0.15 and reported < 0.3, "uncorrected, it would predict every prompt"


def test_a_restarted_or_woken_engine_is_credited_with_nothing(director):
    ask(director, "a")
    director.pool.note_cache_emptied(*director.pool.endpoints)
    assert known(director, "a") == ""


@pytest.mark.parametrize(
    "usage",
    [
        b'"input_tokens": 40, "cache_read_input_tokens": 8000, "cache_creation_input_tokens": 960',
        b'"input_tokens": 9000, "input_tokens_details": {"cached_tokens": 8000}',
        b'"prompt_tokens": 9000, "cache_read_input_tokens": 8000',
    ],
    ids=["anthropic", "responses", "both at once"],
)
def test_a_prompts_size_includes_what_was_cached_in_every_api(usage):
    endpoint = make_endpoint()
    response = epp.Response(result=epp.SchedulingResult("p", {"p": [endpoint]}), endpoint=endpoint)
    UsageReader(response).feed(b'{"usage": {%b}}' % usage, True)
    assert response.usage == epp.Usage(prompt_tokens=9000, cached_tokens=8000)
