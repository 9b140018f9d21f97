"""All that the policy knows and has learned of the fleet. It outlives a reload of the config."""

import math
from collections.abc import Sequence

import epp
from epp.experimental import Speed
from epp.plugins.policy.ledger import Booking, Ledger
from epp.plugins.policy.ranking import Ranking
from epp.plugins.policy.reuse import Reuse
from epp.plugins.policy.service_times import ServiceTimes
from epp.plugins.policy.speeds import StepModel, Work, attention_pairs
from epp.plugins.policy.traffic import Traffic


class Fleet:
    def __init__(self) -> None:
        self.speeds, self.traffic = speeds, traffic = StepModel(), Traffic()
        self.service_times, self.reuse, self.ranking = ServiceTimes(), Reuse(), Ranking()
        self.ledgers = epp.Slot(lambda endpoint: Ledger(endpoint, speeds, traffic))
        self._last_asked: tuple[Sequence[epp.Endpoint], list[Ledger]] = ((), [])

    def ledgers_of(self, endpoints: Sequence[epp.Endpoint]) -> list[Ledger]:
        if endpoints is not self._last_asked[0]:  # Most requests are offered the same tuple: the whole pool.
            self._last_asked = (tuple(endpoints), list(map(self.ledgers.__getitem__, endpoints)))
        return self._last_asked[1]

    def mean_use(self, ledgers: Sequence[Ledger]) -> tuple[float, float]:
        """The mean load and KV use. In a large pool they are the pool's, since a short list would flatter them."""
        if ranked := len(self.ranking.ranks):
            return self.ranking.total_load / ranked, self.ranking.total_kv_usage / ranked
        load = kv_usage = 0.0
        for ledger in ledgers:
            load += ledger.endpoint.in_flight + ledger.bypassing
            kv_usage += ledger.kv_usage
        return load / len(ledgers), kv_usage / len(ledgers)

    def speed(self, endpoint: epp.Endpoint, now: float) -> Speed | None:
        speeds, ledger = self.speeds, self.ledgers[endpoint]
        if not speeds.samples:
            return None
        slowness, prices = speeds.slowness(endpoint, now), speeds.prices
        return Speed(
            step_seconds=slowness * prices.steps,
            prefill_token_seconds=slowness * prices.prefill_tokens,
            attention_pair_seconds=slowness * prices.attention_pairs,
            context_token_seconds=slowness * prices.context_tokens,
            relative=speeds.typical / slowness,
            kv_tokens=int(ledger.kv_capacity) if ledger.kv_capacity < math.inf else None,
            slots=int(ledger.slots) if ledger.slots < math.inf else None,
            stall_share=speeds.parameters.stall,
            decoding_request_seconds=slowness * prices.decoding_requests,
        )

    def learn_from_response(
        self, booking: Booking, response: epp.Response, prompt: int, output: int, streamed: bool, now: float
    ) -> None:
        """Times one answer of `output` tokens, for a server with no counters to read."""
        ledger, usage, endpoint = booking.ledger, response.usage, response.endpoint
        prefill = booking.prefill_tokens
        if usage is not None and usage.prompt_tokens is not None and usage.cached_tokens is not None:
            prompt, prefill = max(1, usage.prompt_tokens), max(1, usage.prompt_tokens - max(0, usage.cached_tokens))
        pairs = attention_pairs(prefill, prompt)
        running = min(ledger.slots, endpoint.load)
        scale = running / len(ledger.bookings)  # Requests that we cannot see are taken to be like ours.
        stalling = (ledger.prefill_booked - booking.position) * max(1.0, scale)
        context = (booking.context_at_start + ledger.context_tokens) / 2 * scale
        requests = (min(ledger.slots, booking.requests_at_start) + running) / 2
        if not streamed:
            if not booking.queued:
                work = Work(output, prefill, output * context, pairs, stalling, output * requests)
                self.speeds.observe(endpoint, work, now - response.routed_at, now)
            return
        if not booking.queued:
            work = Work(1.5, prefill, 1.5 * booking.context_at_start * scale, pairs, 0, 1.5 * booking.requests_at_start)
            self.speeds.observe(endpoint, work, booking.first_token_at - response.routed_at, now)
        if output > 1:
            work = Work(output - 1, 0, (output - 1) * context, 0, stalling, (output - 1) * requests)
            self.speeds.observe(endpoint, work, now - booking.first_token_at, now)
