"""The `epp` command."""

import difflib
import importlib
import io
import sys
from collections.abc import Sequence

from epp.api.errors import SetupError

_ABOUT = """\
epp is an endpoint picker for Kubernetes inference gateways: Envoy asks it which model server should take each request.
With flags and no command it runs the picker, as in `epp --endpoints localhost:8000,localhost:8001`."""

# Each is the module `epp.cli.NAME`, with a `main(arguments) -> int`, imported only when it is asked for.
COMMANDS = {
    "check": "validate a config, with no cluster and no network",
    "plugins": "list plugin types, roles and parameters",
    "demo": "run Envoy, the picker and simulated model servers on loopback",
    "simulate": "replay a trace against a modelled fleet",
    "record": "save a running picker's traffic as a trace, with no text",
    "status": "show a running picker's pool",
    "explain": "show why a request went where it did",
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names may hold what the locale cannot write.
    try:
        if arguments and arguments[0] and not arguments[0].startswith("-"):
            return _run_command(arguments[0], arguments[1:])
        from epp.cli import flags

        commands = "\n".join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items())
        parsed = flags.parse(arguments, f"{_ABOUT}\n\ncommands (each takes --help):\n{commands}")
        from epp.cli import app

        return app.main(parsed)
    except SetupError as error:
        print(*(f"epp: {line}" for line in str(error).splitlines()), sep="\n", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        return 0


def _run_command(name: str, arguments: list[str]) -> int:
    if name not in COMMANDS:
        nearest = difflib.get_close_matches(name, COMMANDS, n=1)
        raise SetupError(f"no command {name!r}; " + (f"did you mean {nearest[0]!r}?" if nearest else "see epp --help"))
    status: int = importlib.import_module(f"epp.cli.{name}").main(arguments)
    return status
