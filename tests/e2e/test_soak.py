from tests.soak import traffic
from tests.soak.run import Soak


async def test_a_short_soak(tmp_path, cluster, transport):
    report = await Soak(tmp_path, cluster, transport, total=2000, rounds=1).run()
    assert set(report.requests) == {"none", *traffic.FAULTS}
    assert set(report.faults) == {
        "pods removed",
        "scrapes spoiled",
        "API server restarts",
        "Valkey outages",
        "sick pods",
        "overloads",
    }
