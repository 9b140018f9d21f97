import pytest

from epp.cli import flags
from epp.cli.memory import container_limit

GIB = 1 << 30
V1 = "memory/{}memory.limit_in_bytes"


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        ("0::/", {"memory.max": 2 * GIB}, 2 * GIB),
        ("0::/", {"memory.max": "max"}, None),
        ("0::/slice/epp", {"slice/epp/memory.max": "max", "slice/memory.max": GIB}, GIB),
        ("5:cpu:/\n4:memory:/kubepods/pod1/c1", {V1.format(""): GIB}, GIB),
        ("4:memory:/", {V1.format(""): 9223372036854771712}, None),
        (None, {}, None),
    ],
)
def test_the_limit_is_read_from_either_version_of_cgroups(tmp_path, groups, files, limit):
    files = {f"sys/fs/cgroup/{name}": value for name, value in files.items()}
    for name, value in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    assert container_limit(tmp_path) == limit


@pytest.mark.parametrize(
    ("limit", "arguments", "budget"),
    [(2 * GIB, [], GIB // 2), (None, [], GIB), (GIB, ["--max-buffered-size=1Gi"], GIB)],
)
def test_the_budget_follows_the_limit_unless_it_is_given(monkeypatch, limit, arguments, budget):
    monkeypatch.setattr(flags, "container_limit", lambda: limit)
    assert flags.limits_from(flags.parse(arguments)).buffered_bytes == budget
