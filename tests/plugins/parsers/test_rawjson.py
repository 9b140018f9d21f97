"""The field reader, the splicer and the depth check, held against a full JSON parse."""

import json
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from epp.api.limits import Limits
from epp.plugins.parsers import punctuation, rawjson
from tests.harness.inprocess import make_director, route
from tests.harness.json_values import depth_of, spellings, texts, values
from tests.harness.oip import refusal

objects = st.dictionaries(texts | st.just("model"), values, max_size=5)


@given(objects, spellings)
def test_fields_are_those_of_a_full_parse(value, spell):
    fields = rawjson.read_object(spell(value))
    assert {name: json.loads(bytes(raw)) for name, raw in fields.items()} == value


@given(objects, spellings, texts)
def test_a_splice_changes_one_value_and_no_other_byte(value, spell, name):
    body = spell(value)
    spliced = rawjson.set_field(body, "model", name)
    assert json.loads(spliced) == value | {"model": name}
    if "model" in value:
        marked = spell(value | {"model": "MARK"})
        assert spliced == marked.replace(b'"MARK"', json.dumps(name, ensure_ascii=False).encode())


def test_a_splice_changes_every_spelling_of_a_repeated_key():
    body = b'{"model":[1,{"model":2}],"n":9007199254740993,"mod\\u0065l" : "a","x":1.10}'
    assert rawjson.set_field(body, "model", "b") == b'{"model":"b","n":9007199254740993,"mod\\u0065l" : "b","x":1.10}'


def test_what_python_servers_accept_is_read_and_spliced():
    body = b'\xef\xbb\xbf{"a":[NaN,-Infinity,Infinity],"model":"NaN-7b","prompt":"\\ud83d"}'
    assert bytes(rawjson.read_object(body)["model"]) == b'"NaN-7b"'
    assert rawjson.set_field(body, "model", "b") == body.replace(b"NaN-7b", b"b")


@pytest.mark.parametrize("body", [b"", b"[]", b'{"a":1NaN}', b'{"a":1}x', b'{"a":[1,]}', b"\xff"])
def test_other_bodies_are_refused(body):
    assert refusal(rawjson.read_object, body).status == 400


@given(values, spellings)
def test_depth_is_that_of_a_full_parse(value, spell):
    text, depth = spell([value]), depth_of([value])
    punctuation.check_depth(text, depth)
    assert "nested too deeply" in refusal(punctuation.check_depth, text, depth - 1).message


def test_depth_within_a_long_conversation():
    body = json.dumps({"messages": [{"content": "[{" * 100}] * 50 + [{"content": [[{"a": "]"}]]}]}).encode()
    rawjson.read_object(body, 6)
    assert "nested too deeply" in refusal(rawjson.read_object, body, 5).message


def test_strings_may_straddle_the_slices_of_a_long_text():
    text = json.dumps([["[[[", 'x"]'] for _ in range(100_000)]).encode()
    assert punctuation.outside_strings(text, b" ", b"0") == b"[%b]" % b",".join([b"[0,0]"] * 100_000)


@pytest.mark.parametrize("path", ["/v1/completions", "/v2/models/m/infer", "/predictions/m"])
@pytest.mark.parametrize("padding", [0, 3000])
@pytest.mark.parametrize("depth", [21, 100_000])
def test_the_nesting_limit_holds_on_every_route(path, padding, depth):
    def body(levels):
        data = b"[" * (levels - 3) + b"1," * padding + b"1" + b"]" * (levels - 3)
        return b'{"prompt":"[[[[[[[[[[[[[[[[[[[[[[[","x":[{"data":%b}]}' % data

    director = make_director(limits=Limits(json_depth=20))
    route(director, body(20), path)
    assert "the limit is 20 levels" in refusal(route, director, body(depth), path).message


@pytest.mark.parametrize(
    "body",
    [
        b"{%b}" % b",".join([b'"a":1'] * 20_000),
        b'{"a":[%b]}' % b",".join([b"{}"] * 600_000),
        b'{"a":[%b]}' % b",".join([b"[" * 100 + b"]" * 100] * 6000),
    ],
    ids=["keys", "objects", "towers"],
)
def test_a_body_of_countless_parts_is_refused(body):
    assert refusal(rawjson.read_object, body).status == 413


@given(st.text("ab", max_size=40), st.sampled_from([b"a", b"aa", b"ab", b"aba"]))
def test_replacing_in_slices_is_replacing(text, old):
    with mock.patch.object(punctuation, "_SLICE_BYTES", 4):
        assert punctuation.replaced(text.encode(), old, b"-") == text.encode().replace(old, b"-")
