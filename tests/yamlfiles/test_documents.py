"""Files as people save them give the same result as a clean one, or a message that names the line and the cause."""

import json
import os
import resource
import subprocess
import sys
import textwrap

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from epp.api.errors import SetupError
from epp.api.limits import Limits
from epp.api.plugin import Params
from epp.yamlfiles.documents import decode_documents, parse_documents, read_documents

CLEAN = "# café\nname: café\nports:\n  - 8000\n  - 8001\n"
VALUE = {"name": "café", "ports": [8000, 8001]}


def config_map(text, name="file.yaml"):
    return f"apiVersion: v1\nkind: ConfigMap\ndata:\n  {name}: |\n{textwrap.indent(text, '    ')}"


def parse(text, **limits):
    return parse_documents(text, "f", Limits(**limits))


class Pod(Params):
    port: int = 0
    share: float = 0
    ready: bool = False
    labels: dict[str, str] = {}  # noqa: RUF012


SAVED_AS = {
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "CR": CLEAN.replace("\n", "\r").encode(),
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")},
    "no final newline": CLEAN.rstrip().encode(),
    "tabs that mean nothing": CLEAN.replace("name: ", "name:\t").replace("8000\n", "8000\t\n\t\n\t# x\n").encode(),
    "empty documents": f"---\n# nothing\n---\n{CLEAN}...\n---\n".encode(),
    "joined files with marks": f"\ufeff---\n\ufeff{CLEAN}".encode(),
    "JSON with tabs": json.dumps(VALUE, indent="\t").encode(),
    "indented": textwrap.indent(CLEAN, "    ").encode(),
    "ConfigMap": (config_map(CLEAN) + "  notes.txt: 'not: [yaml'\n").encode(),
    "ConfigMap with a bare key": config_map(CLEAN, "settings").encode(),
    "ConfigMap of a List": config_map("kind: List\nitems:\n-\n" + textwrap.indent(CLEAN, "  ")).encode(),
    "kubectl's List": json.dumps({"kind": "List", "items": [yaml.safe_load(config_map(CLEAN))]}).encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_forms_of_one_file_read_the_same(form, tmp_path):
    (tmp_path / "f").write_bytes(SAVED_AS[form])
    assert [document.value for document in read_documents(tmp_path / "f", Limits())] == [VALUE]


def test_several_documents_keep_their_lines():
    first, second = parse("a: 1\n---\nb:\n  - x\n  - y\n")
    assert first.value == {"a": 1}
    assert str(second.fault(("b", 1), "no")) == "f:5: b[1]: no"
    assert str(second.fault(("b", 7, "c"), "no")) == "f:3: b: no"


def test_lines_count_from_the_top_of_a_config_map():
    (document,) = parse(config_map(CLEAN).replace("\n", "\r\n"))
    assert str(document.fault(("ports", 1), "no")) == "f:9: ports[1]: no"


@pytest.mark.parametrize(
    "word",
    ["on", "no", "y", "true", "False", "1.10", "1.0", "010", "0x1F", "1e3", "1_000", "12:30", "2024-01-01", "+1"],
)
def test_a_label_is_taken_as_written(word):
    (document,) = parse(f"labels: {{{word}: {word}}}")
    assert document.validate(Pod).labels == {word: word}


@pytest.mark.parametrize(
    "text",
    [
        "{port: 8000, share: 0.5, ready: true}",
        "{port: '8000', share: '.50', ready: on}",
        "{port: 08000, share: 5e-1, ready: True}",
    ],
)
def test_numbers_and_switches_read_the_same_however_written(text):
    assert parse(text)[0].validate(Pod) == Pod(port=8000, share=0.5, ready=True)


def test_an_empty_field_is_absent():
    assert parse("labels:\n  # a: b\nport:\n")[0].validate(Pod) == Pod()


def test_aliases_and_merges():
    (document,) = parse("a: &a {x: 1, y: 2}\nb: {y: 3, <<: *a}\nc: *a\n")
    assert document.value == {"a": {"x": 1, "y": 2}, "b": {"x": 1, "y": 3}, "c": {"x": 1, "y": 2}}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"port: 1\nshare: 2\nport: 3\n", "f:3: duplicate key 'port', first given on line 1"),
        (b"labels:\n\ta: b\n", "f:2: this line is indented with a tab; YAML needs spaces"),
        (b"labels:\n  a: b\n\tc: d\n", "f:3: this line is indented with a tab"),
        (b"port: 1\nlabels: {a: b\nshare: 1\n", "f:3: not valid YAML: .* starts on line 2"),
        (b"port: 1\n# caf\xe9\n", "f:2: not valid UTF-8; save the file as UTF-8"),
        (b"port: 1\n\x1b[0m", r"f:2: the character '\\x1b' is not allowed"),
        ("labels:\n\xa0\xa0a: b\n".encode(), "f:2: this line has a no-break space"),
        ("port:\xa01\nshare: 1\n".encode(), "f:1: this line has a no-break space"),
        ("share: 1\nport:\xa01\nready: true\n".encode(), "f:2: this line has a no-break space"),
        (b"```yaml\nport: 1\n```\n", "f:1: this Markdown fence is not YAML"),
        ("labels:\n  a: \u201cb\u201d\n".encode(), "f:2: .* starts with a curly quote"),
        (b'// mine\n{\n  "port": 1\n}\n', "f:1: a comment starts with #"),
        (b'{\n  "port": 1,\n  // mine\n  "share": 1\n}\n', "f:3: a comment starts with #"),
        (b"port: {{ .Values.port }}\n", "f:1: .* a template that was not rendered"),
        (b"port: !!python/name:os.getcwd\n", "f:1: the tag .* is not supported"),
        (b"labels: &a {b: *a}\n", r"f:1: the alias \*a has no complete &a before it"),
        pytest.param(b"? " * 5000, "f:1: a key must be plain text", id="keys within keys"),
        (b"port: !%ed%a0%80 1\n", "f:1: .* escape that is not UTF-8"),
        (b"<<: 3\n", "f:1: << merges only mappings"),
        (b"share: 1\nprot: 1\n", "f:2: prot: unknown field 'prot'; did you mean 'port'?"),
        (b"colour: 1\n", "f:1: colour: unknown field 'colour'; expected one of port, share, ready, labels"),
        (b"share: 0,5\n", "f:1: share: should be a valid number.*, not '0,5'"),
        (b"labels: [a]\n", "f:1: labels: should be a mapping, not a list"),
        (b"labels:\n  port:\n", r"f:2: labels\.port: needs a value"),
        (b"port: 1\nPort: 2\n", "f:2: Port: 'port' is given twice"),
        (b"just words\n", "f:1: should be a mapping, not 'just words'"),
    ],
)
def test_a_fault_names_its_line_and_cause(data, message):
    with pytest.raises(SetupError, match=f"^{message}") as raised:
        decode_documents(data, "f", Limits())[0].validate(Pod)
    assert "\n" not in str(raised.value)


def test_an_unreadable_file_is_named(tmp_path):
    with pytest.raises(SetupError, match=r"cannot read .*absent: No such file"):
        read_documents(tmp_path / "absent", Limits())


def test_limits_hold_exactly():
    assert parse("[1, 2]", file_bytes=6, yaml_nodes=3)[0].value == [1, 2]
    with pytest.raises(SetupError, match=r"larger than 5 bytes \(--max-config-size\)"):
        parse("[1, 2]", file_bytes=5)
    with pytest.raises(SetupError, match=r"more than 2 values.*--max-yaml-nodes"):
        parse("[1, 2]", yaml_nodes=2)


def test_files_in_a_config_map_share_its_limits():
    entry = f"[{'1,' * 40}]"
    with pytest.raises(SetupError, match="--max-yaml-nodes"):
        parse(f"kind: ConfigMap\ndata: {{a: '{entry}', b: '{entry}', c: '{entry}'}}", yaml_nodes=100)


def test_files_past_the_limits_are_refused_in_bounded_memory_and_time(tmp_path):
    files = {
        "aliases": "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(30)),
        "long-aliases": f"a: &a {'x' * 1_000_000}\nb: [{'*a,' * 10_000}]",
        "deep": "[" * 4_000_000,
        "deep-aliases": "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(2000)),
        "empty-documents": "---\n" * 2_000_000,
        "huge": "",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    os.truncate(tmp_path / "huge", 4 << 30)

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (512 << 20, 512 << 20))
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))

    command = [sys.executable, "-m", "epp", "check", *(str(tmp_path / name) for name in files)]
    done = subprocess.run(command, preexec_fn=cap, capture_output=True, text=True)
    causes = ["--max-yaml-nodes", "--max-config-size", "nest", "64 deep", "--max-yaml-nodes", "--max-config-size"]
    assert done.returncode == 1
    for cause, line in zip(causes, done.stderr.splitlines(), strict=True):
        assert cause in line


PIECES = [
    *"-:,[]{}#&*!|>'\"%?\t\n a1\\",
    "<<",
    "---",
    "\n  ",
    ": ",
    "!!int ",
    "\ufeff",
    "\x85",
    "\\ud800",
    "kind: ConfigMap\ndata:",
]


@given(st.lists(st.sampled_from(PIECES)).map("".join).map(str.encode) | st.binary())
def test_anything_is_read_or_refused_by_line(data):
    try:
        for document in decode_documents(data, "f", Limits()):
            document.validate(Pod)
    except SetupError as error:
        assert str(error).split(":")[1].isdecimal()
