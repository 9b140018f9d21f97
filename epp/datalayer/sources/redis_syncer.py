"""The Go picker's way to name a state store."""

import os
from pathlib import Path
from urllib.parse import quote

from pydantic import Field

import epp
from epp.api.errors import SetupError


class RedisSyncer(epp.Plugin):
    """Shares state between replicas through a Redis or Valkey server, as `--state-url` does, which wins over it.

    The messages are this picker's own, so it shares nothing with a Go picker on the same server.
    """

    type_name = "redis-syncer"

    class Params(epp.Params):
        address: str = Field("localhost:6379", pattern=r"^[^/@\s]+$")
        """The server's HOST:PORT. There is no TLS; use `--state-url` for that."""
        password_env: str = ""
        """The environment variable that has its password."""
        password_file: str = ""
        """Or else the file that has it."""
        db: int = Field(0, ge=0)
        """The database."""

    params: Params

    def setup(self) -> None:
        if self.params.password_env and self.params.password_file:
            raise ValueError("give passwordEnv or passwordFile, not both")

    def url(self) -> str:
        """Raises SetupError if the password cannot be had."""
        params = self.params
        try:
            password = os.environ[params.password_env] if params.password_env else ""
            password = Path(params.password_file).read_text().strip() if params.password_file else password
        except KeyError:
            raise SetupError(f"{self.name}: the environment has no {params.password_env}") from None
        except OSError as error:
            raise SetupError(f"{self.name}: cannot read {params.password_file}: {error.strerror}") from None
        return f"redis://:{quote(password, safe='')}@{params.address}/{params.db}"
