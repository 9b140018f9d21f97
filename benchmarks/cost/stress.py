"""The picker past its limits: more requests than it has time for, and more bytes than it has room for."""

import asyncio
import math
import time
from collections import Counter

import grpc
import yaml

from benchmarks.cost.load import Prompts
from benchmarks.cost.report import Result, Table
from benchmarks.cost.rows import PODS, USUAL, Settings
from benchmarks.cost.subjects import Pods, Subject, start
from epp.api.limits import MIB
from epp.api.units import parse_quantity
from epp.cli import flags
from epp.extproc.overload import BURST_SECONDS
from tests.harness import envoy
from tests.harness.tools import ROOT

BURDENED = "plugins: [{type: 'benchmarks.cost.burden:Burden'}, {type: marginal-cost-scorer}]"
USUAL_DELAY = f"--max-pick-delay={flags.parse([]).max_pick_delay}s"
PATIENCE_SECONDS = 3
PROBE_TIMEOUT_SECONDS = 1
NORMAL_SECONDS = 0.1
UPLOADS, UPLOAD_BYTES = 24, 60_000_000


async def overload(settings: Settings) -> list[Result]:
    """two and five times the requests that it can serve, with 10 ms of work added to each; clients wait 3 s"""
    table = Table("offered a second", "served a second", "refused", "otherwise lost", "slowest probe s", "recovery s")
    results, seconds = [], BURST_SECONDS + settings.seconds * 1.5
    with Pods(settings.folder, PODS) as pods:
        for transport in settings.transports:
            with start(transport, pods, "--config-text", BURDENED, USUAL_DELAY) as subject:
                peak = (await subject.measure(subject.client.keep_busy(USUAL, 8, settings.seconds))).rate
                table.add(f"{transport}, peak", None, peak, None, None, None, None)
                for times in (2, 5):
                    statuses, slowest_probe, recovery = await _overwhelm(subject, peak * times, seconds)
                    label, lost = f"{transport}, {times} times", statuses.total() - statuses[200] - statuses[429]
                    goodput = statuses[200] / (seconds - BURST_SECONDS)
                    table.add(label, peak * times, goodput, statuses[429], lost, slowest_probe, recovery)
                    results += [
                        Result(f"{label}: share of peak goodput lost", max(0, 1 - goodput / peak), 0.3),
                        Result(f"{label}: neither served nor refused", lost, 0),
                        Result(f"{label}: slowest liveness probe, s", slowest_probe, PROBE_TIMEOUT_SECONDS),
                        Result(f"{label}: seconds to normal service", recovery, 2),
                    ]
    return results


async def _overwhelm(subject: Subject, rate: float, seconds: float) -> tuple[Counter[int], float, float]:
    """Statuses are of the requests sent once the allowance for a burst is over."""
    end = time.perf_counter() + seconds

    def slowest_probe() -> float:
        slowest = 0.0
        while (started := time.perf_counter()) < end:
            try:
                is_alive = subject.process.health("liveness") == "SERVING"
            except grpc.RpcError:
                is_alive = False
            slowest = max(slowest, time.perf_counter() - started if is_alive else math.inf)
            time.sleep(0.25)
        return slowest

    async def recovery() -> float:
        """Until the first of five prompt answers in a row."""
        await asyncio.sleep(seconds)
        in_a_row, normal_since = 0, math.inf
        while in_a_row < 5 and (started := time.perf_counter()) < end + 30:
            status = await subject.client.status_of(USUAL, PATIENCE_SECONDS)
            is_normal = status == 200 and time.perf_counter() - started < NORMAL_SECONDS
            in_a_row, normal_since = (in_a_row + 1, min(normal_since, started)) if is_normal else (0, math.inf)
        return normal_since - end

    answers, slowest, recovered = await asyncio.gather(
        subject.client.offer(USUAL, rate, seconds, PATIENCE_SECONDS), asyncio.to_thread(slowest_probe), recovery()
    )
    await asyncio.sleep(1)  # So that the next load meets a picker that has stopped shedding.
    return Counter(status for sent_at, status in answers if sent_at >= BURST_SECONDS), slowest, recovered


async def uploads(settings: Settings) -> list[Result]:
    """24 chats of 60 MB at once, with the budget that the chart's memory limit gives, and with that of no limit"""
    limit = parse_quantity(
        yaml.safe_load((ROOT / "charts/epp/values.yaml").read_text())["resources"]["limits"]["memory"]
    )
    table, results = Table("served", "refused", "otherwise lost", "peak MiB", label_width=36), []
    with Pods(settings.folder, PODS) as pods:
        for transport in settings.transports:
            for mode, wiring in ("full duplex", envoy.Wiring()), ("buffered", envoy.ENVOY_GATEWAY):
                for budget in (limit // 4 // MIB, 1024):
                    with start(transport, pods, f"--max-buffered-size={budget}Mi", wiring=wiring) as subject:
                        sent = (subject.client.status_of(Prompts(UPLOAD_BYTES), 300) for _ in range(UPLOADS))
                        statuses, peak = Counter(await asyncio.gather(*sent)), subject.peak_mib
                    label, lost = f"{transport}, {mode}, {budget} MiB", UPLOADS - statuses[200] - statuses[429]
                    table.add(label, statuses[200], statuses[429], lost, peak)
                    results.append(Result(f"{label}: peak memory / the chart's limit", peak * MIB / limit, 0.7))
                    results.append(Result(f"{label}: neither served nor refused", lost, 0))
    return results


ROWS = {"overload": overload, "uploads": uploads}
