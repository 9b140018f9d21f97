"""TLS for the picker's own calls: to model servers, the API server and the state store."""

import contextlib
import os
import ssl
from pathlib import Path


def client_tls(ca_file: str | None = None, cert_file: str | None = None, key_file: str | None = None) -> ssl.SSLContext:
    """A context that trusts what a Go client would: `ca_file`, or else the system's authorities. Raises OSError."""
    context = ssl.create_default_context(cafile=ca_file or None)
    # From Python 3.13 the default wants extensions that `openssl req -x509` and many clusters' authorities leave out.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if not ca_file:
        # OpenSSL reads only the files there that are named by a hash, and a mounted Secret has none.
        for folder in filter(None, os.environ.get("SSL_CERT_DIR", "").split(os.pathsep)):
            for path in (*Path(folder).glob("*.crt"), *Path(folder).glob("*.pem")):
                with contextlib.suppress(OSError):
                    context.load_verify_locations(path)
    if cert_file:
        context.load_cert_chain(cert_file, key_file or None)
    return context
