"""A model of one LLM server: continuous batching, chunked prefill, a prefix cache, and waiting for KV space.

It runs on the event loop's clock, real or virtual. Steps that only decode are taken many at a time, in closed form,
so a request costs a few timers however long its answer is.
"""

import asyncio
import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from random import Random

from epp.simulation.kv_cache import KvCache


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineSpec:
    """A step takes `step_seconds`, plus each of the other four times for every unit that it works on."""

    step_seconds: float
    prefill_token_seconds: float
    context_token_seconds: float = 0.0
    decoding_request_seconds: float = 0.0
    attention_seconds: float = 0.0
    """For each pair of a prefilled token and a token before it."""
    kv_tokens: int
    chunk_tokens: int = 8192
    max_running: int = 1024
    overlaps: bool = False
    """A step takes the larger of its memory time (the step and its contexts) and its compute time, not their sum."""
    noise: float = 0.0
    """The standard deviation of a step's time, as a share of it."""
    preempts: bool = False
    """KV space is taken token by token, and when it runs out the newest request starts again."""
    prefill_stalls: bool = True
    """If false, each prompt is prefilled beside the batch, and holds up no other request."""
    counts_steps: bool = True
    """Whether its metrics have a step counter."""

    def at_speed(self, speed: float) -> "EngineSpec":
        return replace(
            self,
            step_seconds=self.step_seconds / speed,
            prefill_token_seconds=self.prefill_token_seconds / speed,
            context_token_seconds=self.context_token_seconds / speed,
            decoding_request_seconds=self.decoding_request_seconds / speed,
            attention_seconds=self.attention_seconds / speed,
        )

    def prefill_seconds(self, tokens: int, after: int) -> float:
        """The time to compute `tokens` of a prompt, of which `after` are already in the cache."""
        return tokens * (self.prefill_token_seconds + self.attention_seconds * (after + tokens / 2))


# On two H100s, llm-d's reference deployment.
_QWEN3_32B = EngineSpec(step_seconds=13e-3, prefill_token_seconds=63e-6, context_token_seconds=50e-9, kv_tokens=307_328)
DEFAULT_ENGINE = "qwen3-32b"
ENGINES = {
    "qwen3-32b": _QWEN3_32B,
    # On one H100, as the inference-sim project fitted it.
    "qwen3-14b": EngineSpec(
        step_seconds=13.578e-3, prefill_token_seconds=39.4e-6, decoding_request_seconds=27.3e-6, kv_tokens=281_600
    ),
    "linear": _QWEN3_32B,
    # The model's arithmetic sets attention against the rest, and a prompt of 8,192 tokens takes as long as above.
    "rough": replace(
        _QWEN3_32B,
        prefill_token_seconds=56e-6,
        decoding_request_seconds=56e-6,
        attention_seconds=1.8e-9,
        max_running=64,
        overlaps=True,
        noise=0.15,
        preempts=True,
    ),
    "slots": replace(
        _QWEN3_32B,
        context_token_seconds=0.0,
        decoding_request_seconds=0.5e-3,
        max_running=8,
        prefill_stalls=False,
        counts_steps=False,
    ),
}
TRANSFER_SECONDS, TRANSFER_TOKEN_SECONDS = 10e-3, 5e-6
"""The time to fetch a prompt's KV from a prefill pod, and to add for each token that is not cached here."""


@dataclass(eq=False, slots=True, kw_only=True)
class Job:
    prompt_tokens: int
    output_tokens: int
    """At least 1."""
    blocks: Sequence[Hashable] = ()
    """An id for each whole block of the prompt. An id stands for its block and all that came before it."""
    on_progress: Callable[["Job"], object]
    """Called at the first token and the last, which may be one call, or at each if the engine has `every_token`."""
    prefilled_elsewhere: bool = False

    cached_tokens: int = 0
    generated: int = 0
    submitted_at: float = 0.0
    scheduled_at: float = 0.0
    first_token_at: float = 0.0
    _unprefilled: int = 0
    _beside_batch: asyncio.TimerHandle | None = None
    """Set while its prompt is being prefilled or fetched outside the steps."""
    _last_step: int = 0
    _cancelled: bool = False

    @property
    def done(self) -> bool:
        return self.generated >= self.output_tokens


@dataclass(slots=True)
class Counters:
    """Totals, each counted at the moment when vLLM counts it."""

    steps: int = 0
    prompt_tokens: int = 0
    """Cached ones included."""
    generation_tokens: int = 0
    prefix_query_tokens: int = 0
    prefix_hit_tokens: int = 0
    ttft_seconds: float = 0.0
    ttft_count: int = 0
    inter_token_seconds: float = 0.0
    inter_token_count: int = 0
    prefill_seconds: float = 0.0
    finished: int = 0
    """Also the count for `prefill_seconds`."""
    preemptions: int = 0


class Engine:
    """Make it inside a running loop. `before_change` is called whenever its metrics are about to jump."""

    def __init__(
        self,
        spec: EngineSpec,
        *,
        block_tokens: int = 512,
        every_token: bool = False,
        seed: int | str = 0,
        before_change: Callable[[], object] = lambda: None,
    ) -> None:
        self.spec = spec
        self.cache = KvCache(spec.kv_tokens, block_tokens)
        self._every_token = every_token
        self._random = Random(seed)
        self._before_change = before_change
        self._loop = asyncio.get_running_loop()
        self._counters = Counters()
        self._waiting: deque[Job] = deque()
        self._prefilling: list[Job] = []
        self._decoding: list[tuple[int, int, Job]] = []  # A heap, by last step.
        self._order = itertools.count()
        self._context_tokens = 0
        self._has_cancelled = False
        # The run of steps under way. Each takes `_growth` longer than the one before, as contexts grow.
        self._timer: asyncio.TimerHandle | None = None
        self._run_steps = 0
        self._run_from = self._first_step = self._growth = 0.0

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def running(self) -> int:
        return len(self._prefilling) + len(self._decoding)

    @property
    def kv_cache_usage(self) -> float:
        return self.cache.used / self.cache.capacity

    def counters(self, at: float | None = None) -> Counters:
        """As of now, or of a moment `at` since the last change. The engine goes on changing the object."""
        if self._run_steps > 1 and (steps := self._steps_until(self._loop.time() if at is None else at)):
            self._take_steps(steps)
        return self._counters

    def submit(self, job: Job) -> None:
        """Raises ValueError for a request that could never fit."""
        if job.prompt_tokens + job.output_tokens > self.spec.kv_tokens:
            raise ValueError(f"the prompt and its answer exceed the {self.spec.kv_tokens} tokens of KV cache")
        self._before_change()
        job.submitted_at = self._loop.time()
        job.blocks = job.blocks[: job.prompt_tokens // self.cache.block_tokens]
        self._waiting.append(job)
        if len(self._waiting) == 1:
            self._wake()

    def cancel(self, job: Job) -> None:
        """The client left. The job hears no more, and is dropped when the step ends. Harmless once it is done."""
        if not job.done and not job._cancelled:
            self._before_change()
            job._cancelled = self._has_cancelled = True
            self._wake()

    def _wake(self) -> None:
        """Has the batch looked at again, as soon as the step under way is over."""
        now = self._loop.time()
        if self._timer is None:
            self._start_run(now)
        elif self._run_steps > 1:
            self._take_steps(self._steps_until(now))
            self._run_steps = 1
            self._timer.cancel()
            self._set_timer()

    def _start_run(self, now: float) -> None:
        spec, cache = self.spec, self.cache
        if self._has_cancelled:
            self._drop_cancelled()
        while spec.preempts and cache.free < len(self._decoding):
            self._preempt_newest()
        decoding = len(self._decoding)
        compute = self._schedule_prefill(now) + spec.decoding_request_seconds * decoding
        prefilling = self._prefilling and not all(job._beside_batch for job in self._prefilling)
        if not prefilling and not decoding:
            self._timer = None
            return
        steps = 1 if prefilling or self._every_token else self._decoding[0][0] - self._counters.steps
        if spec.preempts and decoding:
            steps = min(steps, cache.free // decoding)
        memory = spec.step_seconds + spec.context_token_seconds * self._context_tokens
        growth = spec.context_token_seconds * decoding
        if spec.overlaps and growth and compute > memory:  # Growing contexts cost nothing until they catch up.
            steps, growth = min(steps, math.ceil((compute - memory) / growth)), 0.0
        # Over a run, the noise of its steps averages out.
        luck = self._random.lognormvariate(0, spec.noise / math.sqrt(steps)) if spec.noise else 1.0
        self._run_steps, self._run_from, self._growth = steps, now, growth * luck
        self._first_step = (max(memory, compute) if spec.overlaps else memory + compute) * luck
        self._set_timer()

    def _schedule_prefill(self, now: float) -> float:
        """Returns the next step's prefill time. First come, first served: one with no room holds up the rest."""
        spec, seconds, left = self.spec, 0.0, self.spec.chunk_tokens - len(self._decoding)
        jobs, position = self._prefilling, 0
        while left > 0 and (position < len(jobs) or (self._waiting and self._admit(now))):
            job = jobs[position]
            position += 1
            if not job._beside_batch:
                chunk = min(left, job._unprefilled)
                seconds += spec.prefill_seconds(chunk, job.prompt_tokens + job.generated - job._unprefilled)
                job._unprefilled -= chunk
                left -= chunk
        return seconds

    def _admit(self, now: float) -> bool:
        """Starts the request that has waited longest, if there is room for it."""
        spec, job = self.spec, self._waiting[0]
        if self.running >= spec.max_running:
            return False
        spare = len(self._decoding) if spec.preempts else 0
        cached = self.cache.acquire(job.blocks, self._private_tokens(job, job.generated + 1), spare)
        if cached is None:
            return False
        self._prefilling.append(self._waiting.popleft())
        cached = max(0, min(cached, job.prompt_tokens - 1))  # The last token is always computed.
        job._unprefilled = missing = job.prompt_tokens + job.generated - cached
        if not job.scheduled_at and not job.generated:
            job.scheduled_at, job.cached_tokens = now, cached
            self._counters.prefix_query_tokens += job.prompt_tokens
            self._counters.prefix_hit_tokens += cached
        if job.prefilled_elsewhere and not job.generated:
            seconds = TRANSFER_SECONDS + TRANSFER_TOKEN_SECONDS * missing
            job._beside_batch = self._loop.call_at(now + seconds, self._join_batch, job)
        elif not spec.prefill_stalls:
            seconds = spec.prefill_seconds(missing - 1, cached)
            job._beside_batch = self._loop.call_at(now + seconds, self._join_batch, job)
        return True

    def _join_batch(self, job: Job) -> None:
        self._before_change()
        job._beside_batch, job._unprefilled = None, 1
        self._wake()

    def _end_run(self) -> None:
        self._before_change()
        self._take_steps(self._run_steps)
        now, counters, decoding = self._run_from, self._counters, self._decoding
        progressed = [job for _, _, job in decoding] if self._every_token else []
        if self._prefilling:
            for job in self._prefilling:
                if not job._unprefilled:
                    if self._every_token or (not job.generated and job.output_tokens > 1):
                        progressed.append(job)
                    self._start_decoding(job, now)
            self._prefilling = [job for job in self._prefilling if job._unprefilled]
        while decoding and decoding[0][0] <= counters.steps:
            job = heapq.heappop(decoding)[2]
            self._stop_decoding(job)
            counters.finished += 1
            counters.prefill_seconds += job.first_token_at - job.scheduled_at
            if not self._every_token:
                progressed.append(job)
        for job in progressed:
            job.generated = self._generated(job)
        self._start_run(now)
        for job in progressed:  # Last, since a listener may submit or cancel.
            if not job._cancelled:
                job.on_progress(job)

    def _start_decoding(self, job: Job, now: float) -> None:
        counters = self._counters
        job._last_step = counters.steps + job.output_tokens - job.generated - 1
        heapq.heappush(self._decoding, (job._last_step, next(self._order), job))
        self._context_tokens += job.prompt_tokens + job.generated + 1
        counters.generation_tokens += 1
        if not job.generated:
            job.first_token_at = now
            counters.prompt_tokens += job.prompt_tokens
            counters.ttft_seconds += now - job.submitted_at
            counters.ttft_count += 1

    def _stop_decoding(self, job: Job) -> None:
        generated = self._generated(job)
        self._context_tokens -= job.prompt_tokens + generated
        self.cache.release(job.blocks, self._private_tokens(job, generated))

    def _stop_prefilling(self, job: Job) -> None:
        computed = (job.prompt_tokens + job.generated - job._unprefilled) // self.cache.block_tokens
        self.cache.release(job.blocks, self._private_tokens(job, job.generated + 1), computed)
        if job._beside_batch:
            job._beside_batch.cancel()
            job._beside_batch = None

    def _preempt_newest(self) -> None:
        if self._prefilling:
            job = self._prefilling.pop()
            self._stop_prefilling(job)
        else:
            newest = max(self._decoding, key=lambda entry: entry[1])
            self._decoding = sorted(entry for entry in self._decoding if entry is not newest)
            job = newest[2]
            self._stop_decoding(job)
            job.generated = self._generated(job)
        self._waiting.appendleft(job)
        self._counters.preemptions += 1

    def _drop_cancelled(self) -> None:
        self._has_cancelled = False
        for job in self._prefilling:
            if job._cancelled:
                self._stop_prefilling(job)
        for _, _, job in self._decoding:
            if job._cancelled:
                self._stop_decoding(job)
        self._waiting = deque(job for job in self._waiting if not job._cancelled)
        self._prefilling = [job for job in self._prefilling if not job._cancelled]
        self._decoding = sorted(entry for entry in self._decoding if not entry[2]._cancelled)

    def _generated(self, job: Job) -> int:
        return job.output_tokens - (job._last_step - self._counters.steps)

    def _private_tokens(self, job: Job, generated: int) -> int:
        """The KV space that no other request can share. Without preemption, the whole answer's is reserved."""
        answer = generated if self.spec.preempts else job.output_tokens
        return job.prompt_tokens + answer - len(job.blocks) * self.cache.block_tokens

    def _take_steps(self, steps: int) -> None:
        counters, seconds, decoding = self._counters, self._duration(steps), len(self._decoding)
        tokens = steps * decoding
        counters.steps += steps
        counters.generation_tokens += tokens
        counters.inter_token_count += tokens
        counters.inter_token_seconds += seconds * decoding
        self._context_tokens += tokens
        self._run_steps -= steps
        self._run_from += seconds
        self._first_step += steps * self._growth
        if self.spec.preempts:
            self.cache.grow(tokens)

    def _duration(self, steps: int) -> float:
        return steps * (self._first_step + self._growth * (steps - 1) / 2)

    def _steps_until(self, moment: float) -> int:
        """Inverts `_duration`. The run's last step is left to its timer."""
        elapsed, linear = max(0.0, moment - self._run_from), self._first_step - self._growth / 2
        steps = 2 * elapsed / (linear + math.sqrt(linear * linear + 2 * self._growth * elapsed))
        return min(int(steps), self._run_steps - 1)

    def _set_timer(self) -> None:
        self._timer = self._loop.call_at(self._run_from + self._duration(self._run_steps), self._end_run)
