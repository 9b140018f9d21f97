"""The base of built-ins that ask an index how much of a prompt each endpoint holds."""

import epp
from epp.experimental import PrefixIndex


class ReadsPrefixes(epp.Plugin):
    class Params(epp.Params):
        prefix_match_info_producer_name: str = PrefixIndex.default_type
        """The index to ask. If unset, the config's own; the approximate one is added if it has none."""

    def setup(self) -> None:
        super().setup()
        named = "prefix_match_info_producer_name" in self.params.model_fields_set
        name = self.params.prefix_match_info_producer_name if named else None
        self.prefixes: PrefixIndex = self.context.require(PrefixIndex, name)  # type: ignore[type-abstract]
