"""The manual's figure for the memory of a full prefix index."""

import re
import tracemalloc
from random import Random

import pytest

from epp.plugins.prefix.tree import MAX_PROMPTS_PER_HOLDER
from tests.harness.inprocess import make_director
from tests.harness.prefixes import gauge, serve
from tests.harness.tools import ROOT


def test_an_endpoints_full_index_takes_no_more_than_the_manual_allows():
    """The worst case has as many prompts as an endpoint may have, which between them fill its blocks."""
    allowed = int(re.search(r"(\d+) MiB for each endpoint", (ROOT / "docs/deploying.md").read_text())[1])
    director = make_director("plugins: [{type: approx-prefix-cache-producer, parameters: {autoTune: false}}]", 1)
    random = Random(0)
    serve(director, {"prompt": "warms up"})
    tracemalloc.start()
    try:
        for _ in range(MAX_PROMPTS_PER_HOLDER + 100):
            serve(director, {"prompt": random.randbytes(1900).hex()})
        used, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert sum(gauge(director, "llm_d_epp_prefix_indexer_size").values()) == pytest.approx(31250, rel=0.05)
    assert used / 2**20 < 1.15 * allowed
