"""The measurements. Each prints its figures, and returns those that have a target."""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from benchmarks.cost.load import Client, Prompts, Traffic
from benchmarks.cost.pods import CACHE_TOKENS
from benchmarks.cost.report import Result, Table
from benchmarks.cost.subjects import (
    CACHE_AWARE,
    ECHO,
    ENVOY_ALONE,
    GO,
    NO_PROXY,
    ROUND_ROBIN,
    SMG,
    Pods,
    Subject,
    Usage,
    start,
)
from epp.plugins.prefix.producer import MIN_BLOCK_TOKENS
from tests.harness import envoy

PODS = 16
AT_ONCE = 32
ROUNDS = 4
USUAL = Prompts(4_000)

Load = Callable[[Client], Awaitable[Traffic]]
TimedLoad = Callable[[Client, float], Awaitable[Traffic]]


@dataclass(frozen=True)
class Settings:
    folder: Path
    seconds: float
    transports: list[str]
    real_page: Path | None
    go_picker: Path | None

    @property
    def pickers(self) -> list[str]:
        return [*self.transports, *([GO] if self.go_picker else [])]


@dataclass(frozen=True)
class Cost:
    usage: Usage
    idle_cores: float
    peak_mib: float

    @property
    def micros(self) -> float:
        return self.usage.micros_each()

    @property
    def micros_less_idle(self) -> float:
        micros = self.usage.micros_each(self.idle_cores)
        return micros if micros > 0 else math.nan  # The idle spell was not typical.

    @property
    def p99_millis(self) -> float:
        (prompts,) = self.usage.traffic.seconds
        return self.usage.traffic.percentile(prompts, 0.99) * 1000

    def over(self, other: "Cost", what: str, at_most: float) -> Result:
        return Result(what, self.micros / other.micros, at_most, self.micros_less_idle / other.micros_less_idle)


class CostTable(Table):
    def __init__(self, settings: Settings) -> None:
        super().__init__("a second", "CPU us each", "less idle", "idle cores", "Envoy's us", "p99 ms", "peak MiB")
        self._seconds = settings.seconds

    async def measure(self, subjects: Mapping[str, Subject], load: TimedLoad) -> dict[str, Cost]:
        for subject in subjects.values():
            await load(subject.client, self._seconds / 4)
        usages = await _in_turns(subjects.values(), lambda each: load(each, self._seconds / 2))
        idle = await asyncio.gather(*(subject.idle_cores(self._seconds / 2) for subject in subjects.values()))
        costs = {}
        for (label, subject), usage, idle_cores in zip(subjects.items(), usages, idle, strict=True):
            cost = costs[label] = Cost(usage, idle_cores, subject.peak_mib)
            cpu = cost.micros, cost.micros_less_idle, idle_cores, usage.envoy_micros_each
            self.add(label, usage.rate, *cpu, cost.p99_millis, cost.peak_mib)
        return costs


def _keeping_busy(prompts: Prompts, at_once: int = AT_ONCE) -> TimedLoad:
    return lambda client, seconds: client.keep_busy(prompts, at_once, seconds)


def _steadily(client: Client, seconds: float) -> Awaitable[Traffic]:
    return client.at_rate(lambda _: USUAL, 300, seconds)


async def _in_turns(subjects: Iterable[Subject], *loads: Load) -> list[Usage]:
    """Each subject under each load. A shared machine's speed drifts, so those that are compared take several turns."""
    cases = [(subject, load) for subject in subjects for load in loads]
    rounds = [[await subject.measure(load(subject.client)) for subject, load in cases] for _ in range(ROUNDS)]
    return [sum(others, first) for first, *others in zip(*rounds, strict=True)]


async def _compare(settings: Settings, others: list[str], load: TimedLoad) -> dict[str, Cost]:
    with Pods(settings.folder, PODS) as pods, contextlib.ExitStack() as running:
        subjects = {
            name: running.enter_context(start(name, pods, go_picker=settings.go_picker))
            for name in (*settings.pickers, *others)
        }
        return await CostTable(settings).measure(subjects, load)


def _against_peers(costs: Mapping[str, Cost], what: str, most_of_round_robin: float) -> list[Result]:
    if (ours := costs.get("direct")) is None:
        return []
    results = [ours.over(costs[ROUND_ROBIN], f"direct: CPU per {what} / {ROUND_ROBIN}", most_of_round_robin)]
    if go := costs.get(GO):
        results.append(ours.over(go, f"direct: CPU per {what} / {GO}", 0.6))
        results.append(Result(f"direct: p99 of a {what} / {GO}", ours.p99_millis / go.p99_millis, 1))
    return results


async def request(settings: Settings) -> list[Result]:
    """CPU per request: 4 KB prompts, 16 pods, 32 at once, both bodies in full duplex"""
    targets = [("direct", CACHE_AWARE, 0.25), ("direct", ROUND_ROBIN, 2.0), ("grpcio", ECHO, 1.35)]
    targets = [target for target in targets if target[0] in settings.transports]
    costs = await _compare(settings, [other for _, other, _ in targets], _keeping_busy(USUAL))
    return [costs[ours].over(costs[other], f"{ours}: CPU per request / {other}", most) for ours, other, most in targets]


async def steady(settings: Settings) -> list[Result]:
    """CPU per request: 4 KB prompts at 300 a second"""
    costs = await _compare(settings, [ROUND_ROBIN, *SMG], _steadily)
    return _against_peers(costs, "request at 300 a second", 2.2)


async def stream(settings: Settings) -> list[Result]:
    """CPU per stream of 100 chunks, 10 ms apart, 64 at once; a chunk costs a hundredth of it"""
    others = [ROUND_ROBIN, *SMG, *([ECHO] if "grpcio" in settings.transports else [])]
    costs = await _compare(settings, others, _keeping_busy(Prompts(4_000, tokens=100, stream=True), 64))
    print("  us a chunk, less idle: " + ", ".join(f"{n} {c.micros_less_idle / 100:.0f}" for n, c in costs.items()))
    return _against_peers(costs, "100-chunk stream", 0.8)


async def latency(settings: Settings) -> list[Result]:
    """latency at 150 requests a second; added is over Envoy alone behind Envoy, and otherwise over no proxy"""
    table = Table("p50 ms", "p99 ms", "added p50", "added p99")
    names = (NO_PROXY, ENVOY_ALONE, *settings.transports, ECHO, ROUND_ROBIN, CACHE_AWARE)
    with Pods(settings.folder, PODS) as pods, contextlib.ExitStack() as running:
        subjects = {name: running.enter_context(start(name, pods)) for name in names}
        for subject in subjects.values():
            await subject.client.keep_busy(USUAL, 8, settings.seconds / 8)
        usages = await _in_turns(
            subjects.values(), lambda each: each.at_rate(lambda _: USUAL, 150, settings.seconds / 2)
        )
    millis = {
        name: [each.traffic.percentile(USUAL, share) * 1000 for share in (0.5, 0.99)]
        for name, each in zip(names, usages, strict=True)
    }
    for name, subject in subjects.items():
        base = millis[ENVOY_ALONE if subject.envoy else NO_PROXY]
        table.add(name, *millis[name], *(ours - theirs for ours, theirs in zip(millis[name], base, strict=True)))
    return []


async def large(settings: Settings) -> list[Result]:
    """100 requests a second of 400 KB chats (95% shared), each answered after 1 s, 100 pods, response bodies off"""
    table, results = Table("cores", "Envoy's cores", "peak MiB", "p99 ms over 1 s"), []
    prompts, seconds = Prompts(400_000, shared=0.95, tokens=101), settings.seconds * 1.5
    with Pods(settings.folder, 100) as pods:
        for transport in settings.transports:
            for mode, wiring in ("full duplex", envoy.BODIES_OFF), ("buffered", envoy.ENVOY_GATEWAY):
                with start(transport, pods, "--response-bodies=false", wiring=wiring) as subject:
                    usage = await subject.measure(subject.client.at_rate(lambda _: prompts, 100, seconds))
                    # Over the time of the arrivals alone, so that falling behind cannot make it look cheaper.
                    label, cores, peak = f"{transport}, {mode}", usage.cpu / seconds, subject.peak_mib
                late = (usage.traffic.percentile(prompts, 0.99) - 1) * 1000
                table.add(label, cores, (usage.envoy_cpu or 0) / seconds, peak, late)
                results.append(Result(f"{label}: cores at 100 x 400 KB a second", cores, 1))
                results.append(Result(f"{label}: MiB at 100 x 400 KB a second", peak, 500))
    return results


async def idle(settings: Settings) -> list[Result]:
    """no requests, and 100 pods to scrape"""
    page = "real" if settings.real_page else "made-up"
    table, results = Table("cores", "peak MiB", "scrapes a second"), []
    with Pods(settings.folder, 100, settings.real_page) as pods:
        for transport in settings.transports:
            with start(transport, pods) as subject:
                await asyncio.sleep(settings.seconds / 2)
                scrapes = pods.scrapes()
                cores = await subject.idle_cores(settings.seconds * 1.5)
                scrapes = pods.scrapes() - scrapes
                table.add(transport, cores, subject.peak_mib, scrapes / (settings.seconds * 1.5))
            # A picker that scrapes nothing has not met this target.
            results.append(Result(f"{transport}: idle cores, {page} vLLM pages", cores if scrapes else math.inf, 0.15))
    return results


async def mixed(settings: Settings) -> list[Result]:
    """p99 added latency of 1 KB requests at half their full rate, without and with a 220 KB request for every 20"""
    table, results = Table("1 KB a second", "alone ms", "mixed ms", "Envoy's alone", "Envoy's mixed"), []
    small, big = Prompts(1_000), Prompts(220_000)

    async def p99s(subjects: list[Subject], rate: float) -> list[float]:
        """For each subject, alone and then mixed."""
        usages = await _in_turns(
            subjects,
            lambda each: each.at_rate(lambda _: small, rate, settings.seconds / 2),
            lambda each: each.at_rate(lambda n: small if n % 21 else big, rate * 21 / 20, settings.seconds / 2),
        )
        return [usage.traffic.percentile(small, 0.99) * 1000 for usage in usages]

    with Pods(settings.folder, PODS) as pods:
        for transport in settings.transports:
            with start(transport, pods) as subject, start(ENVOY_ALONE, pods) as plain:
                await plain.client.keep_busy(small, AT_ONCE, settings.seconds / 8)
                await subject.client.keep_busy(big, 4, settings.seconds / 8)
                rate = (await subject.measure(subject.client.keep_busy(small, AT_ONCE, settings.seconds))).rate / 2
                figures = await p99s([subject, plain], rate)
            ours, base = figures[:2], figures[2:]
            alone, among = ours[0] - base[0], ours[1] - base[1]
            table.add(transport, rate, alone, among, *base)
            ratio = among / alone if min(alone, among) > 0 else math.nan  # Otherwise noise has drowned it.
            results.append(Result(f"{transport}: p99 added latency, with 220 KB requests / without", ratio, 3))
    return results


async def more_pods(settings: Settings) -> list[Result]:
    """CPU per request over 16 pods and over 1,000, 32 at once"""
    table, results = CostTable(settings), []
    with Pods(settings.folder, PODS) as few, Pods(settings.folder, 1000) as many:
        for transport in settings.transports:
            with start(transport, few) as small, start(transport, many) as large:
                subjects = {f"{transport}, {PODS} pods": small, f"{transport}, 1,000 pods": large}
                base, grown = (await table.measure(subjects, _keeping_busy(USUAL))).values()
            results += _growth(f"{transport}: 1,000 pods / {PODS}", grown, base, 1.5)
    return results


async def full_caches(settings: Settings) -> list[Result]:
    """CPU per request at 300 a second, on a new picker and on one whose pods' caches are full"""
    table, new_tokens = CostTable(settings), USUAL.size * (1 - USUAL.shared) / 4
    with Pods(settings.folder, PODS) as pods:
        for transport in settings.transports:
            with start(transport, pods) as new, start(transport, pods) as full:
                room = PODS * CACHE_TOKENS
                while room > 0:
                    room -= (await full.client.keep_busy(USUAL, AT_ONCE, 1)).requests * new_tokens
                await table.measure({f"{transport}, new": new, f"{transport}, full caches": full}, _steadily)
    return []


async def longer_prompts(settings: Settings) -> list[Result]:
    """ten times the prompt, with nothing shared so that the prefix index fills; 4 pods, 4 at once"""
    table, results, count = CostTable(settings), [], 4
    cap = count * (CACHE_TOKENS // MIN_BLOCK_TOKENS)
    with Pods(settings.folder, count) as pods:
        for transport in settings.transports:
            costs, blocks = [], []
            for size in (400_000, 4_000_000):
                with start(transport, pods) as subject:
                    label, load = f"{transport}, {size // 1000} KB", _keeping_busy(Prompts(size, 0), 4)
                    costs += (await table.measure({label: subject}, load)).values()
                    blocks.append(subject.process.metric("llm_d_epp_prefix_indexer_size") or math.nan)
            results += _growth(f"{transport}: 4 MB prompts / 400 KB", costs[1], costs[0], 10)
            results.append(Result(f"{transport}: blocks in the prefix index", max(blocks), cap))
    return results


def _growth(what: str, larger: Cost, smaller: Cost, most_cpu: float) -> list[Result]:
    memory = Result(f"{what}, memory", larger.peak_mib / smaller.peak_mib, 10)
    return [larger.over(smaller, f"{what}, CPU per request", most_cpu), memory]


ROWS = {
    "request": request,
    "steady": steady,
    "stream": stream,
    "latency": latency,
    "large": large,
    "idle": idle,
    "mixed": mixed,
    "pods": more_pods,
    "full": full_caches,
    "prompts": longer_prompts,
}
