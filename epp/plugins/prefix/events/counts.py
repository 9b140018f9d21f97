"""The counters of KV events. Those that llm-d has keep its names."""

import epp
from epp.experimental import Legacy


class EventCounts:
    def __init__(self, context: epp.Context) -> None:
        counter, new, old = context.metrics.counter, "llm_d_epp_kv_cache_index_", "kvcache_index_"
        self.stored, self.removed, self.lookups = (
            counter(f"{new}{name}_total", about, legacy=Legacy(f"{old}{name}_total"))[()]
            for name, about in (
                ("admissions", "Blocks that engines reported storing."),
                ("evictions", "Blocks that engines reported removing."),
                ("lookup_requests", "Requests routed with the index of KV events."),
            )
        )
        self.messages = counter("epp_kv_events_messages_total", "Batches of KV events received.")[()]
        self.skipped = counter("epp_kv_events_skipped_total", "Frames and events that were of no use.", ["reason"])
        self.resets = counter("epp_kv_events_resets_total", "Times that an engine's blocks were dropped.", ["reason"])
        self.replays = counter("epp_kv_events_replays_total", "Replays asked of engines.", ["result"])
