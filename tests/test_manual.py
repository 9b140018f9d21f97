"""What holds for the whole manual: its links lead somewhere, and its flags, targets and files exist."""

import re

import pytest

from epp.cli import flags
from tests.harness.inprocess import make_director, route
from tests.harness.tools import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*/README.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_make_targets(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:`|^)make ([a-z-]+)(?:`| *#|$)", text, re.MULTILINE)) <= set(targets)


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert listed == {page.name for page in ROOT.glob("docs/*.md")}


def test_the_table_of_limits_has_every_limit_and_its_default():
    section = (ROOT / "docs/operating.md").read_text().partition("\n## Limits\n")[2].partition("\n## ")[0]
    rows = dict(re.findall(r"^\| `(--[\w-]+)` \| ([^|]+) \|", section, re.MULTILINE))
    limits = [a for a in flags.build_parser()._actions if re.match("--max-|--body-", a.option_strings[0])]
    assert rows.keys() == {action.option_strings[0] for action in limits}
    for action in limits:
        assert (f"`{action.default}`" if action.default else "Unset") in rows[action.option_strings[0]]


def test_the_operating_pages_config_routes():
    (config,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/operating.md").read_text(), re.DOTALL)
    assert route(make_director(config)).response


@pytest.mark.parametrize("page", ["routing.md", "disaggregation.md", "admission.md", "one-server.md"])
def test_a_guides_configs_load(page):
    configs = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert configs and all(make_director(config) for config in configs)


def test_the_architecture_pages_entry_points_exist():
    rows = re.findall(r"^\| `(\w+)` \|.*\| `([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    assert {package for package, _ in rows} == {path.parent.name for path in ROOT.glob("epp/*/__init__.py")}
    assert all((ROOT / "epp" / package / file).exists() for package, file in rows)
