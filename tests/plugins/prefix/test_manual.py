import re

from epp.experimental import PrefixIndex
from tests.harness.inprocess import make_director
from tests.harness.tools import ROOT

PAGE = (ROOT / "docs/prefix-caches.md").read_text()


def test_the_configs_use_kv_events_and_have_the_metrics_that_the_page_lists():
    declared = set()
    *configs, burst = re.findall(r"^```yaml\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
    make_director(burst)
    for config in configs:
        context = make_director(config).context
        assert context.require(PrefixIndex).type_name == "precise-prefix-cache-producer"
        declared |= {*context.metrics.counters, *context.metrics.gauges}
    listed = set(re.findall(r"`((?:llm_d_)?epp_\w+)`", PAGE))
    assert len(listed) >= 10 and listed <= declared
