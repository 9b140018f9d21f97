"""The default policy's formula: the seconds that a request would add on an endpoint, its own and everyone else's.

    cost = wait + prefill + decode + overflow + eviction

    wait     = (the prefill ahead of it + any wait for a slot) * W * long
    prefill  = P(new) * (1 + stall * n) + P(least) * W
    decode   = answer * (0.7 * step + 3 * D(the n requests there) + n * D(this request))
    overflow = 8 * token price * the tokens that would not fit in the KV cache
    eviction = (P(new) - P(least)) * (2 * kv * n + 4 * L * chance(0))
               + 2 * L * token price * the sum, over the tokens that it would evict, of chance(their age)

`n` is the endpoint's load. `new` is the tokens that it would prefill, `least` the fewest that any endpoint would, and
`P` the seconds that those take. `D` is what requests add to a step: a price for each, and one for each token of their
context. `stall` is the share of a prefill for which other requests stand still, and `chance(age)` that of idle tokens
which are asked for again. `kv` is the fleet's mean KV use. With `m` its mean load times `stall`, `W` is 1 + 0.3 * m
and `L` is 1 + m. `long` is `least` over a usual prefill, from 1 to 4.

Two things adjust it. Where prefill pods take a share of the work, `prefill` is only the rest. And on an endpoint with
unused cache, `new` is let off as many tokens as were lately lost to eviction, or would be on the best holder.
"""

from collections.abc import Sequence

import epp
from epp.experimental import Costs
from epp.plugins.policy.fleet import Fleet
from epp.plugins.policy.ledger import Ledger, context_weight

WAIT_WEIGHT = 0.3
"""A second before the first token counts as one, plus this for each request on an average endpoint. A stall counts
once for each request stalled, and would otherwise outweigh any wait, at the cost of the tail."""
LONG_PROMPT_WEIGHT = 4.0
"""Long prompts make the tail, so a wait also counts in proportion to the prefill after it, up to this many times."""
MISS_WEIGHT = 2.0
"""In a full fleet, a second copy of a prefix pushes out others, so its stall is paid this many more times."""
CONTEXT_WEIGHT = 3.0
"""A slower step also keeps a request on the endpoint through more of the prefills to come."""
STEP_WEIGHT = 0.7
"""A faster endpoint draws more prefills, which take back part of what its shorter steps save."""
OVERFLOW_WEIGHT = 8.0
"""A token that does not fit in the KV cache stops the whole queue. It counts as this many prefilled."""
COPY_WEIGHT = 4.0
"""A session that moves leaves a dead copy behind, which takes the room of live ones until it ages out."""
EVICTION_WEIGHT = 2.0
"""An evicted token that is wanted again is prefilled again, and then evicts another."""
QUEUE_WEIGHT = 0.3
"""A prefill pod with a long queue will stay busy, so a prefill there also delays this share as many later requests."""

_SERVING_PARTS = ("wait", "prefill", "decode", "overflow", "eviction")
_PREFILL_PARTS = ("wait", "prefill")


def serving_costs(
    fleet: Fleet, ledgers: Sequence[Ledger], uncached: Sequence[int], prompt: int, output: float, now: float
) -> Costs:
    """For endpoints that decode. `uncached` has the tokens that each would have to prefill."""
    return Costs(_SERVING_PARTS, _serving_rows(fleet, ledgers, uncached, prompt, output, now))


def usual_cost(fleet: Fleet, ledger: Ledger, now: float) -> float:
    """What a usual request would cost on one endpoint that decodes."""
    traffic = fleet.traffic
    uncached, prompt = int(traffic.uncached_tokens), int(traffic.prompt_tokens)
    return _serving_rows(fleet, (ledger,), (uncached,), prompt, traffic.output_tokens, now)[0][0]


def _serving_rows(
    fleet: Fleet, ledgers: Sequence[Ledger], uncached: Sequence[int], prompt: int, output: float, now: float
) -> list[tuple[float, ...]]:
    speeds, traffic = fleet.speeds, fleet.traffic
    unusual, typical, step_price = speeds.unusual(now), speeds.typical, speeds.prices.steps
    token_price, context_price, attention, stall, request_price = speeds.parameters
    mean_load, mean_kv_usage = fleet.mean_use(ledgers)
    own_share = request_price + context_price * context_weight(prompt, output)
    least = min(uncached)
    least_seconds = speeds.prefill_work(least, prompt) * token_price
    local, stretch = traffic.local_prefill, 1 / (1 - traffic.prefill_share(now))

    wait_weight, crowd = 1 + WAIT_WEIGHT * mean_load * stall, 1 + mean_load * stall
    unavoidable = least_seconds * local * wait_weight
    wait_weight *= min(LONG_PROMPT_WEIGHT, max(1.0, least / traffic.uncached_tokens))
    chances = fleet.reuse.chances
    miss_weight, copy_weight = MISS_WEIGHT * mean_kv_usage, COPY_WEIGHT * crowd * chances[0]
    evicted_price = EVICTION_WEIGHT * crowd * typical * token_price * (1 + attention * prompt / 2)
    usual_context, let_off = context_weight(traffic.prompt_tokens, traffic.output_tokens), 0.0
    if len(ledgers) > 1:  # A lone endpoint is the best holder, and has nothing to be let off.
        # Otherwise a shared system prompt would keep every session on one pod, while other caches stood empty.
        holder = ledgers[uncached.index(least)].eviction_order
        let_off = fleet.reuse.lost_tokens(now) + max(0.0, least + output - holder.free_tokens)

    # The loop keeps to floats where it can, since Python's quickest arithmetic is between two of them.
    rows: list[tuple[float, ...]] = []
    for ledger, new in zip(ledgers, uncached, strict=True):
        endpoint, order = ledger.endpoint, ledger.eviction_order
        slowness = unusual.get(endpoint, typical) if unusual else typical
        load = ledger.load(now) if ledger.failures else endpoint.in_flight + ledger.bypassing
        context = float(ledger.context_tokens)
        if (unseen := load - len(ledger.bookings)) > 0.0:  # Requests that went round us, or have no prompt.
            context += unseen * usual_context
        batch = context_price * context + request_price * load
        step = slowness * (step_price + batch)
        ahead = ledger.free_at - now if ledger.free_at > now else 0.0
        if load + 1.0 > ledger.slots:
            ahead += ledger.slot_wait(load, step)
        needed = new + output
        evicts = needed > order.free_tokens
        seconds, extra = least_seconds, 0.0
        if new > least:
            seconds = new * (1 + attention * (prompt - new / 2)) * token_price
            if evicts:
                extra = seconds - least_seconds
            elif let_off < new - least:
                extra = (seconds - least_seconds) * (1 - let_off / (new - least))
        excess = ledger.kv_tokens + new + output - ledger.kv_capacity

        wait = ahead * wait_weight
        prefill = slowness * ((least_seconds + extra) * local * (1.0 + stall * load) + unavoidable)
        decode = slowness * output * (STEP_WEIGHT * step_price + CONTEXT_WEIGHT * batch + load * own_share)
        overflow = OVERFLOW_WEIGHT * excess * token_price * slowness if excess > 0.0 else 0.0
        eviction = slowness * extra * (miss_weight * load + copy_weight)
        if evicts and copy_weight:
            eviction += evicted_price * order.expected_loss(needed, chances, now)

        first_token = (ahead if ahead > 1.5 * step else 1.5 * step) + seconds * slowness
        token = (step + slowness * own_share) * stretch
        total = wait + prefill + decode + overflow + eviction
        rows.append((total, wait, prefill, decode, overflow, eviction, first_token, token))
    return rows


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


def split_costs(
    fleet: Fleet,
    decoder: tuple[epp.Endpoint, int],
    prefillers: tuple[Sequence[epp.Endpoint], Sequence[int]],
    prompt: int,
    transfer: float,
    now: float,
) -> tuple[float, float]:
    """What a prefill costs on the decode pod, and on the best prefill pod. Each comes with its uncached tokens."""
    speeds, traffic, (endpoint, new) = fleet.speeds, fleet.traffic, decoder
    ledger, token_price = fleet.ledgers[endpoint], speeds.prices.prefill_tokens
    stalled = speeds.parameters.stall * ledger.load(now)
    wait_weight = 1 + WAIT_WEIGHT * stalled
    # A decode pod prefills too seldom to be measured well. Taking it for quicker than it is would swamp it.
    slowness = max(speeds.slowness(endpoint, now), min(speeds.slowness(each, now) for each in prefillers[0]))
    seconds = slowness * speeds.prefill_work(new, prompt) * token_price
    local = (max(0.0, ledger.free_at - now) + seconds) * wait_weight + seconds * (1 + stalled)

    costs = prefill_costs(fleet, [fleet.ledgers[each] for each in prefillers[0]], prefillers[1], prompt, now)
    parts = costs.parts(costs.index(1.0))
    wait, seconds = parts["wait"], parts["prefill"] / 2
    queued_behind = QUEUE_WEIGHT * wait / (traffic.uncached_tokens * token_price * speeds.typical)
    return local, (wait + seconds * (1 + queued_behind) + transfer) * wait_weight
