"""Decides by cost whether a request is worth a prefill pod. `costs.split_costs` has the formula."""

import epp
from epp.experimental import Duration, Health
from epp.plugins.disaggregation.deciders import Decider
from epp.plugins.policy.costs import split_costs
from epp.plugins.policy.model import UsesFleetModel, has_prompt


class CostBasedDecider(UsesFleetModel, Decider):
    """Uses a prefill pod when that adds less time than prefilling on the decode pod would. It has no threshold."""

    type_name = "cost-based-pd-decider"

    class Params(UsesFleetModel.Params):
        prefill_filter: str = "prefill-filter"
        """The filter that keeps the prefill pods."""
        transfer: Duration = 0.01
        """The time to hand a prompt's KV cache from one pod to another, besides `transferPerToken`."""
        transfer_per_token: Duration = 5e-6
        """The same, for each token."""

    params: Params

    def setup(self) -> None:
        super().setup()
        self._filter = self.context.require(epp.Filter, self.params.prefill_filter)  # type: ignore[type-abstract]

    def splits(self, request: epp.Request, decoder: epp.Endpoint) -> bool:
        model, kept = self.model, self._filter.filter(request, self.context.endpoints)
        prefillers = [each for each in kept if each is not decoder and each.health is Health.HEALTHY]
        if not prefillers or not has_prompt(request):
            return False
        prefillers = list(model.shortlisted(request, prefillers))
        new, *uncached = model.uncached_tokens(request, [decoder, *prefillers])
        transfer = self.params.transfer + new * self.params.transfer_per_token
        local, remote = split_costs(
            model.fleet, (decoder, new), (prefillers, uncached), request.prompt_tokens, transfer, self.context.now()
        )
        return remote < local
