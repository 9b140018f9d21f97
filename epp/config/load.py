"""From YAML to a PickerConfig. No plugin is imported until the Director is built."""

import os
from pathlib import Path

from epp.api.errors import SetupError
from epp.api.limits import Limits
from epp.config import unsupported
from epp.config.schema import KIND, PickerConfig
from epp.config.upgrade import upgrade
from epp.yamlfiles.documents import Document, parse_documents, read_documents
from epp.yamlfiles.validation import Invalid

_DEFAULT = "plugins: [{type: marginal-cost-scorer}]"


def load_text(text: str, source: str = "the config", limits: Limits | None = None) -> PickerConfig:
    return load_documents(parse_documents(text, source, limits or Limits()), source)


def load_file(path: Path, limits: Limits | None = None) -> PickerConfig:
    config = load_documents(read_documents(path, limits or Limits()), str(path))
    config._folder = path.absolute().parent
    return config


def default_config() -> PickerConfig:
    return load_text(_DEFAULT, "the default config")


def load_documents(documents: list[Document], source: str) -> PickerConfig:
    written = _the_config(documents, source)
    try:
        root, notices = upgrade(written.root, os.environ)
        unsupported.refuse_fields(root)
    except Invalid as invalid:
        raise SetupError(written.describe(invalid.node, invalid.cause)) from None
    document = Document(source, root)
    config = document.validate(PickerConfig)
    config._document = document
    for node, text in notices:
        config.notice(node, text)
    queue_settings = [node for name, node in root.at("flowControl").entries.items() if name != "saturationDetector"]
    if queue_settings and not config.gate("flowControl"):
        config.notice(queue_settings[0], "has no effect without `featureGates: [flowControl]`")
    return config


def _the_config(documents: list[Document], source: str) -> Document:
    """Kubernetes objects may share the file. A document with no `kind` counts only if none has ours."""
    configs = [document for document in documents if document.root.at("kind").text == KIND]
    configs = configs or [document for document in documents if not document.root.at("kind").text] or documents[:1]
    if not configs:
        raise SetupError(f"{source} is empty; it should hold an {KIND}")
    if len(configs) > 1:
        raise configs[1].fault((), f"a second config, after the one on line {configs[0].root.line}; keep one")
    if (kind := configs[0].root.at("kind").text) not in (KIND, ""):
        raise configs[0].fault(("kind",), f"should be {KIND!r}, not {kind!r}")
    return configs[0]
