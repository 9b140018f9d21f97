from epp.config import api_reference, catalog, reference, registry, signatures
from tests.harness.tools import ROOT


def test_the_reference_page_is_current():
    page = (ROOT / "docs/plugin-reference.md").read_text()
    assert page == reference.render(), "run: python -m epp.config.reference > docs/plugin-reference.md"


def test_the_api_page_is_current_and_describes_every_role():
    page = (ROOT / "docs/plugin-api.md").read_text()
    assert page == api_reference.render(), "run: make reference"
    assert [role for role in signatures.ROLES if f".{role.__name__}\n" not in page or not role.__doc__] == []


def test_every_built_in_is_described():
    plugins = [catalog.describe(name, kind) for name, kind in registry.built_ins().items()]
    assert [plugin.type for plugin in plugins if not plugin.description] == []
