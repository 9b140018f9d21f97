"""The cache hits that an index predicts, beside those that servers report. A broken index shows nowhere else."""

import epp
from epp.experimental import BYTES_PER_TOKEN, Legacy, PrefixMatch


class HitMetrics:
    def __init__(self, index: epp.Plugin) -> None:
        metrics, labels, values = index.context.metrics, ("plugin_name", "plugin_type"), (index.name, index.type_name)
        new, old = "llm_d_epp_prefix_indexer_", "inference_extension_prefix_indexer_"
        ratios, sizes = [tenth / 10 for tenth in range(11)], [0, *(2**power for power in range(4, 21))]
        self._ratio = metrics.histogram(
            f"{new}hit_ratio", "Share of the prompt that the pick holds.", ratios, labels, Legacy(f"{old}hit_ratio")
        )[values]
        self._bytes = metrics.histogram(
            f"{new}hit_bytes", "Bytes of the prompt that the pick holds.", sizes, labels, Legacy(f"{old}hit_bytes")
        )[values]
        self._sent, self._expected, *self._answered = (
            metrics.counter(f"epp_prefix_{name}_tokens_total", about, ["endpoint_name"])
            for name, about in (
                ("sent", "Prompt tokens sent to each endpoint, whatever their responses report."),
                ("expected", "Those of the tokens sent that the prefix index took to be cached."),
                ("prompt", "Prompt tokens of the responses that report how many were cached."),
                ("predicted", "Those of them that the prefix index took to be cached."),
                ("reported", "Those of them that the server found cached."),
            )
        )

    def placed(self, match: PrefixMatch, endpoint: epp.Endpoint, is_the_pick: bool) -> None:
        """A prefill pod and a fallback are placements too, but not the pick."""
        cached, name = match.cached_tokens(endpoint), (endpoint.name,)
        self._sent[name].value += match.prompt_tokens
        self._expected[name].value += cached
        if is_the_pick:
            self._ratio.observe(match.ratio(endpoint))
            self._bytes.observe(cached * BYTES_PER_TOKEN)

    def reported(self, match: PrefixMatch, endpoint: epp.Endpoint, prompt: int, cached: int) -> None:
        predicted = round(prompt * match.cached_tokens(endpoint) / max(1, match.prompt_tokens))
        for family, tokens in zip(self._answered, (prompt, predicted, cached), strict=True):
            family[endpoint.name,].add(tokens)

    def forget(self, endpoint: epp.Endpoint) -> None:
        for family in (self._sent, self._expected, *self._answered):
            family.series.pop((endpoint.name,), None)
