from benchmarks.cost import kv_events


def test_it_runs_at_a_tiny_size(tmp_path):
    assert 390_000 < len(kv_events.long_chat()) < 410_000
    cores, _, total = kv_events.events("tags", pods=2, capacity=1000, seconds=0.2, folder=tmp_path)
    assert cores > 0 and total > 0
