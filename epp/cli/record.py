"""`epp record`: saves a running picker's traffic, and the engine that it has learned, for `epp simulate`."""

import argparse
import contextlib
import gzip
import json
import os
import shlex
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean

import msgspec

from epp.api.errors import SetupError
from epp.cli.remote import Remote, add_connection_flags
from epp.cli.values import count, duration
from epp.simulation.recordings import engine_text, trace_rows
from epp.telemetry.recording import Batch, Poll, Recorded

_POLL_SECONDS = 0.5
_LONGEST_DRAIN_SECONDS = 60


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="epp record",
        description="Saves the shape of a running picker's traffic, with no text, as a trace for epp simulate.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("trace", type=Path, metavar="FILE", help="the trace to write; NAME.engine.yaml goes beside it")
    add("--duration", type=duration, default="10m", help="how long to record; Ctrl-C stops sooner (default: 10m)")
    add("--limit", type=count, default=100_000, metavar="N", help="stop after N requests (default: 100000)")
    add_connection_flags(parser)
    flags = parser.parse_args(arguments)
    trace: Path = flags.trace
    if trace.is_dir() or not os.access(trace if trace.exists() else trace.parent, os.W_OK):
        raise SetupError(f"cannot write {trace}; name a file in a folder that you may write to")

    session = _Session(Remote(flags))
    print(f"Recording for {flags.duration:g} s. Ctrl-C stops sooner.", file=sys.stderr, flush=True)
    session.record(flags.duration, flags.limit)
    requests = sorted(session.requests, key=lambda request: request.arrived_at)[: flags.limit]
    if not requests:
        raise SetupError("the picker saw no request for generated text, so nothing was written")
    try:
        _save(trace, requests, session.latest)
    except OSError as error:
        raise SetupError(f"cannot write {error.filename or trace}: {error.strerror}") from None
    return 0


class _Session:
    """One recording, from the command's side."""

    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self.requests: list[Recorded] = []
        self.latest = self._call(Poll())

    def record(self, seconds: float, limit: float) -> None:
        """What was recorded is kept, even if the picker goes away."""
        try:
            with contextlib.suppress(KeyboardInterrupt):
                self._poll_for(seconds, Poll(self.latest.recording), lambda: len(self.requests) < limit)
            # Leaving out the answers still under way would leave out the longest.
            with contextlib.suppress(KeyboardInterrupt):
                drain = Poll(self.latest.recording, "drain")
                self.latest = self._call(drain)
                self._poll_for(_LONGEST_DRAIN_SECONDS, drain, lambda: self.latest.open_requests > 0)
            self.latest = self._call(Poll(self.latest.recording, "stop"))
        except SetupError as error:
            if not self.requests:
                raise
            print(f"epp: the recording was cut short: {error}", file=sys.stderr)

    def _poll_for(self, seconds: float, poll: Poll, goes_on: Callable[[], bool]) -> None:
        deadline = time.monotonic() + seconds
        while goes_on() and (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, _POLL_SECONDS))
            self.latest = self._call(poll)

    def _call(self, poll: Poll) -> Batch:
        try:
            batch = msgspec.convert(self._remote.call("/record", body=msgspec.json.encode(poll)), Batch)
        except msgspec.ValidationError:
            raise SetupError("the picker's answer is not a recording; use the same version of epp as it runs") from None
        self.requests += batch.requests
        return batch


def _save(trace: Path, requests: Sequence[Recorded], last: Batch) -> None:
    with gzip.open(trace, "wt") if trace.suffix == ".gz" else trace.open("w") as file:
        file.writelines(json.dumps(row, separators=(",", ":")) + "\n" for row in trace_rows(requests))
    print(f"Saved {len(requests):,} requests to {trace}.")
    if served := [request for request in requests if request.served]:
        print(f"Their mean latency was {fmean(request.ended_at - request.arrived_at for request in served):.3f} s.")
    if told := [request for request in served if request.cached_tokens is not None and request.prompt_tokens]:
        hits = sum(request.cached_tokens or 0 for request in told) / sum(request.prompt_tokens for request in told)
        print(f"The servers had cached {hits:.1%} of their prompts.")
    if unknown := sum(not request.output_tokens for request in requests):
        print(f"{unknown:,} had no answer whose length the picker could see, and were given a made-up length.")
    if missed := last.dropped + last.open_requests:
        print(f"{missed:,} more were left out, since they had not ended or came too fast to fetch.")

    command = ["epp", "simulate", str(trace), "--pods", str(len(last.speeds) or 1)]
    if speeds := [speed for speed in last.speeds if speed]:
        engine = trace.with_name(trace.name.removesuffix(".gz")).with_suffix(".engine.yaml")
        engine.write_text(engine_text(speeds))
        command += ["--engine", str(engine)]
    else:
        print(
            "No engine was saved: the picker has not measured its pods. That takes the default policy or `fleet-model`."
        )
    print(f"To replay them: {shlex.join(command)}")
