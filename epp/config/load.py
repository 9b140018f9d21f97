"""From YAML to a PickerConfig. No plugin is imported until the Director is built."""

import os
from collections.abc import Sequence
from pathlib import Path

from epp.api.errors import SetupError
from epp.api.limits import Limits
from epp.config.schema import KIND, PickerConfig
from epp.config.upgrade import upgrade
from epp.yamlfiles.documents import Document, parse_documents, read_documents
from epp.yamlfiles.tree import Node
from epp.yamlfiles.validation import Invalid, validate

_DEFAULT = "plugins: [{type: marginal-cost-scorer}]"


def load_text(
    text: str, source: str = "the config", limits: Limits | None = None, gates: Sequence[str] = ()
) -> PickerConfig:
    return _load(_the_config(parse_documents(text, source, limits or Limits()), source), None, gates)


def load_file(path: Path, limits: Limits | None = None, gates: Sequence[str] = ()) -> PickerConfig:
    return _load(_the_config(read_documents(path, limits or Limits()), str(path)), path.absolute().parent, gates)


def default_config(gates: Sequence[str] = ()) -> PickerConfig:
    return load_text(_DEFAULT, "the default config", gates=gates)


def load_sound_part(
    written: Document, folder: Path | None = None, gates: Sequence[str] = ()
) -> tuple[PickerConfig, list[str]]:
    """The config without its faulty fields, and a line for each of those. Building it may show further faults."""
    upgraded = upgrade(written.root, os.environ, gates)
    config, faults = _validate_what_can_be(upgraded.root)
    config._document, config._folder = Document(written.source, upgraded.root), folder
    for node, text in upgraded.notices:
        config.notice(node, text)
    flow_control = upgraded.root.at("flowControl").entries
    queue_settings = [node for name, node in flow_control.items() if name != "saturationDetector"]
    if queue_settings and not config.gate("flowControl"):
        config.notice(queue_settings[0], "has no effect without `featureGates: [flowControl]`")
    return config, [written.describe(fault.node, fault.cause) for fault in (*upgraded.faults, *faults)]


def _load(written: Document, folder: Path | None, gates: Sequence[str]) -> PickerConfig:
    config, faults = load_sound_part(written, folder, gates)
    if faults:
        raise SetupError("\n".join(faults))
    return config


def _validate_what_can_be(root: Node) -> tuple[PickerConfig, list[Invalid]]:
    """Takes faulty nodes out of the tree until it fits. What goes wrong only through that is not reported."""
    faults: list[Invalid] = []
    while True:
        try:
            return validate(PickerConfig, root), faults
        except Invalid as invalid:
            faults = faults or invalid.all
            if not root.remove(fault.node for fault in invalid.all):
                root.value = None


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
