"""The requests that were sent to the Go picker get the same treatment here, or the migration page says otherwise."""

import json

from tests.harness.data import reference
from tests.harness.tools import ROOT
from tests.parity.replay import Replay

MIGRATING = (ROOT / "docs/migrating.md").read_text()
KINDS = {
    "whose shape it does not know": {
        200: "completion-batch-ids completion-empty-prompt completion-prompt-embeds completion-prompt-object "
        "completion-null-prompt chat-empty-messages chat-messages-string chat-image-url-string chat-content-number "
        "chat-content-object chat-cache-salt-number responses-no-input embeddings-chat-form"
    },
    "Refuses a request with no `model`": {200: "no-model empty-model null-model number-model"},
    "Refuses a compressed body, a byte-order mark and `NaN`": {200: "gzip-body byte-order-mark nan"},
    "refuses every other parser's routes": {200: "openai-only-anthropic"},
    "when metrics are stale": {200: "stale-metrics-sheddable flow-stale-metrics"},
    "Sheds or queues calls that do no inference": {200: "flow-tokenize"},
    "an empty POST to an inference route, and a tensor": {400: "empty-post oip-infer-shape-mismatch"},
    "no limit on a body's size or depth": {400: "deep-json", 413: "large-70mb"},
    "Matches the subset hint by IP": {503: "subset-other-port subset-as-string subset-get", 200: "dp-subset-port"},
    "Works only with full-duplex bodies": {200: "buffered-mode"},
    "Sends model lists, health checks, loads and unloads to one pod": {
        200: "get-models get-health saturated-sheddable-get flow-get-models flow-get-health filter-leaves-nothing-get "
        "admin-route"
    },
    "Passes on a client's `x-prefiller-host-port`": {200: "client-prefiller"},
    "which can round numbers": {200: "rewrite-numbers"},
    "Rewrites the model on inference routes only": {200: "rewrite-count-tokens rewrite-rerank"},
    "Gives no `x-llm-d-request-dropped-reason` for a shed request": {
        429: "saturated-sheddable saturated-sheddable-old-header saturated-sheddable-anthropic sheddable-queue-5-kv-0 "
        "sheddable-queue-0-kv-0.8 no-pods-sheddable"
    },
    "500 when an admitter denies or a bodiless request finds no pod; 429 when filters leave nothing": {
        429: "admitter-denies",
        503: "no-pods-get flow-no-pods-get filter-leaves-nothing",
    },
    "Refuses the newcomer when the queue is full": {429: "flow-full-gold"},
}
"""For each kind of difference, in the migration page's words: the requests that show it, by the status here."""


def test_the_migration_page_lists_each_kind():
    assert [kind for kind in KINDS if kind not in MIGRATING] == []


async def test_every_difference_is_of_a_listed_kind(rig):
    records = [json.loads(line) for line in reference("captures/go-picker/wire.jsonl").read_text().splitlines()]
    listed = {
        (name, status): kind
        for kind, by_status in KINDS.items()
        for status, names in by_status.items()
        for name in names.split()
    }
    replay, unlisted, shown = Replay(rig), {}, set()
    await replay.start()
    for record in records:
        go, ours = await replay.run(record)
        if go != ours and (kind := listed.get((record["name"], ours.status))):
            shown.add(kind)
        elif go != ours:
            unlisted[record["name"]] = f"Go: {go}; here: {ours}"
    assert (len(records), unlisted, KINDS.keys() - shown) == (166, {}, set())
