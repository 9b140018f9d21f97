"""A real vLLM's frames, sent again through a real ZMQ socket, predict the `cached_tokens` that it reported."""

import json
from base64 import b64decode

import msgspec

from tests.harness.data import reference
from tests.harness.prefixes import serve


def lines(name):
    text = reference(f"captures/kv-events/vllm-{name}.jsonl").read_text()
    return [json.loads(line) for line in text.splitlines()]


def frames(line):
    return [b64decode(frame) for frame in line["frames"]]


async def mispredicted(rig, captured):
    """By step, the predicted and the reported tokens where they differ; and how many requests there were."""
    publisher, subscriber, _ = await rig.pair()
    wrong, requests = {}, 0
    for line in captured:
        if line["kind"] == "start":  # The scraper notices a restart.
            subscriber.director.pool.note_cache_emptied(*subscriber.director.pool.endpoints)
        elif line["kind"] == "event":
            async with subscriber.hearing():
                publisher.send(*frames(line))
        elif line["kind"] == "request":
            body = {name: line["body"].get(name) for name in ("model", "cache_salt")}
            (predicted,) = subscriber.cached(body | {"prompt": line["render_token_ids"]})
            requests += 1
            if predicted != (reported := line["usage"]["prompt_tokens_details"]["cached_tokens"]):
                wrong[line["step"]] = (predicted, reported)
    return wrong, requests


async def test_a_session_is_exact_but_for_the_reset_that_vllm_announces_late(rig):
    assert await mispredicted(rig, lines("0.35-session")) == ({"after reset": (224, 0)}, 23)


async def test_the_same_events_as_arrays(rig):
    session = lines("0.35-session")
    arrays = [line for line in lines("0.23-arrays-reencoded") if line["kind"] == "event"]
    captured = []
    for line in session:
        if line["kind"] == "event" and not arrays:
            break
        captured.append(arrays.pop(0) if line["kind"] == "event" else line)
    wrong, requests = await mispredicted(rig, captured)
    assert wrong.keys() <= {"after reset"} and requests >= 19


async def test_a_hybrid_model_with_an_adapter_and_byte_hashes(rig):
    wrong, requests = await mispredicted(rig, lines("0.35-hybrid-lora-bytes"))
    # No event has named the adapter before its first request, and the dense group cannot show what a window dropped.
    assert (wrong, requests) == ({"adapter": (96, 0), "first half of long": (96, 0)}, 12)


async def test_tags_inform_a_subscriber_that_saw_no_request(rig):
    """The engine repeats whatever it was sent, so our tag takes the place of the captured one."""
    publisher, listener, _ = await rig.pair(keys="tags")
    sender, errors, tag = await rig.subscribe(publisher, "tags"), [], None
    for line in lines("0.35-tags"):
        if line["kind"] == "request":
            if "cached_tokens" not in line:  # The rest only try the header on other routes.
                break
            request = serve(sender.director, line["body"], line["path"]).request
            tag, share = request.headers["x-session-id"], listener.cached(line["body"], line["path"])[0]
            usage = line["usage"]
            predicted = share / request.prompt_tokens * usage["prompt_tokens"]
            errors.append(predicted - line["cached_tokens"])
        elif line["kind"] == "event":
            topic, number, payload = frames(line)
            time, events, rank = msgspec.msgpack.decode(payload)
            events = [event | {"session_id": tag} if "session_id" in event else event for event in events]
            async with listener.hearing():
                publisher.send(topic, number, msgspec.msgpack.encode([time, events, rank]))
    mean, worst = sum(map(abs, errors)) / len(errors), max(map(abs, errors))
    assert len(errors) == 12 and mean <= 16 and worst <= 48, "half a block on average, and one and a half at worst"
