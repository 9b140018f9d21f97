"""The one place that wires the picker's parts together, runs them and stops them."""

import asyncio
import contextlib
import logging
import os
import signal
import ssl
import sys
from argparse import Namespace
from collections.abc import Awaitable, Callable

import uvloop

from epp.api.context import Context
from epp.api.diagnostics import describe_error
from epp.api.errors import SetupError
from epp.api.limits import MIB
from epp.cli import garbage
from epp.cli.drain import drain
from epp.cli.flags import limits_from
from epp.config import load
from epp.config.build import build_director
from epp.config.schema import PickerConfig
from epp.datalayer import discovery
from epp.datalayer.peers.sharing import Sharing
from epp.datalayer.scraping import scraper
from epp.extproc import direct, grpcio_transport
from epp.extproc.health import Health
from epp.extproc.processor import Processor
from epp.extproc.stream import Options
from epp.extproc.tls import Tls
from epp.extproc.transport import Listener, Server
from epp.state.objectives import Objectives
from epp.state.pool import Pool
from epp.telemetry import logs
from epp.telemetry import port as metrics_port

log = logging.getLogger(__name__)

RESTART_SECONDS = 1.0


def main(flags: Namespace) -> int:
    logs.configure(_log_level(flags), flags.log_format == "json" if flags.log_format else not sys.stderr.isatty())
    for notice in flags.notices:
        log.warning(notice)
    uvloop.run(App(flags).run())
    return 0


class App:
    def __init__(self, flags: Namespace) -> None:
        self.flags = flags
        self.wanted = discovery.Settings.from_flags(flags)
        self.pool = Pool(self.wanted.pool_name)
        self.objectives = Objectives()
        self.context = Context(self.pool, limits=limits_from(flags))
        self.context.metrics.limit_values("tenant", flags.fairness_id_metric_label_limit)
        self.config = self._load_config()
        self.director = build_director(self.config, self.pool, self.context, self.objectives)
        for notice in self.config.notices:
            log.warning(notice)
        options = Options(
            response_bodies=flags.response_bodies,
            subset_hint=not flags.disable_endpoint_subset_filter,
            emit_scores=flags.emit_endpoint_scores,
            replica_key=os.environ.get("EPP_REPLICA_KEY", ""),
        )
        self.processor = Processor(self.director, options)
        self.draining = False
        self._cleanup = contextlib.AsyncExitStack()
        self._fatal: SetupError | None = None

    async def run(self) -> None:
        async with self._cleanup:
            serving = asyncio.create_task(self._start_and_serve())
            self._stop = serving.cancel
            for number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(number, self._stop)
            await asyncio.wait([serving])
            if not serving.cancelled():
                serving.result()
            if self._fatal is not None:
                raise self._fatal

    def supervise(self, name: str, job: Callable[[], Awaitable[None]]) -> None:
        """Runs a job until shutdown. A crash restarts it, and a SetupError ends the picker."""

        async def keep_running() -> None:
            while True:
                try:
                    return await job()
                except SetupError as error:
                    self._fatal = error
                    self._stop()
                    return None
                except Exception as error:
                    log.error("a background job failed and will restart", extra={"job": name, **describe_error(error)})
                await asyncio.sleep(RESTART_SECONDS)

        self._cleanup.push_async_callback(_cancel, asyncio.create_task(keep_running(), name=name))

    async def _start_and_serve(self) -> None:
        """The first signal starts the drain, and a second cuts it short."""
        await self._start_data_layer()
        for plugin in self.director.plugins.background:
            self.supervise(plugin.name, plugin.run)
        await self._start_metrics_port()
        server = await self._start_grpc()
        self.supervise("garbage collection", garbage.collect_sparingly)
        flags = self.flags
        log.info("serving", extra={"port": flags.grpc_port, "tls": flags.secure_serving, "transport": flags.transport})
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Future()
        self.draining = True
        self.discovery.resign()
        await drain(server, self.processor, flags.drain_timeout)

    def _load_config(self) -> PickerConfig:
        if self.flags.config_file:
            return load.load_file(self.flags.config_file, self.context.limits, self.flags.feature_gates)
        if self.flags.config_text:
            return load.load_text(
                self.flags.config_text, "--config-text", self.context.limits, self.flags.feature_gates
            )
        return load.default_config(self.flags.feature_gates)

    async def _start_data_layer(self) -> None:
        flags, plugins = self.flags, self.director.plugins
        self.discovery = await self._cleanup.enter_async_context(
            discovery.start(self.wanted, self.pool, self.objectives, self.context.limits, plugins.all)
        )
        for name, job in self.discovery.jobs.items():
            self.supervise(name, job)

        settings = scraper.Settings(
            interval=flags.refresh_metrics_interval,
            steady="--refresh-metrics-interval" in flags.given,
            staleness=flags.metrics_staleness_threshold,
            cpu_budget=flags.scrape_cpu_budget,
            scheme=flags.model_server_metrics_scheme,
            path=flags.model_server_metrics_path,
            port=flags.model_server_metrics_port,
            insecure_skip_verify=flags.model_server_metrics_https_insecure_skip_verify,
        )
        scraping = scraper.Scraper(self.pool, self.context, plugins.all, settings, proxy=self.discovery.proxy)
        self.supervise("scraping", scraping.run)

        if url := flags.state_url or os.environ.get("EPP_STATE_URL"):
            sharing = Sharing(url, self.pool, plugins.shared, self.context)
            self.pool.on_booked.append(sharing.wake)
            self.supervise("sharing", sharing.run)

    async def _start_metrics_port(self) -> None:
        flags = self.flags
        settings = metrics_port.Settings(
            host=flags.bind_address,
            port=flags.metrics_port,
            auth=flags.metrics_endpoint_auth,
            authorize=self.discovery.authorize,
            tls=self._metrics_tls(),
            tracing=flags.tracing,
        )
        await self._cleanup.enter_async_context(metrics_port.serve(self.director, settings))

    async def _start_grpc(self) -> Server:
        flags, host = self.flags, self.flags.bind_address or "::"
        serve = direct.serve if flags.transport == "direct" else grpcio_transport.serve
        server = await serve(
            Listener(
                host=host,
                port=flags.grpc_port,
                processor=self.processor,
                unary=Health(lambda: not self.draining).methods() if flags.health_checking else {},
                tls=self._tls(),
                max_receive_bytes=flags.grpc_max_recv_msg_size or max(flags.max_body_size + MIB, 256 * MIB),
                max_send_bytes=flags.grpc_max_send_msg_size or None,
            )
        )
        self._cleanup.push_async_callback(server.stop, 0)
        health = Health(lambda: self.pool.ready and not self.draining, self.discovery.is_leader)
        probes = await serve(Listener(host=host, port=flags.grpc_health_port, unary=health.methods()))
        self._cleanup.push_async_callback(probes.stop, 0)
        return server

    def _tls(self) -> Tls | None:
        flags = self.flags
        if not flags.secure_serving:
            if (flags.tls_min_version or flags.tls_cipher_suites) and not flags.metrics_cert_dir:
                raise SetupError("--tls-min-version and --tls-cipher-suites need TLS, which --secure-serving turns off")
            if flags.cert_path:
                log.warning("--cert-path has no effect with --secure-serving=false")
            return None
        tls = Tls(flags.cert_path, flags.tls_min_version, flags.tls_cipher_suites, client_ca_file=flags.client_ca_file)
        if flags.enable_cert_reload:
            self.supervise("certificate reload", tls.follow)
        return tls

    def _metrics_tls(self) -> ssl.SSLContext | None:
        flags, client_ca = self.flags, self.flags.metrics_client_ca_file
        if not flags.metrics_cert_dir:
            if client_ca:
                raise SetupError("--metrics-client-ca-file needs TLS on the metrics port; add --metrics-cert-dir")
            return None
        allowed = (flags.tls_min_version, flags.tls_cipher_suites)
        tls = Tls(flags.metrics_cert_dir, *allowed, protocol="http/1.1", client_ca_file=client_ca)
        self.supervise("metrics certificate reload", tls.follow)
        return tls.server_context()


async def _cancel(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])


def _log_level(flags: Namespace) -> int:
    named = {"debug": logging.DEBUG, "info": logging.INFO, "error": logging.ERROR, "panic": logging.CRITICAL}
    if flags.zap_log_level in named:
        return named[flags.zap_log_level]
    verbosity = int(flags.zap_log_level) if flags.zap_log_level.isdecimal() else flags.v
    return logging.DEBUG if verbosity >= 4 else logging.INFO
