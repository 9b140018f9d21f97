"""Where the API server is, and who the picker is to it."""

import asyncio
import os
import ssl
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import quote

import yaml

from epp.api.endpoint import join_address
from epp.api.errors import SetupError
from epp.api.tls import client_tls
from epp.datalayer.kubernetes.credential_command import Login, cluster_info, log_in

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
LOGIN_SECONDS = 120


@dataclass(frozen=True)
class Credentials:
    server: str
    tls: ssl.SSLContext
    headers: Sequence[tuple[str, str]] = field(repr=False)
    server_name: str | None = None
    proxy: str | None = None


class Source(Protocol):
    namespace: str

    async def load(self, afresh: bool) -> Credentials:
        """Raises SetupError. `afresh` says that the last ones were refused, so nothing cached will do."""


def find(kubeconfig: str, context: str) -> Source:
    """The flag, then $KUBECONFIG, then the pod's service account, then ~/.kube/config."""
    paths = kubeconfig or os.environ.get("KUBECONFIG")
    if not paths and not context and in_cluster():
        return ServiceAccount(SERVICE_ACCOUNT)
    return Kubeconfig(paths or "~/.kube/config", context)


def in_cluster() -> bool:
    return bool(os.environ.get("KUBERNETES_SERVICE_HOST"))


class ServiceAccount:
    """Three files, which is not worth the time and memory of importing the Kubernetes package in every pod."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        port = int(os.environ.get("KUBERNETES_SERVICE_PORT") or 443)
        self._server = f"https://{join_address(os.environ['KUBERNETES_SERVICE_HOST'], port)}"
        self.namespace = self._read("namespace") if (folder / "namespace").exists() else ""

    async def load(self, afresh: bool) -> Credentials:
        token = self._read("token")  # The kubelet replaces it before it expires.
        return Credentials(self._server, _tls(str(self._folder / "ca.crt")), [("authorization", f"Bearer {token}")])

    def _read(self, name: str) -> str:
        try:
            return (self._folder / name).read_text().strip()
        except OSError as error:
            raise SetupError(
                f"cannot read {self._folder / name}: {error.strerror}; "
                "set automountServiceAccountToken on the pod, or give --kubeconfig"
            ) from None


class Kubeconfig:
    def __init__(self, paths: str, context: str) -> None:
        if not any(Path(path).expanduser().is_file() for path in paths.split(os.pathsep)):
            raise SetupError(
                f"no kubeconfig at {paths}; give --kubeconfig or set KUBECONFIG, or run without Kubernetes "
                "using --endpoints HOST:PORT"
            )
        self._paths, self._context = paths, context
        self._loader = self._read()
        self._login: Login | None = None
        self.namespace: str = self._loader.current_context["context"].get("namespace") or ""

    def _read(self) -> Any:
        from kubernetes.aio.config import kube_config  # Slow to import, and not needed in a pod.

        library: Any = kube_config
        try:
            merged = library.KubeConfigMerger(self._paths)
            # As in kubectl, the first file to name a context wins. It is then kept, whatever kubectl switches to.
            current = (config.get("current-context") for config in merged.config_files.values())
            self._context = self._context or next(filter(None, current), "")
            self._users, self._clusters = merged.config["users"].value, merged.config["clusters"].value
            known = [context["name"] for context in merged.config["contexts"].value]
            if self._context in known:
                return library.KubeConfigLoader(merged.config, self._context, config_base_path=None)
        except yaml.YAMLError:  # Its message would quote the file, which holds secrets.
            raise SetupError(f"kubeconfig {self._paths} is not valid YAML; mend it, or give --kubeconfig") from None
        except Exception as error:  # The library checks little, and fails in many ways.
            raise self._fault(error) from None
        missing = f"no context {self._context!r}" if self._context else "no current context"
        advice = f"give --context with one of: {', '.join(known)}" if known else "add one, or give --kubeconfig"
        raise SetupError(f"kubeconfig {self._paths} has {missing}; {advice}")

    async def load(self, afresh: bool) -> Credentials:
        if afresh or (self._login and self._login.expired):
            self._loader = self._read()
        found = _Found()
        try:
            async with asyncio.timeout(LOGIN_SECONDS):
                await self._run_command()
                await self._loader.load_and_set(found)
        except Exception as error:
            raise self._fault(error) from None
        if not found.host:
            raise self._fault("it names no server")
        tls = _tls(found.ssl_ca_cert, found.cert_file, found.key_file, found.verify_ssl)
        headers = [("authorization", token.strip()) for token in found.api_key.values()] + self._impersonation()
        return Credentials(found.host, tls, headers, found.tls_server_name, found.proxy)

    async def _run_command(self) -> None:
        """Puts what the user's `exec` command gives in its place, where it stays until the file is read again."""
        user, folder = self._section(self._users, "user")
        if command := user.get("exec"):
            cluster = (
                cluster_info(*self._section(self._clusters, "cluster")) if command.get("provideClusterInfo") else None
            )
            self._login = await log_in(command, folder, cluster)
            del user["exec"]
            user.update(self._login.user)

    def _section(self, entries: Sequence[Any], kind: str) -> tuple[dict[str, Any], Path]:
        """The context's `user` or `cluster`, and the folder of the file that has it."""
        name = self._loader.current_context["context"].get(kind)
        entry = next((entry for entry in entries if entry["name"] == name), None)
        return ({}, Path()) if entry is None else (entry.value.get(kind) or {}, Path(entry.path).absolute().parent)

    def _impersonation(self) -> list[tuple[str, str]]:
        """The library passes over these, which would leave the picker with more rights than it was meant to have."""
        user, _ = self._section(self._users, "user")
        headers = [("impersonate-user", user.get("as")), ("impersonate-uid", user.get("as-uid"))]
        headers += [("impersonate-group", group) for group in user.get("as-groups") or ()]
        for key, values in (user.get("as-user-extra") or {}).items():
            headers += [(f"impersonate-extra-{quote(key, safe='')}", value) for value in values]
        return [(header, str(value)) for header, value in headers if value]

    def _fault(self, cause: object) -> SetupError:
        said = " ".join(str(cause).split()) or type(cause).__name__
        return SetupError(f"cannot use kubeconfig {self._paths}: {said}; check that kubectl works with it")


@dataclass
class _Found:
    """What the library's loader fills in."""

    host: str = ""
    api_key: dict[str, str] = field(default_factory=dict)
    ssl_ca_cert: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    verify_ssl: bool = True
    tls_server_name: str | None = None
    proxy: str | None = None


def _tls(authority: str | None, cert: str | None = None, key: str | None = None, verify: bool = True) -> ssl.SSLContext:
    """The same object while the files are the same, so that connections are reused."""
    try:
        written = tuple(Path(path).stat().st_mtime_ns for path in (authority, cert, key) if path)
        return _tls_as_of(written, authority, cert, key, verify)
    except OSError as error:
        raise SetupError(f"cannot load the certificates for the API server: {error}; renew them") from None


@lru_cache(maxsize=1)
def _tls_as_of(
    written: tuple[int, ...], authority: str | None, cert: str | None, key: str | None, verify: bool
) -> ssl.SSLContext:
    tls = client_tls(authority, cert, key)
    if not verify:
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    return tls
