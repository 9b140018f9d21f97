"""The one place that wires the picker's parts together, runs them and stops them."""

import asyncio
import contextlib
import logging
import os
import signal
import ssl
import sys
from argparse import Namespace
from functools import partial

import uvloop

from epp.api.context import Context
from epp.api.errors import SetupError
from epp.api.limits import MIB
from epp.api.plugin import Params
from epp.cli import garbage, memory
from epp.cli.drain import drain
from epp.cli.flags import limits_from
from epp.cli.jobs import Job, Jobs
from epp.cli.reload import Reloader, load_config, log_notices
from epp.config.build import build_director
from epp.datalayer import discovery
from epp.datalayer.peers.sharing import Sharing
from epp.datalayer.scraping import scraper
from epp.datalayer.sources.file_discovery import FileDiscovery
from epp.datalayer.sources.redis_syncer import RedisSyncer
from epp.extproc import direct, grpcio_transport
from epp.extproc.health import Health
from epp.extproc.processor import Processor
from epp.extproc.stream import Options
from epp.extproc.tls import Tls
from epp.extproc.transport import Listener, Server
from epp.requestcontrol.pipeline import Pipeline
from epp.requestcontrol.plugin_set import PluginSet
from epp.requestcontrol.trust import HeaderTrust
from epp.state.objectives import Objectives
from epp.state.pool import Pool
from epp.telemetry import logs
from epp.telemetry import port as metrics_port
from epp.telemetry.observers import observe

log = logging.getLogger(__name__)


def main(flags: Namespace) -> int:
    logs.configure(_log_level(flags), flags.log_format == "json" if flags.log_format else not sys.stderr.isatty())
    for notice in flags.notices:
        log.warning(notice)
    memory.return_large_blocks_at_once()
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
        self._jobs, self._config_jobs = Jobs(self._stop_for), Jobs(self._stop_for)
        self._reloader = Reloader(flags, self._config_jobs)
        config = load_config(flags, self.context.limits)
        self.director = build_director(config, self.pool, self.context, self.objectives)
        self.director.trust = HeaderTrust(flags.trust_client_headers, flags.gateway_headers)
        log_notices(config)
        options = Options(
            response_bodies=flags.response_bodies,
            subset_hint=not flags.disable_endpoint_subset_filter,
            emit_scores=flags.emit_endpoint_scores,
            max_pick_delay=flags.max_pick_delay,
            on_grpcio=flags.transport == "grpcio",
            replica_key=os.environ.get("EPP_REPLICA_KEY", ""),
        )
        self.processor = Processor(self.director, options)
        self.draining = False
        self._cleanup = contextlib.AsyncExitStack()
        self._fatal: SetupError | None = None
        self._sharing: Sharing | None = None

    async def run(self) -> None:
        async with self._cleanup:
            serving = asyncio.create_task(self._start_and_serve())
            self._stop = serving.cancel
            for number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(number, self._stop)
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._reloader.request)
            await asyncio.wait([serving])
            if not serving.cancelled():
                serving.result()
            if self._fatal is not None:
                raise self._fatal

    def _stop_for(self, error: SetupError) -> None:
        self._fatal = error
        self._stop()

    async def _start_and_serve(self) -> None:
        """The first signal starts the drain, and a second cuts it short."""
        await self._start_data_layer()
        self._reloader.start(self.director, self._jobs_of, self._share_new_plugins)
        self._jobs.start("config reload", self._reloader.run)
        await self._start_metrics_port()
        server = await self._start_grpc()
        self._jobs.start("garbage collection", garbage.collect_sparingly)
        flags = self.flags
        log.info("serving", extra={"port": flags.grpc_port, "tls": flags.secure_serving, "transport": flags.transport})
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Future()
        self.draining = True
        self.discovery.resign()
        await drain(server, self.processor, flags.drain_timeout)

    async def _start_data_layer(self) -> None:
        flags, plugins = self.flags, self.director.plugins
        self.discovery = await self._cleanup.enter_async_context(
            discovery.start(self.wanted, self.pool, self.objectives, self.context.limits, plugins.all)
        )
        self._cleanup.push_async_callback(self._config_jobs.stop)
        self._cleanup.push_async_callback(self._jobs.stop)
        for name, job in self.discovery.jobs.items():
            self._jobs.start(name, job)

        if url := flags.state_url or os.environ.get("EPP_STATE_URL") or _url_in_config(plugins):
            self._sharing = Sharing(url, self.pool, plugins.shared, self.context)
            self.pool.on_booked.append(self._sharing.wake)
            self._jobs.start("sharing", self._sharing.run)

    def _jobs_of(self, pipeline: Pipeline) -> dict[str, Job]:
        flags, plugins = self.flags, pipeline.plugins
        if _read_at_start_up(plugins) != _read_at_start_up(self.director.plugins):
            raise SetupError("a change to how endpoints are discovered, or to redis-syncer, needs a restart")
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
        scraping = scraper.Scraper(self.pool, pipeline.context, plugins.all, settings, proxy=self.discovery.proxy)
        jobs: dict[str, Job] = {f"plugin {plugin.name}": plugin.run for plugin in plugins.background}
        if watch := self.discovery.watch_pods:
            jobs |= {f"pods for {p.name}": partial(watch, p.pod_selector, p.on_pods) for p in plugins.pod_watchers}
        return {"scraping": scraping.run} | jobs

    def _share_new_plugins(self) -> None:
        if self._sharing is not None:
            self._sharing.use(self.director.plugins.shared)

    async def _start_metrics_port(self) -> None:
        flags = self.flags
        settings = metrics_port.Settings(
            host=flags.bind_address,
            port=flags.metrics_port,
            auth=flags.metrics_endpoint_auth,
            authorize=self.discovery.authorize,
            tls=self._metrics_tls(),
        )
        telemetry = await self._cleanup.enter_async_context(observe(self.director, tracing=flags.tracing))
        await self._cleanup.enter_async_context(metrics_port.serve(telemetry, settings))

    async def _start_grpc(self) -> Server:
        flags, host = self.flags, self.flags.bind_address or "::"
        serve = direct.serve if flags.transport == "direct" else grpcio_transport.serve
        server = await serve(
            Listener(
                host=host,
                port=flags.grpc_port,
                processor=self.processor,
                budget=self.processor.budget,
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
            self._jobs.start("certificate reload", tls.follow)
        return tls

    def _metrics_tls(self) -> ssl.SSLContext | None:
        flags, client_ca = self.flags, self.flags.metrics_client_ca_file
        if not flags.metrics_cert_dir:
            if client_ca:
                raise SetupError("--metrics-client-ca-file needs TLS on the metrics port; add --metrics-cert-dir")
            return None
        allowed = (flags.tls_min_version, flags.tls_cipher_suites)
        tls = Tls(flags.metrics_cert_dir, *allowed, protocol="http/1.1", client_ca_file=client_ca)
        self._jobs.start("metrics certificate reload", tls.follow)
        return tls.server_context()


def _read_at_start_up(plugins: PluginSet) -> list[Params]:
    return [plugin.params for plugin in plugins.all if isinstance(plugin, FileDiscovery | RedisSyncer)]


def _url_in_config(plugins: PluginSet) -> str:
    return next((plugin.url() for plugin in plugins.all if isinstance(plugin, RedisSyncer)), "")


def _log_level(flags: Namespace) -> int:
    named = {"debug": logging.DEBUG, "info": logging.INFO, "error": logging.ERROR, "panic": logging.CRITICAL}
    if flags.zap_log_level in named:
        return named[flags.zap_log_level]
    verbosity = int(flags.zap_log_level) if flags.zap_log_level.isdecimal() else flags.v
    return logging.DEBUG if verbosity >= 4 else logging.INFO
