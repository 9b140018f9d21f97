import asyncio

import pytest

from epp.api.errors import SetupError
from tests.harness.inprocess import make_director, open_exchange

CONFIG = """
plugins:
- {type: burst-prefix-cache-producer, parameters: {windowDurationMs: 1, blockSizeTokens: 1, %s}}
- {type: prefix-cache-scorer, parameters: {prefixMatchInfoProducerName: burst-prefix-cache-producer}}
"""


async def burst(director, prompts):
    """Each letter is a block. Returns each request's pod, or `-` where it had no match."""
    opened = [open_exchange(director, {"prompt": "".join(letter * 4 for letter in text)}) for text in prompts.split()]
    await asyncio.gather(*(waiting for _, waiting in opened))
    pods = ""
    for exchange, _ in opened:
        scores = exchange.record.profiles["default"].scorings[0].scores
        assert sum(scores) in (0, 1)
        pods += exchange.response.endpoint.name[-1] if any(scores) else "-"
        director.close(exchange)
    assert not director.context.metrics.counters["epp_plugin_errors_total"].series
    return pods


@pytest.mark.parametrize(
    ("parameters", "pods", "prompts", "expected"),
    [
        ("", 3, "a b a b c a", "0101-0"),
        ("", 3, "a a bb bb", "1100"),
        ("maxPerReplica: 2", 3, "a a a a a", "00112"),
        ("maxPerReplica: 1", 2, "a a a a a", "01010"),
        ("maxPrefixTokensToMatch: 2", 2, "aab aac ab", "00-"),
        ("maxBatchSize: 2", 1, "a a a", "00-"),
        # A fair share is 3: the group and one more.
        ("minColocateBlocks: 2", 2, "abc abc abd abe abf ax", "00011-"),
        # Four requests against two, but six blocks against two.
        ("balanceBy: requests", 2, "aaaaaa aaaaaa bb bb bb bb c c", "00111100"),
        ("balanceBy: tokens", 2, "aaaaaa aaaaaa bb bb bb bb c c", "00111111"),
    ],
)
async def test_a_window_is_placed_together(parameters, pods, prompts, expected):
    assert await burst(make_director(CONFIG % parameters, pods), prompts) == expected


async def test_nothing_outlives_a_window_and_a_client_that_leaves_spoils_none():
    director = make_director(CONFIG % "")
    leaver, waiting = open_exchange(director)
    await asyncio.sleep(0)
    director.close(leaver)
    assert (await burst(director, "a a"), await burst(director, "a"), waiting.cancelled()) == ("00", "-", True)


@pytest.mark.parametrize("parameters", ["maxPerReplica: 0", "maxBatchSize: -2", "balanceBy: bytes"])
def test_bad_parameters_are_refused(parameters):
    with pytest.raises(SetupError, match=parameters.partition(":")[0]):
        make_director(CONFIG % parameters)
