import pytest

import epp
from epp.experimental import ModelInfo
from epp.plugins.models.screener import ModelScreener
from epp.testing import make_endpoint, make_plugin
from tests.harness.inprocess import make_director, make_endpoints, route


def holder(name, **models):
    return make_endpoint(name, models={model: ModelInfo(versions=frozenset(each)) for model, each in models.items()})


def screen(pool, model, version="", protocol="oip", operation="infer", offered=None):
    request = epp.Request(
        protocol=protocol, operation=operation, model=model, target_model=model, model_version=version
    )
    return [endpoint.name for endpoint in make_plugin(ModelScreener, endpoints=pool).screen(request, offered or pool)]


def refusal(*args, **kwargs):
    with pytest.raises(epp.Reject) as caught:
        screen(*args, **kwargs)
    return caught.value


def test_keeps_the_holders_of_the_model_and_version():
    pool = [holder("a", m="12"), holder("b", m="2", n="1"), holder("c", n=""), holder("d")]
    assert screen(pool, "m") == ["a", "b"]
    assert screen(pool, "m", "1") == ["a"]
    assert screen(pool, "n", "7") == ["c"]  # Its server names no versions.
    assert screen(pool, "") == ["a", "b", "c", "d"]


def test_an_unreadable_list_stays_eligible():
    pool = [holder("a", m="1"), holder("b"), make_endpoint("unknown")]
    assert screen(pool, "m") == ["a", "unknown"]
    assert screen(pool, "other") == ["unknown"]


def test_what_no_pod_holds_is_404():
    pool = [holder("a", m="1")]
    assert (refusal(pool, "x").status, refusal(pool, "x").message) == (404, "model 'x' is not loaded on any endpoint")
    assert refusal(pool, "m", "2").message == "version '2' of model 'm' is not loaded on any endpoint"
    assert len(refusal(pool, "x" * 10_000).message) < 300


def test_a_pod_that_is_loading_the_model_gets_none_of_it_and_alone_means_try_again():
    loading = make_endpoint("new", models={}, loading_models=frozenset({"m"}))
    assert screen([holder("old", m="1"), loading], "m") == ["old"]
    refused = refusal([loading], "m")
    assert (refused.status, refused.retry_after, refused.message) == (503, 1, "model 'm' is still loading")


def test_a_holder_outside_the_subset_hint_is_not_a_404():
    pool = [holder("a", m="1"), holder("b")]
    assert refusal(pool, "m", offered=pool[1:]).status == 503


def test_servers_that_may_ignore_or_alias_a_name_answer_for_themselves():
    pool = [holder("a", base=""), holder("b", base="", adapter="")]
    assert screen(pool, "adapter", protocol="openai") == ["b"]
    assert screen(pool, "any-alias", protocol="openai") == ["a", "b"]
    assert screen(pool, "x", operation="model-ready") == ["a", "b"]


def test_an_unlisted_name_in_a_text_api_is_not_sent_to_a_tensor_server():
    pool = [holder("llm", base=""), make_endpoint("triton", engine="triton", models={"fronted": ModelInfo()})]
    assert screen(pool, "any-alias", protocol="openai") == screen(pool, "", protocol="openai") == ["llm"]
    assert screen(pool, "fronted", protocol="openai") == screen(pool[1:], "any-alias", protocol="openai") == ["triton"]


def test_the_rewritten_name_is_the_one_that_must_be_held():
    pool = [holder("a", public=""), holder("b", private="")]
    request = epp.Request(protocol="oip", model="public", target_model="private")
    assert make_plugin(ModelScreener).screen(request, pool) == pool[1:]


class CountedModels(dict):
    lookups = 0

    def get(self, name):
        CountedModels.lookups += 1
        return super().get(name)


def test_the_pool_is_walked_once_for_each_change_and_not_for_each_request():
    director = make_director(
        "plugins: [{type: random-picker}]", make_endpoints(200, models=CountedModels(m=ModelInfo()))
    )
    route(director)
    before = CountedModels.lookups
    for _ in range(50):
        route(director)
    assert CountedModels.lookups == before

    for endpoint in director.pool.endpoints[1:]:
        director.context.report_models(endpoint, {})
    assert {route(director).response.endpoint.name for _ in range(10)} == {"pod-0"}
