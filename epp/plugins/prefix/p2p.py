"""Names a pod from which the chosen one can pull a prompt's KV cache."""

from random import Random

from pydantic import Field

import epp
from epp.experimental import PrefixIndex

SOURCE_HEADER = "x-kv-cache-source-host-port"


class P2pSourceProducer(epp.PreRequest):
    """Sets `x-kv-cache-source-host-port` to a pod that holds more of the prompt than the one that will compute it.

    The source is drawn from the healthy pods within one block of the longest match, each with weight 1 / (1 + its
    queue). Where the index knows tiers, only blocks in CPU memory count, since only those can be pulled.
    """

    type_name = "p2p-source-producer"

    class Params(epp.Params):
        min_cached_token_delta: int = Field(1, ge=1)
        """How many more tokens the source must hold for a pull to be worth it."""
        prefill_profile_name: str = "prefill"
        """The profile whose pick computes the prompt. Without such a pick, the serving pod does."""
        prefix_match_info_producer_name: str | None = None
        """The prefix index to ask. One is added if the config has none."""

    params: Params

    def setup(self) -> None:
        self._index = self.context.require(PrefixIndex, self.params.prefix_match_info_producer_name)  # type: ignore[type-abstract]

    def pre_request(self, request: epp.Request, result: epp.SchedulingResult) -> None:
        match = self._index.match(request)
        pullable = match.held if match.offloaded is None else match.offloaded
        held = {endpoint: blocks for endpoint, blocks in pullable.items() if blocks and not endpoint.health}
        if not held:
            return
        enough = max(held.values()) - 1
        source = _draw([endpoint for endpoint, blocks in held.items() if blocks >= enough], request.id)
        computing = result.picks.get(self.params.prefill_profile_name, (result.endpoint,))[0]
        gain = min(held[source] * match.block_tokens, match.prompt_tokens) - match.cached_tokens(computing)
        if source is not computing and gain >= self.params.min_cached_token_delta:
            request.set_header(SOURCE_HEADER, source.address)


def _draw(endpoints: list[epp.Endpoint], request_id: str) -> epp.Endpoint:
    """By the request's id, so that a retry names the same source."""
    endpoints.sort(key=lambda endpoint: endpoint.address)
    weights = [1 / (1 + endpoint.waiting) for endpoint in endpoints]
    return Random(request_id.encode(errors="replace")).choices(endpoints, weights)[0]
