from tests.harness.inprocess import make_director, route

CONFIG = """
plugins:
- {type: mm-embeddings-cache-producer, parameters: {cacheSizeInMBPerServer: 6}}
- {type: mm-embeddings-cache-scorer}
"""


def send(director, images, text="Describe"):
    parts = [{"type": "image_url", "image_url": {"url": f"https://example.com/{name}"}} for name in images]
    body = {"messages": [{"role": "user", "content": [{"type": "text", "text": text}, *parts]}]}
    return route(director, body, "/v1/chat/completions")


def best_score(exchange):
    return max(exchange.record.profiles["default"].scorings[0].scores)


def test_the_score_is_the_share_of_distinct_items_that_a_pod_holds():
    director = make_director(CONFIG, 4)
    home = send(director, "ab").response.endpoint
    again = send(director, "aaac", "Other words")
    assert (again.response.endpoint, best_score(again)) == (home, 0.5)
    assert best_score(send(director, "")) == 0

    metrics = director.context.metrics
    assert [count.value for count in metrics.counters["llm_d_epp_encoder_cache_queries_total"].series.values()] == [4]
    hits = metrics.counters["llm_d_epp_encoder_cache_hits_total"].series
    assert {labels[2:]: count.value for labels, count in hits.items()} == {(f"default/{home.name}", "image"): 1}
    (ratios,) = metrics.histograms["llm_d_epp_encoder_cache_hit_ratio"].series.values()
    assert (sum(ratios.counts), ratios.total) == (8, 0.5)
    director.pool.replace([])
    assert not hits


def test_six_megabytes_hold_the_three_items_used_last_until_the_server_restarts():
    director = make_director(CONFIG, 1)
    assert [best_score(send(director, images)) for images in ("abc", "a", "d", "acd", "b")] == [0, 1, 0, 1, 0]
    director.pool.note_cache_emptied(director.pool.endpoints[0])
    assert best_score(send(director, "b")) == 0
