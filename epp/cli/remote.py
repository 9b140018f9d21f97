"""Calls to a running picker's metrics port."""

import argparse
import os
from collections.abc import Sequence
from typing import Any

import httpx

from epp.api.errors import SetupError
from epp.api.tls import client_tls

_ADVICE = {
    401: "it needs a valid bearer token; give --token or set EPP_TOKEN",
    403: "the token's account needs the right to get the non-resource URL /metrics",
}


def add_connection_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reaching the picker").add_argument
    add("--url", default="http://127.0.0.1:9090", help="its metrics port (default: %(default)s)")
    add("--token", help="a bearer token; otherwise $EPP_TOKEN")
    add("--ca-file", metavar="PATH", help="the CA to trust, for an https URL")
    add("--cert-file", metavar="PATH", help="a client certificate")
    add("--key-file", metavar="PATH", help="its key, if that is a file of its own")


class Remote:
    def __init__(self, flags: argparse.Namespace) -> None:
        url: str = flags.url if "://" in flags.url else f"http://{flags.url}"
        self._url = url.rstrip("/").removesuffix("/metrics")
        token = (flags.token or os.environ.get("EPP_TOKEN", "")).strip()
        if not (token.isascii() and token.isprintable()):
            raise SetupError("the token has a character that HTTP forbids")
        self._headers = {"authorization": f"Bearer {token}"} if token else {}
        try:
            self._tls = client_tls(flags.ca_file, flags.cert_file, flags.key_file)
        except OSError as error:
            raise SetupError(f"cannot load --ca-file, --cert-file or --key-file: {error.strerror}") from None

    def call(self, path: str, query: Sequence[tuple[str, str]] = (), body: bytes | None = None) -> Any:
        """Gets, or with a body posts, and returns the JSON answer."""
        try:
            with httpx.Client(verify=self._tls, headers=self._headers, timeout=30, trust_env=False) as client:
                method = "GET" if body is None else "POST"
                answer = client.request(method, self._url + path, params=tuple(query), content=body)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            cause = str(error) or type(error).__name__
            raise SetupError(f"cannot reach {self._url} ({cause}); --url must name a picker's metrics port") from None
        if not answer.is_success:
            advice = _ADVICE.get(answer.status_code) or answer.text.partition("\n")[0][:200]
            raise SetupError(f"{self._url} answered {answer.status_code}: {advice}")
        try:
            return answer.json()
        except ValueError:
            raise SetupError(f"{self._url} is not a picker's metrics port") from None
