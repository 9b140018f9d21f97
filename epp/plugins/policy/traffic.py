"""What a usual request is like, which stands in for whatever cannot be seen of a particular one."""

import math

import epp

_REMEMBERED_REQUESTS = 200
_PRIOR_OUTPUT_TOKENS = 256
_PREFILL_MEMORY_SECONDS = 20.0
_MOST_PREFILL_SHARE = 0.9


class Traffic:
    def __init__(self) -> None:
        self.prompt_tokens = 1000.0
        self.uncached_tokens = 1000.0
        self.output_tokens = float(_PRIOR_OUTPUT_TOKENS)
        self.seconds = 1.0
        """How long a request that succeeds stays on its endpoint."""
        self.local_prefill = 1.0
        """The share of prefill that is left to the decoding endpoint: below 1 where prefill pods take some."""
        self._prompts = self._successes = 0
        self._local_tokens = 0.0
        self._answers = 10.0  # The prior counts for a few, since the shortest answers are the first to end.
        self._stalled_share = self._stalled_at = 0.0

    def saw_prompt(self, tokens: int, uncached: int, prefilled_elsewhere: bool) -> None:
        self._prompts = count = min(self._prompts + 1, _REMEMBERED_REQUESTS)
        self.prompt_tokens += (tokens - self.prompt_tokens) / count
        self.uncached_tokens += (uncached - self.uncached_tokens) / count
        self._local_tokens += ((0 if prefilled_elsewhere else uncached) - self._local_tokens) / count
        self.local_prefill = self._local_tokens / self.uncached_tokens

    def saw_answers(self, tokens: float, count: float = 1) -> None:
        kept = min(self._answers, _REMEMBERED_REQUESTS)
        self._answers = kept + count
        self.output_tokens = (self.output_tokens * kept + tokens) / self._answers

    def saw_success(self, seconds: float) -> None:
        self._successes = min(self._successes + 1, _REMEMBERED_REQUESTS)
        self.seconds += (seconds - self.seconds) / self._successes

    def saw_stall(self, seconds_per_endpoint: float, now: float) -> None:
        self._stalled_share = self._faded_share(now) + seconds_per_endpoint / _PREFILL_MEMORY_SECONDS
        self._stalled_at = now

    def prefill_share(self, now: float) -> float:
        """The share of the fleet's recent time in which prefill held up decoding."""
        return min(_MOST_PREFILL_SHARE, self._faded_share(now))

    def expected_output(self, request: epp.Request) -> float:
        if not request.generates_text:
            return 1.0
        limit = request.max_tokens
        return request.choices * max(1.0, self.output_tokens if limit is None else min(limit, self.output_tokens))

    def _faded_share(self, now: float) -> float:
        if now <= self._stalled_at:
            return self._stalled_share
        return self._stalled_share * math.exp((self._stalled_at - now) / _PREFILL_MEMORY_SECONDS)
