"""The element counter, held against a full JSON parse."""

import json
from functools import reduce

from hypothesis import given, settings
from hypothesis import strategies as st

from epp.plugins.parsers.oip import arrays
from epp.plugins.parsers.oip.payload import PAYLOAD, Reading
from tests.harness.inprocess import make_director
from tests.harness.json_values import leaves, numbers, spellings, texts, values
from tests.harness.oip import send, tensor

number_arrays = st.lists(st.recursive(numbers, lambda inner: st.lists(inner, max_size=3), max_leaves=6), max_size=4)
scalars = values.filter(lambda value: not isinstance(value, list))
even_arrays = st.builds(
    lambda row, lengths: reduce(lambda inner, length: [inner] * length, lengths, row),
    st.lists(numbers, max_size=4) | st.lists(scalars, max_size=3),
    st.lists(st.integers(1, 3), max_size=2),
)
any_arrays = st.lists(values, max_size=4) | number_arrays | even_arrays | st.lists(even_arrays, max_size=3)
maybe_long = st.builds(lambda data, times: data * times, even_arrays, st.sampled_from([1, 1500]))


def nesting(data):
    if not isinstance(data, list):
        return ()
    inner = {nesting(item) for item in data} or {()}
    return None if len(inner) > 1 or None in inner else (len(data), *inner.pop())


@settings(max_examples=400)
@given(any_arrays, spellings)
def test_the_count_is_that_of_a_full_parse(data, spell):
    assert arrays.count(spell(data), Reading(()).spend) == (leaves(data), nesting(data))


@settings(max_examples=60)
@given(st.lists(maybe_long, min_size=1, max_size=3), texts, st.integers(0, 3), st.permutations(range(4)), spellings)
def test_a_repair_among_other_tensors_changes_only_its_shape(datas, string, place, order, spell):
    def body(length):
        tensors = [tensor(f"t{n}", "BYTES", [leaves(data)], data) for n, data in enumerate(datas)]
        tensors.insert(place, tensor("text", "BYTES", [1, length], [string]))
        return {"inputs": [dict(list(t.items())[n] for n in order) for t in tensors], "data": datas[0]}

    sent = spell(body(len(string)))
    request = send(make_director(), sent)
    assert json.loads(request.body) == body(1)
    assert len(request.body) == len(sent)
    assert sum(a != b for a, b in zip(request.body, sent, strict=True)) <= len(str(len(string)))
    counted = [(t.elements, t.nested) for t in PAYLOAD[request].tensors if t.name != "text"]
    assert counted == [(leaves(data), len(nesting(data)) > 1) for data in datas]


def test_long_arrays_of_numbers_are_left_out_of_the_text_that_is_parsed():
    body = json.dumps({"data": [[0.5, -1e-9]] * 1000, "b": {"data": [1] * 3000}, "c": {"data": [[1] * 3000, "x"]}})
    outline = arrays.Outline(body.encode(), 128)
    assert json.loads(outline.text) == {"data": [], "b": {"data": []}, "c": {"data": [[1] * 3000, "x"]}}
