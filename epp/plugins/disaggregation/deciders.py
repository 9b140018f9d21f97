"""Whether a request is worth a separate prefill or encode stage."""

from abc import abstractmethod

from pydantic import Field

import epp
from epp.plugins.prefix.reader import ReadsPrefixes


class Decider(epp.Plugin):
    @abstractmethod
    def splits(self, request: epp.Request, decoder: epp.Endpoint) -> bool:
        """`decoder` is the decode profile's pick."""


class AlwaysDisaggDecider(Decider):
    """Always uses a prefill pod."""

    type_name = "always-disagg-pd-decider"

    def splits(self, request: epp.Request, decoder: epp.Endpoint) -> bool:
        return True


class MultimodalDecider(Decider):
    """Uses an encode pod when the request has images, audio or video."""

    type_name = "always-disagg-multimodal-decider"

    def splits(self, request: epp.Request, decoder: epp.Endpoint) -> bool:
        return request.has_media


class PrefixBasedDecider(ReadsPrefixes, Decider):
    """Uses a prefill pod when the decode pick would have enough of the prompt left to compute."""

    type_name = "prefix-based-pd-decider"

    class Params(ReadsPrefixes.Params):
        non_cached_tokens: int = Field(default=0, ge=0)
        """The fewest uncached tokens worth a split; 0 never splits."""
        prompt_tokens: int = Field(default=0, ge=0)
        """The shortest prompt worth a split."""

    params: Params

    def splits(self, request: epp.Request, decoder: epp.Endpoint) -> bool:
        uncached = request.prompt_tokens - self.prefixes.match(request).cached_tokens(decoder)
        return request.prompt_tokens >= self.params.prompt_tokens and 0 < self.params.non_cached_tokens <= uncached
