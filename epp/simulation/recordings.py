"""Turns what a picker recorded into the trace and the engine file that `epp simulate` reads."""

import itertools
from collections.abc import Iterator, Sequence
from statistics import median_low
from typing import Any

from epp.api.forecast import Speed
from epp.simulation.engine import DEFAULT_ENGINE, ENGINES
from epp.simulation.traces import FORMAT, SMALLEST_BLOCK, VERSION
from epp.telemetry.recording import ID_BYTES, Recorded

_UNKNOWN_OUTPUT_TOKENS = 256
_ALIKE = 1.25
"""Pods whose speeds are within this factor are taken to be one kind."""


def trace_rows(requests: Sequence[Recorded]) -> Iterator[dict[str, Any]]:
    """The header, then the requests in order of arrival.

    The picker cut blocks by bytes. One factor turns all of them into the model's tokens, so that shared prefixes still
    end in the same place. An answer of unknown length gets that of another.
    """
    requests = sorted(requests, key=lambda request: request.arrived_at)
    cut_at, estimated = max(request.block_tokens for request in requests), sum(r.estimated_tokens for r in requests)
    block_size = max(SMALLEST_BLOCK, round(cut_at * sum(r.prompt_tokens for r in requests) / max(1, estimated)))
    known = [request.output_tokens for request in requests if request.output_tokens]
    stand_ins = itertools.cycle(known or [_UNKNOWN_OUTPUT_TOKENS])
    answered_at: dict[str, float] = {}
    numbers: dict[bytes, int] = {}
    yield {"format": FORMAT, "version": VERSION, "block_size": block_size}
    for request in requests:
        stride, ids = cut_at // request.block_tokens * ID_BYTES, request.block_ids
        blocks = [ids[end - ID_BYTES : end] for end in range(stride, len(ids) + 1, stride)]
        row: dict[str, Any] = {
            "timestamp": _milliseconds(request.arrived_at - requests[0].arrived_at),
            "input_length": request.estimated_tokens * block_size // cut_at,
            "output_length": request.output_tokens or next(stand_ins),
            "hash_ids": [numbers.setdefault(block, len(numbers)) for block in blocks],
        }
        if request.session:
            pause = max(0.0, request.arrived_at - answered_at.get(request.session, request.arrived_at))
            row |= {"session_id": request.session, "delay": _milliseconds(pause)}
            answered_at[request.session] = request.ended_at
        yield row | {name: value for name in ("priority", "tenant") if (value := getattr(request, name))}


def engine_text(speeds: Sequence[Speed]) -> str:
    """One YAML document if the pods are alike, and otherwise one for each."""
    relatives = [speed.relative for speed in speeds]
    if max(relatives) <= _ALIKE * min(relatives) and len({speed.kv_tokens for speed in speeds}) == 1:
        speeds = [speeds[relatives.index(median_low(relatives))]]
    return "# What the picker had learned of its pods, for epp simulate --engine.\n" + "---\n".join(
        map(_engine, speeds)
    )


def _engine(speed: Speed) -> str:
    guess = f"{ENGINES[DEFAULT_ENGINE].kv_tokens}  # A guess: the pod does not report it."
    fields = {
        "version": 1,
        "step": f"{max(1e-4, 1e3 * speed.step_seconds):.4f}ms",
        "prefillToken": f"{1e6 * speed.prefill_token_seconds:.4f}us",
        "attention": f"{1e9 * speed.attention_pair_seconds:.4f}ns",
        "contextToken": f"{1e9 * speed.context_token_seconds:.4f}ns",
        "decodingRequest": f"{1e6 * speed.decoding_request_seconds:.4f}us",
        "kvTokens": speed.kv_tokens or guess,
        "slots": speed.slots,
        "prefillStalls": "false" if speed.stall_share < 0.5 else None,
    }
    return "".join(f"{name}: {value}\n" for name, value in fields.items() if value is not None)


def _milliseconds(seconds: float) -> float:
    return round(1000 * seconds, 3)
