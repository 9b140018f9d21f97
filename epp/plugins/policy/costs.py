"""The default policy's formula: the seconds that a request would add on an endpoint, its own and everyone else's.

    cost = wait + prefill + decode + overflow

    wait     = (the prefill ahead of it + any wait for a slot) * W * long
    prefill  = P(new) * (1 + stall * n) + P(least) * W + (P(new) - P(least)) * 2 * kv * n
    decode   = answer * (0.7 * step + context price * (2 * context there + n * its own context))
    overflow = 20 * token price * the tokens that would not fit in the KV cache

`n` is the endpoint's load. `new` is the tokens that it would prefill, `least` the fewest that any endpoint would, and
`P` the seconds that those take. `stall` is the share of a prefill for which other requests stand still. `kv` is the
fleet's mean KV use, `W` is 1 + 0.4 * its mean load, and `long` is `least` over a usual prefill, from 1 to 4.
Times are the endpoint's own, as learned. The fixed numbers are pure ratios, and are explained below.
"""

from collections.abc import Sequence

from epp.experimental import Costs
from epp.plugins.policy.fleet import Fleet
from epp.plugins.policy.ledger import Ledger, context_weight

WAIT_WEIGHT = 0.4
"""A second before the first token counts as one, plus this for each request on an average endpoint. A stall counts
once for each request stalled, and would otherwise outweigh any wait, at the cost of the tail."""
LONG_PROMPT_WEIGHT = 4.0
"""Long prompts make the tail, so a wait also counts in proportion to the prefill after it, up to this many times."""
MISS_WEIGHT = 2.0
"""In a full fleet, a second copy of a prefix pushes out others, so its stall is paid this many more times."""
CONTEXT_WEIGHT = 2.0
"""A slower step also keeps a request on the endpoint through more of the prefills to come."""
STEP_WEIGHT = 0.7
"""A faster endpoint draws more prefills, which take back part of what its shorter steps save."""
OVERFLOW_WEIGHT = 20.0
"""A token that does not fit in the KV cache stops the whole queue. It counts as this many prefilled."""

_SERVING_PARTS = ("wait", "prefill", "decode", "overflow")
_PREFILL_PARTS = ("wait", "prefill")


def serving_costs(
    fleet: Fleet, ledgers: Sequence[Ledger], uncached: Sequence[int], prompt: int, output: float, now: float
) -> Costs:
    """For endpoints that decode. `uncached` has the tokens that each would have to prefill."""
    speeds, traffic = fleet.speeds, fleet.traffic
    unusual, typical, step_price = speeds.unusual(now), speeds.typical, speeds.prices.steps
    token_price, context_price, attention, stall = speeds.parameters
    mean_load = sum([ledger.endpoint.in_flight + ledger.bypassing for ledger in ledgers]) / len(ledgers)
    mean_kv_usage = sum([ledger.kv_usage for ledger in ledgers]) / len(ledgers)
    own_context = context_weight(prompt, output)
    usual_context = context_weight(traffic.prompt_tokens, traffic.output_tokens)
    least = min(uncached)
    least_seconds = speeds.prefill_work(least, prompt) * token_price
    local, stretch = traffic.local_prefill, 1 / (1 - traffic.prefill_share(now))

    wait_weight = 1 + WAIT_WEIGHT * mean_load * stall
    unavoidable = least_seconds * local * wait_weight
    wait_weight *= min(LONG_PROMPT_WEIGHT, max(1.0, least / traffic.uncached_tokens))
    miss_weight = MISS_WEIGHT * mean_kv_usage

    rows = []
    for ledger, new in zip(ledgers, uncached, strict=True):
        slowness, load = unusual.get(ledger.endpoint, typical), ledger.load(now)
        context: float = ledger.context_tokens
        if (unseen := load - len(ledger.bookings)) > 0:  # Other replicas' requests, and those that went round us.
            context += unseen * usual_context
        step = slowness * (step_price + context_price * context)
        seconds = new * (1 + attention * (prompt - new / 2)) * token_price
        ahead = ledger.free_at - now if ledger.free_at > now else 0.0
        if load + 1 > ledger.slots:
            ahead += ledger.slot_wait(load, step)
        excess = ledger.kv_tokens + new + output - ledger.kv_capacity

        wait = ahead * wait_weight
        prefill = seconds * local * (1 + stall * load) + unavoidable + (seconds - least_seconds) * miss_weight * load
        decode = output * (STEP_WEIGHT * step_price + context_price * (CONTEXT_WEIGHT * context + load * own_context))
        overflow = OVERFLOW_WEIGHT * excess * token_price * slowness if excess > 0 else 0.0
        prefill, decode = prefill * slowness, decode * slowness

        first_token = max(ahead, 1.5 * step) + seconds * slowness
        token = (step + slowness * context_price * own_context) * stretch
        rows.append((wait + prefill + decode + overflow, wait, prefill, decode, overflow, first_token, token))
    return Costs(_SERVING_PARTS, rows)


def prefill_costs(fleet: Fleet, ledgers: Sequence[Ledger], uncached: Sequence[int], prompt: int, now: float) -> Costs:
    """For endpoints that only prefill. The prefill counts twice, since later requests will queue behind it."""
    speeds, rows = fleet.speeds, []
    step_price, token_price = speeds.prices[:2]
    for ledger, new in zip(ledgers, uncached, strict=True):
        slowness, load = speeds.slowness(ledger.endpoint, now), ledger.load(now)
        unseen_tokens = max(0, load - len(ledger.bookings)) * fleet.traffic.uncached_tokens
        wait = max(0, ledger.free_at - now) + slowness * ((load + 1) * step_price + unseen_tokens * token_price)
        seconds = slowness * speeds.prefill_work(new, prompt) * token_price
        rows.append((wait + 2 * seconds, wait, 2 * seconds, wait + seconds, 0.0))
    return Costs(_PREFILL_PARTS, rows)
