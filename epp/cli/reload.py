"""Loads the config and the shadow config, runs their jobs, and replaces them while the picker serves."""

import asyncio
import logging
import time
from argparse import Namespace
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from epp.api.diagnostics import describe_error
from epp.api.errors import SetupError
from epp.api.limits import Limits
from epp.cli.jobs import Job, Jobs
from epp.config import load
from epp.config.build import build_pipeline, build_shadow
from epp.config.schema import PickerConfig
from epp.datalayer.followed_file import FileWatch
from epp.requestcontrol.director import Director
from epp.requestcontrol.pipeline import Pipeline

log = logging.getLogger(__name__)

_MAIN, _SHADOW = "main", "shadow"


def load_config(flags: Namespace, limits: Limits) -> PickerConfig:
    if flags.config_file:
        return load.load_file(flags.config_file, limits, flags.feature_gates)
    if flags.config_text:
        return load.load_text(flags.config_text, "--config-text", limits, flags.feature_gates)
    return load.default_config(flags.feature_gates)


def log_notices(config: PickerConfig) -> None:
    for notice in config.notices:
        log.warning(notice)


class Reloader:
    """Make it before the configs are read, so that no edit is missed. A failed reload changes nothing."""

    def __init__(self, flags: Namespace, jobs: Jobs) -> None:
        self._flags = flags
        self._jobs = jobs
        files = {_MAIN: flags.config_file, _SHADOW: flags.shadow_config_file}
        self._watches = {which: FileWatch(file) for which, file in files.items() if file and flags.watch_config}
        self._configs = [_MAIN, _SHADOW] if flags.shadow_config_file else [_MAIN]
        self._due: set[str] = set()
        self._wake = asyncio.Event()
        self._is_good = dict.fromkeys(self._configs, True)
        self._loaded_at = dict.fromkeys(self._configs, time.time())

    def request(self, *configs: str) -> None:
        """Asks for a reload of these configs, or else of both."""
        self._due.update(configs or self._configs)
        self._wake.set()

    def start(
        self, director: Director, jobs_of: Callable[[Pipeline], Mapping[str, Job]], on_swap: Callable[[], None]
    ) -> None:
        """`jobs_of` gives a pipeline's background work, or raises SetupError if the running picker cannot take it."""
        self._director, self._jobs_of, self._on_swap = director, jobs_of, on_swap
        if self._flags.shadow_config_file:
            self._swap_shadow(self._read(_SHADOW))
        self._start_jobs(jobs_of(director.pipeline))
        metrics = director.context.metrics
        self._reloads = metrics.counter(
            "epp_config_reloads_total", "Attempts to reload a config.", ("config", "result")
        )
        for name, about, values in (
            ("successful", "0 while a config's latest edit is refused, and an earlier one is in use.", self._is_good),
            ("success_timestamp_seconds", "When the config that is in use was loaded.", self._loaded_at),
        ):
            metrics.gauge(f"epp_config_last_reload_{name}", about, partial(_by_config, values), ("config",))

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for which, watch in self._watches.items():
                group.create_task(self._request_on_change(which, watch))
            while True:
                await self._wake.wait()
                self._wake.clear()
                while self._due:
                    await self._reload(self._due.pop())

    async def _request_on_change(self, which: str, watch: FileWatch) -> None:
        while True:
            await watch.changed()
            self.request(which)

    async def _reload(self, which: str) -> None:
        try:
            config = await asyncio.to_thread(self._read, which)
            if which == _MAIN:
                await self._swap_main(config)
            else:
                self._swap_shadow(config)
        except Exception as error:
            self._is_good[which] = False
            cause = {"error": str(error)} if isinstance(error, SetupError) else describe_error(error)
            log.error("keeping the last good config", extra={"config": which, **cause})
        else:
            self._is_good[which], self._loaded_at[which] = True, time.time()
            log.info("reloaded the config", extra={"config": which})
        self._reloads[which, "success" if self._is_good[which] else "failure"].add()

    def _read(self, which: str) -> PickerConfig:
        limits = self._director.context.limits
        shadow_file: Path = self._flags.shadow_config_file
        return load_config(self._flags, limits) if which == _MAIN else load.load_file(shadow_file, limits)

    async def _swap_main(self, config: PickerConfig) -> None:
        director = self._director
        pipeline = build_pipeline(config, director.pool, director.context, director.pipeline)
        jobs = self._jobs_of(pipeline)
        await self._jobs.stop()
        director.swap(pipeline)
        self._on_swap()
        self._start_jobs(jobs)
        log_notices(config)

    def _swap_shadow(self, config: PickerConfig) -> None:
        self._director.swap_shadow(build_shadow(config, self._director, self._flags.shadow_sample))
        log_notices(config)

    def _start_jobs(self, jobs: Mapping[str, Job]) -> None:
        for name, job in jobs.items():
            self._jobs.start(name, job)


def _by_config(values: Mapping[str, float]) -> list[tuple[tuple[str, ...], float]]:
    return [((which,), value) for which, value in values.items()]
