"""Runs a kubeconfig's `exec` command, as kubectl does.

The Kubernetes package's own runner hides the command's prompts, ignores `provideClusterInfo`, and looks for a relative
path in the working directory.
"""

import asyncio
import base64
import json
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

_CLUSTER_FIELDS = ("server", "tls-server-name", "insecure-skip-tls-verify", "certificate-authority-data", "proxy-url")
_EXTENSION = "client.authentication.k8s.io/exec"
_QUOTED_BYTES = 500


class CommandFailed(Exception):
    def __init__(self, cause: object) -> None:
        super().__init__(f"its credential command failed: {cause}")


@dataclass(frozen=True, repr=False)
class Login:
    user: Mapping[str, str]
    """A token or a client certificate, as the fields of a kubeconfig's `user`."""
    expires: datetime | None

    @property
    def expired(self) -> bool:
        return self.expires is not None and self.expires <= datetime.now(UTC)


def cluster_info(cluster: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """What `provideClusterInfo` tells the command. `folder` holds the kubeconfig that names the cluster."""
    info = {name: cluster[name] for name in _CLUSTER_FIELDS if name in cluster}
    if path := cluster.get("certificate-authority"):
        info.setdefault("certificate-authority-data", base64.b64encode((folder / path).read_bytes()).decode())
    extensions = {entry["name"]: entry.get("extension") for entry in cluster.get("extensions") or ()}
    return info | {"config": extensions.get(_EXTENSION)}


async def log_in(spec: Mapping[str, Any], folder: Path, cluster: Mapping[str, Any] | None) -> Login:
    """`spec` is the user's `exec` section, and `folder` holds the kubeconfig that has it."""
    mode = spec.get("interactiveMode")
    interactive = mode != "Never" and os.isatty(0)
    if mode == "Always" and not interactive:
        raise CommandFailed("its interactiveMode is Always, and standard input is not a terminal")
    asked = {"interactive": interactive} | ({"cluster": cluster} if cluster else {})
    info = {"apiVersion": spec["apiVersion"], "kind": "ExecCredential", "spec": asked}
    variables = {variable["name"]: variable["value"] for variable in spec.get("env") or ()}
    try:
        process = await asyncio.create_subprocess_exec(
            folder / spec["command"] if os.sep in spec["command"] else spec["command"],
            *map(str, spec.get("args") or ()),
            env=os.environ | variables | {"KUBERNETES_EXEC_INFO": json.dumps(info)},
            stdin=None if interactive else asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
        )
    except OSError as error:
        raise CommandFailed(f"{error} {spec.get('installHint') or ''}") from None
    assert process.stdout and process.stderr
    try:
        output, said, code = await asyncio.gather(process.stdout.read(), _show(process.stderr), process.wait())
    finally:
        if process.returncode is None:
            process.kill()
    if code:
        raise CommandFailed(f"it exited with {code}. {said}")
    return _read_login(output, spec["apiVersion"])


async def _show(prompts: asyncio.StreamReader) -> str:
    """Passes on what the command says, such as a link to open, while it waits. Returns the end of it."""
    said = b""
    while chunk := await prompts.read(4096):
        print(chunk.decode(errors="replace"), end="", file=sys.stderr, flush=True)
        said = (said + chunk)[-_QUOTED_BYTES:]
    return said.decode(errors="replace")


def _read_login(output: bytes, api_version: str) -> Login:
    try:
        credential = json.loads(output)
        status = credential["status"]
        user = {"token": status["token"]} if status.get("token") else {}
        if status.get("clientCertificateData"):
            user["client-certificate-data"] = base64.b64encode(status["clientCertificateData"].encode()).decode()
            user["client-key-data"] = base64.b64encode(status["clientKeyData"].encode()).decode()
        if user and credential["apiVersion"] == api_version:
            expiry = status.get("expirationTimestamp")
            return Login(user, datetime.fromisoformat(expiry).astimezone(UTC) if expiry else None)
    except (ValueError, LookupError, TypeError, AttributeError):
        pass  # The message must not quote the output, which may hold a secret.
    raise CommandFailed(f"it should print an ExecCredential of {api_version}, with a token or a certificate and key")
