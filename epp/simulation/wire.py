"""What the picker sees of a simulated request: a streamed OpenAI completion."""

import math
from functools import lru_cache

from epp.api.request import BYTES_PER_TOKEN
from epp.api.slot import Slot
from epp.requestcontrol.headers import FAIRNESS_ID, OBJECTIVE
from epp.simulation.clients import Turn
from epp.simulation.engine import Job
from epp.simulation.scenario import Slo
from epp.simulation.workloads import Arrival

RESPONSE_HEADERS = {":status": "200", "content-type": "text/event-stream"}
TOKEN_EVENT = b'data: {"choices":[{"text":"word"}]}\n\n'
SESSION_HEADERS = ("x-session-id", "session-id")
ARRIVAL: Slot[Arrival] = Slot()
"""What a request was made from."""


def request_headers(turn: Turn, number: int, slo: Slo) -> dict[str, str]:
    """A priority is sent as the objective that has its number for a name."""
    arrival, session = turn.arrival, turn.session
    headers = {":method": "POST", ":path": "/v1/completions", "content-type": "application/json", **session.echoed}
    headers["x-request-id"] = str(number)
    if session.id:
        headers.update(dict.fromkeys(SESSION_HEADERS, session.id))
    if arrival.priority:
        headers[OBJECTIVE[0]] = str(arrival.priority)
    if arrival.tenant:
        headers[FAIRNESS_ID[0]] = arrival.tenant
    for name, seconds in (("ttft", slo.ttft_limit(arrival.prompt_tokens)), ("tpot", slo.tpot)):
        if seconds < math.inf:
            headers[f"x-llm-d-slo-{name}-ms"] = str(max(1, round(seconds * 1000)))
    return headers


def request_body(arrival: Arrival, number: int) -> bytes:
    """It has no `max_tokens`, which would tell a policy how long the answer is going to be."""
    size, blocks = arrival.block_tokens * BYTES_PER_TOKEN, arrival.blocks
    whole, rest = divmod(arrival.prompt_tokens * BYTES_PER_TOKEN, size)
    if len(blocks) > whole:
        tail = _shared_text(blocks[whole], size)[:rest]
    else:
        tail = _repeated(b"%-8x unique " % number, rest + (whole - len(blocks)) * size)
    shared = [_shared_text(block, size) for block in blocks[:whole]]
    return b"".join([b'{"model":"simulated","stream":true,"prompt":"', *shared, tail, b'"}'])


def last_events(job: Job) -> bytes:
    usage = b'"prompt_tokens":%d,"completion_tokens":%d' % (job.prompt_tokens, job.output_tokens)
    return b'data: {"choices":[],"usage":{%b}}\n\ndata: [DONE]\n\n' % usage


@lru_cache(maxsize=16384)
def _shared_text(block: int, size: int) -> bytes:
    return _repeated(b"shared %8x " % block, size)


def _repeated(word: bytes, size: int) -> bytes:
    return (word * (size // len(word) + 1))[:size]
