"""`epp explain`: why a request went where it did, or where one would go."""

import argparse
import contextlib
import json
import sys
from pathlib import Path

from epp.api.errors import SetupError
from epp.cli.explanation_text import render, render_list
from epp.cli.remote import Remote, add_connection_flags

_PATHS_BY_FIELD = {"messages": "/v1/chat/completions", "prompt": "/v1/completions"}
_LISTS = {
    "slow": "list recent requests that took over three times the usual",
    "failed": "list recent requests that a server failed, or that got 429 or 5xx from the picker",
    "shadow-differs": "list recent requests that the shadow config would have treated otherwise",
}


def main(arguments: list[str]) -> int:
    parser = _build_parser()
    flags = parser.parse_args(arguments)
    is_dry_run = flags.body is not None or flags.path is not None
    if flags.id is not None and is_dry_run:
        parser.error("give a request id, or --body for a dry run, not both")
    if flags.header and not is_dry_run:
        parser.error("--header is for a dry run; add --body")
    if flags.only and (is_dry_run or flags.id is not None):
        parser.error(f"--{flags.only} narrows the list; leave out the request id and --body")
    remote = Remote(flags)
    if is_dry_run:
        body = b"" if flags.body is None else _read_body(flags.body)
        query = [("path", flags.path or _guess_path(body)), ("method", "GET" if flags.body is None else "POST")]
        answer = remote.call("/explain", query + [("header", header) for header in flags.header], body)
    else:
        answer = remote.call("/explain", [("only", flags.only)] if flags.id is None else [("id", flags.id)])
    if flags.json:
        print(json.dumps(answer, indent=2))
    else:
        print(render_list(answer, flags.only) if isinstance(answer, list) else render(answer))
    return 0


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="epp explain",
        description="Show why a request went where it did. With no id and no --body, list the latest decisions.",
    )
    parser.add_argument("id", nargs="?", help="a request's x-request-id, or its reference from the list or the log")
    parser.add_argument("--json", action="store_true", help="print JSON")
    narrowing = parser.add_mutually_exclusive_group()
    for name, meaning in _LISTS.items():
        narrowing.add_argument(f"--{name}", dest="only", action="store_const", const=name, default="", help=meaning)
    add = parser.add_argument_group("a dry run, which books and sends nothing").add_argument
    add("--body", metavar="FILE", help="the request body: a file, - for standard input, or the JSON itself")
    add("--path", help="the request path; it may be left out for completions and chat")
    add("-H", "--header", action="append", default=[], metavar="'NAME: VALUE'", help="a request header; repeatable")
    add_connection_flags(parser)
    return parser


def _read_body(source: str) -> bytes:
    if source.lstrip().startswith("{"):
        return source.encode(errors="surrogateescape")
    try:
        return sys.stdin.buffer.read() if source == "-" else Path(source.removeprefix("@")).read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {source}: {error.strerror}") from None


def _guess_path(body: bytes) -> str:
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        fields = json.loads(body)
        for name, path in _PATHS_BY_FIELD.items():
            if name in fields:
                return path
    raise SetupError("the body is not the JSON of a completion or a chat; give its route, as in --path /v1/embeddings")
