from tests.harness.inprocess import make_director, route


def test_sampled_timers_still_count_every_call():
    director = make_director("plugins: [{type: 'tests.harness.faulty:Faulty', name: it}]")
    durations = director.context.metrics.histograms["llm_d_epp_plugin_duration_seconds"]

    def calls_counted_after(requests):
        for _ in range(requests):
            director.close(route(director))
        return sum(durations["Validation", "tests.harness.faulty:Faulty", "it"].counts)

    assert [calls_counted_after(requests) for requests in (256, 15, 1)] == [256, 256, 272]
