"""A prompt's keys follow what an engine would render, and not how the request's JSON is spelled."""

import json
from random import Random

import pytest

import epp
from epp.api.limits import Limits
from epp.plugins.prefix.keys import block_digests
from epp.plugins.producers.inflight import InFlightLoadProducer
from epp.testing import make_request
from tests.harness.inprocess import make_director, route
from tests.harness.prefixes import serve

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
WORDS = ["alder", "birch", '"cedar"', "elm\n", "冷杉", "🌲", "a/b", "back\\slash", "{", "[", "\t", "é"]
MARKER = {"cache_control": {"type": "ephemeral"}}


def keys(body, path=CHAT):
    return block_digests(make_request(body, path=path), 256, 10_000)


def words(random):
    return " ".join(random.choices(WORDS, k=random.randint(1, 60)))


def conversation(random):
    """A system prompt, tools as (name, description, schema), and turns, each a tuple that starts with its kind."""
    schema = {"type": "object", "properties": {"b": {"type": "string"}, "a": {"enum": [1, 2]}}}
    tools = [(f"tool{number}", words(random), schema) for number in range(random.randint(0, 2))]
    turns = []
    for _ in range(random.randint(1, 4)):
        turns.append(("user", words(random), random.choice([None, random.randbytes(9).hex()])))
        if random.random() < 0.5:
            turns += [("call", words(random), {"b": words(random), "a": 1}), ("result", words(random))]
        turns.append(("assistant", words(random), random.choice([None, words(random)])))
    return words(random), tools, turns


def text(random, value, kind="text"):
    return random.choice([value, [{"type": kind, "text": value}], [{"type": kind, "text": value, **MARKER}]])


def as_chat(random, system, tools, turns):
    messages = [{"role": "system", "content": text(random, system)}]
    for kind, said, *more in turns:
        message = {"role": {"call": "assistant", "result": "tool"}.get(kind, kind), "content": text(random, said)}
        if kind == "user" and more[0]:
            picture = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{more[0]}"}}
            message["content"] = [{"type": "text", "text": said}, picture]
        elif kind == "call":
            function = {"name": "f", "arguments": spell(random, more[0]).decode()}
            message["tool_calls"] = [{"id": "c", "type": "function", "function": function}]
        elif kind == "result":
            message["tool_call_id"] = "c"
        elif kind == "assistant":
            message |= {random.choice(["reasoning", "reasoning_content"]): more[0], "refusal": None, "tool_calls": []}
        messages.append(message)
    tools = [{"type": "function", "function": {"name": n, "description": d, "parameters": s}} for n, d, s in tools]
    return CHAT, {"messages": messages, "tools": tools or None}


def as_responses(random, system, tools, turns):
    items = []
    for kind, said, *more in turns:
        if kind == "result":
            items.append({"type": "function_call_output", "call_id": "c", "output": text(random, said, "input_text")})
            continue
        if kind == "assistant" and more[0]:
            items.append({"type": "reasoning", "id": "r", "content": [{"type": "reasoning_text", "text": more[0]}]})
        role, part = ("user", "input_text") if kind == "user" else ("assistant", "output_text")
        optional = random.choice([{}, {"type": "message", "status": "completed", "id": str(random.random())}])
        items.append({"role": role, "content": text(random, said, part), **optional})
        if kind == "user" and more[0]:
            picture = {"type": "input_image", "image_url": f"data:image/png;base64,{more[0]}"}
            items[-1]["content"] = [{"type": part, "text": said}, picture]
        elif kind == "call":
            items.append({"type": "function_call", "call_id": "c", "name": "f", "arguments": json.dumps(more[0])})
    tools = [{"type": "function", "name": n, "description": d, "parameters": s} for n, d, s in tools]
    return RESPONSES, {"instructions": system, "input": items, "tools": tools}


def as_anthropic(random, system, tools, turns):
    messages = []
    for kind, said, *more in turns:
        content, part = text(random, said), {"type": "text", "text": said}
        if kind == "user" and more[0]:
            source = {"type": "base64", "media_type": "image/png", "data": more[0]}
            content = [part, {"type": "image", "source": source, **random.choice([{}, MARKER])}]
        elif kind == "call":
            content = [part, {"type": "tool_use", "id": "c", "name": "f", "input": more[0]}]
        elif kind == "result":
            content = [{"type": "tool_result", "tool_use_id": "c", "content": content, **random.choice([{}, MARKER])}]
        elif kind == "assistant" and more[0]:
            content = [{"type": "thinking", "thinking": more[0], "signature": str(random.random())}, part]
        messages.append({"role": "user" if kind in ("user", "result") else "assistant", "content": content})
    billing = {"type": "text", "text": f"x-anthropic-billing-header: cch={random.getrandbits(20):x};"}
    system = random.choice([text(random, system), [billing, {"type": "text", "text": system}]])
    tools = [{"name": n, "description": d, "input_schema": s, **random.choice([{}, MARKER])} for n, d, s in tools]
    return MESSAGES, {"system": system, "messages": messages, "tools": tools}


def spell(random, value):
    def shuffled(value):
        if isinstance(value, dict):
            return {name: shuffled(value[name]) for name in random.sample(list(value), len(value))}
        return list(map(shuffled, value)) if isinstance(value, list) else value

    spelled = json.dumps(shuffled(value), ensure_ascii=random.random() < 0.5, indent=random.choice([None, 2]))
    return (spelled.replace("a/b", "a\\/b") if random.random() < 0.5 else spelled).encode()


def any_spelling(random, content):
    path, body = random.choice([as_chat, as_responses, as_anthropic])(random, *content)
    return keys(spell(random, body | {"model": "m", "temperature": random.random()}), path)


def changed(random, system, tools, turns):
    turns, place = list(turns), random.randrange(len(turns))
    kind, said, *more = turns[place]
    match random.randrange(6):
        case 0:
            system += "."
        case 1:
            tools = [*tools[1:], ("other", "", {"type": "object"})]
        case 2:
            del turns[place]
        case 3 if more:
            turns[place] = (kind, said, {"b": "other"} if kind == "call" else "ff00")
        case 4 if kind == "user":
            turns[place] = ("assistant", said, None)
        case _:
            cut = random.randrange(len(said))
            turns[place] = (kind, f"{said[:cut]}#{said[cut + 1 :]}", *more)
    return system, tools, turns


@pytest.mark.parametrize("seed", range(4))
def test_respelling_never_changes_the_keys_and_changing_the_content_always_does(seed):
    random = Random(seed)
    for _ in range(40):
        content = conversation(random)
        (same,) = {any_spelling(random, content) for _ in range(4)}
        assert any_spelling(random, changed(random, *content)) != same


def test_a_completion_is_its_text():
    spellings = (b'"\xe5\x86\xb7/\\n"', b'"\\u51b7\\/\\u000a"', b'[ "\\u51B7/\\n" ]')
    assert {make_request(b'{"prompt": %b}' % each).prompt for each in spellings} == {"冷/\n".encode()}


@pytest.mark.parametrize(
    "later",
    [
        b'{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "u"}}]}',
        b'{"role": "user", "content": "half an emoji \\ud83d", "score": NaN}',
        b'{"role": "user", "content": "caf\xe9"}',
        b'{"role": "user", "content": "%b"}' % (b"{[" * 10_000),
        b'{"role": "critic", "content": 7, "deep": [[[[[[[[[[1]]]]]]]]]]}',
        b'[], null, {"type": []}, {"content": [{"type": {}}, [], null], "role": [], "tool_calls": 3}',
    ],
    ids=["picture", "lenient", "latin-1", "code", "deep", "nonsense"],
)
def test_no_later_message_changes_the_start(later):
    first = json.dumps({"role": "user", "content": "冷杉\n" * 50}).encode()
    short, long = (make_request(b'{"messages": [%b]}' % each, path=CHAT) for each in (first, first + b"," + later))
    assert long.prompt.startswith(short.prompt) and len(long.prompt) > len(short.prompt)


def test_text_cannot_pass_for_a_turn():
    two = make_request({"messages": [{"role": "user", "content": each} for each in "ab"]}, path=CHAT).prompt
    forged = two[16:].decode("latin-1")
    assert make_request({"messages": [{"role": "user", "content": forged}]}, path=CHAT).prompt != two


def test_a_coding_agent_keeps_its_pod_though_its_billing_line_changes():
    director, random = make_director(endpoints=4), Random(0)

    def turn(chat, length):
        system = [{"type": "text", "text": f"x-anthropic-billing-header: cch={random.getrandbits(20):05x};"}]
        messages = [{"role": "user", "content": f"chat {chat} " * 3000}, *[{"role": "user", "content": "on"}] * length]
        return {"model": "m", "system": [*system, {"type": "text", "text": "You edit code."}], "messages": messages}

    homes = [serve(director, turn(chat, 0), MESSAGES).response.endpoint for chat in range(14)]
    assert len(set(homes)) > 1
    for length in (1, 2, 3):
        assert [serve(director, turn(chat, length), MESSAGES).response.endpoint for chat in range(14)] == homes


PICTURE = {"image_url": "A" * 800_000}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (RESPONSES, [{"type": "function_call_output", "output": [{"type": "input_image", **PICTURE}]}]),
        (
            RESPONSES,
            [{"type": "computer_call_output", "output": {"type": "computer_screenshot", **PICTURE}}],
        ),
        (
            MESSAGES,
            [{"content": [{"type": "tool_result", "content": [{"type": "image", "source": PICTURE}]}]}],
        ),
    ],
    ids=["function", "computer", "anthropic"],
)
def test_a_picture_that_a_tool_returns_is_a_picture(path, body):
    request = make_request({"input": body, "messages": body}, path=path)
    assert request.has_media and 256 < request.prompt_tokens < 280


@pytest.mark.parametrize(
    ("body", "choices"),
    [
        ({"prompt": "a"}, 1),
        ({"prompt": "a", "n": 16}, 16),
        ({"prompt": "a", "n": "junk"}, 1),
        ({"prompt": [[1], [2], [3]], "n": 2}, 6),
    ],
)
def test_each_answer_that_is_asked_for_counts(body, choices):
    assert make_request(body).choices == choices


@pytest.mark.parametrize("limit", [5, 9, 10, 30])
def test_the_limit_on_depth_is_exact_inside_a_conversation(limit):
    def nested(levels):
        return b'{"messages": [{"content": "%b", "a": %b}]}' % (b"[" * 99, b"[" * (levels - 3) + b"]" * (levels - 3))

    director = make_director(limits=Limits(json_depth=limit))
    route(director, nested(limit), CHAT)
    with pytest.raises(epp.Reject, match="nested too deeply"):
        route(director, nested(limit + 1), CHAT)


def test_every_answer_is_booked():
    director = make_director("plugins: [{type: inflight-load-producer, parameters: {addEstimatedOutputTokens: true}}]")
    endpoint = route(director, {"prompt": list(range(100)), "max_tokens": 10, "n": 16}).response.endpoint
    assert director.context.require(InFlightLoadProducer).tokens(endpoint) == 100 + 16 * 10
