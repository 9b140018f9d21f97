import gzip
import json
from random import Random

import pytest

from epp.api.errors import SetupError
from epp.simulation.traces import read_trace
from epp.simulation.workloads import Arrival, at_speed, spread
from tests.harness.data import reference

AZURE = """TIMESTAMP,ContextTokens,GeneratedTokens
2024-05-13 23:59:58.5000000,4808,10
2024-05-13 23:59:59.7500000,1200,8
2024-05-14 00:00:01.0000000,110,27
"""
AZURE_ARRIVALS = [Arrival(0, 4808, 10), Arrival(1.25, 1200, 8), Arrival(2.5, 110, 27)]
ROWS = [
    {"timestamp": 0, "input_length": 1100, "output_length": 5, "hash_ids": [7, 8, 9]},
    {"timestamp": 1500, "input_length": 1024, "output_length": 6, "hash_ids": [7, 9]},
]
MOONCAKE = "".join(json.dumps(row) + "\n" for row in ROWS)
MOONCAKE_ARRIVALS = [Arrival(0, 1100, 5, [0, 1, 2]), Arrival(1.5, 1024, 6, [0, 3])]


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "trace").write_bytes(content.encode() if isinstance(content, str) else content)
        return at_speed(read_trace(tmp_path / "trace"), 1)

    return read


@pytest.mark.parametrize(
    ("text", "arrivals"), [(AZURE, AZURE_ARRIVALS), (MOONCAKE, MOONCAKE_ARRIVALS)], ids=["csv", "jsonl"]
)
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text,
        lambda text: text.rstrip(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
        lambda text: "# exported on Monday\n\n" + text.replace("\n", "\n\n"),
        lambda text: text.upper(),
        lambda text: f"```text\n{text}```\n",
    ],
)
def test_however_the_file_was_saved(read, save, text, arrivals):
    assert read(save(text)) == arrivals


@pytest.mark.parametrize(
    "text",
    [
        AZURE.replace(",", ";").replace(".", ",").replace("4808", "4.808"),
        AZURE.replace(",", "\t"),
        AZURE.replace("4808", '"4,808"').replace("1200", "1200.0"),
        "Our trace,,\n,,\n" + AZURE.replace("Tokens", " tokens") + ",,\n",
        AZURE.replace("2024-05-13", "13/05/2024").replace("2024-05-14", "14/05/2024"),
        "TIMESTAMP,ContextTokens,GeneratedTokens\n"
        "5/13/24 11:59:58.5 PM,4808,10\n5/13/24 11:59:59.75 PM,1200,8\n5/14/24 12:00:01 AM,110,27",
        AZURE.replace("2024-05-14 00:00:01.0000000", "2024-05-14T02:00:01+02:00"),
        "GeneratedTokens,TIMESTAMP,ContextTokens\n27,1715644801000,110\n10,1715644798500,4808\n8,1715644799750,1200",
    ],
)
def test_csv_as_spreadsheets_write_it(read, text):
    assert read(text) == AZURE_ARRIVALS


@pytest.mark.parametrize(
    ("time", "length", "seconds"),
    [
        ("2.500", "1.100", 2.5),
        ("2,500", "1,100", 2.5),
        ("2\xa0500", "1100", 2.5),
        ("2.500.000", "1100", 2500),
        ("2.500", "1100", 0.0025),
    ],
)
def test_a_timestamp_has_its_thousands_marked_as_the_counts_have(read, time, length, seconds):
    arrivals = read(f"timestamp;input_length;output_length\n0;{length};5\n###\n{time};9;6\n")
    assert [(arrival.at, arrival.prompt_tokens) for arrival in arrivals] == [(0, 1100), (seconds, 9)]


def test_json_as_an_indented_array(read):
    assert read(json.dumps(ROWS, indent=2)) == MOONCAKE_ARRIVALS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a trace"),
        ("a,b\n1,2\n", "expected JSON lines"),
        (AZURE.splitlines()[0], "no requests"),
        (AZURE.replace("1200", "many"), "trace:3: ContextTokens is 'many'"),
        (AZURE.replace("1200", "-5"), "trace:3: ContextTokens is '-5'"),
        (AZURE.replace("1200", "1,200"), "trace:3: 4 values under 3 columns"),
        (AZURE.replace(",27", ""), "trace:4: GeneratedTokens is missing"),
        (AZURE.replace("2024-05-13 23:59:58.5000000", "59:58.5"), "trace:2: TIMESTAMP is '59:58.5'"),
        (AZURE.replace("2024-05-13", "01/02/2024").replace("2024-05-14", "02/02/2024"), "day or month first"),
        (AZURE.replace("2024-05-13 23:59:58.5000000", "#VALUE!"), "trace:2: TIMESTAMP is '#VALUE!'"),
        (AZURE.replace("2024-05-13 23:59:58.5000000", "########"), "trace:2: TIMESTAMP is '########'"),
        ("timestamp;input_length;output_length\n2,500;9;1", "trace:2: .* could mark thousands or decimals"),
        ("session_id,input_length,output_length\na,9,1\nb,20,2\nTotal,29,3", "trace:4: this row is the total"),
        (MOONCAKE[:-10], "trace:2: not valid JSON"),
        (MOONCAKE.replace("1500", "NaN"), "trace:2: timestamp is 'nan'"),
        (MOONCAKE.replace("[7, 9]", str(list(range(64)))), "trace:2: hash_ids must be a list with one id for each 512"),
    ],
)
def test_a_fault_is_named_with_its_line(read, text, message):
    with pytest.raises(SetupError, match=message):
        read(text)


def test_bunches_are_spread_up_to_the_next_timestamp_in_order():
    arrivals = [Arrival(at, number, 1) for number, at in enumerate([0, 0, 0, 3, 4, 4])]
    scattered = spread(arrivals, Random(0))
    times = [arrival.at for arrival in scattered]
    assert [arrival.prompt_tokens for arrival in scattered] == list(range(6))
    assert 0 < times[0] < times[1] < times[2] < times[3] == 3 < 4 < times[4] < times[5] < 5


@pytest.mark.parametrize(
    ("name", "count", "first"),
    [("mooncake-conversation.jsonl", 12031, (6758, 500)), ("azure-code.csv", 8819, (4808, 10))],
)
def test_the_public_traces(name, count, first):
    arrivals = read_trace(reference(f"traces/{name}"))
    assert (len(arrivals), arrivals[0][1:3]) == (count, first)


@pytest.mark.parametrize(
    "text",
    [
        '{"session_id": 7, "input_length": 9, "output_length": 1, "tenant": "a", "priority": -1}\n'
        '{"session_id": 7, "delay": 1500, "input_length": 20, "output_length": 2}',
        "Session ID;delay;input_length;output_length;tenant;priority\n7;;9;1; a ;\u22121\n7;1,500;20;2;;",
    ],
)
def test_sessions_priorities_and_tenants_are_read(read, text):
    assert read(text) == [Arrival(0, 9, 1, [], "7", 0, False, -1, "a"), Arrival(0, 20, 2, [], "7", 1.5, False)]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ('"delay": 5', ":1: timestamp is missing"),
        ('"session_id": "a", "delay": -5', "delay is '-5': it is below 0"),
        ('"session_id": "a", "delay": "1.500"', "thousands or decimals"),
        ('"session_id": "a", "priority": "high"', "priority is 'high'"),
        ('"session_id": "a", "tenant": ["a"]', "not a name"),
    ],
)
def test_a_bad_sender_is_named(read, fields, message):
    with pytest.raises(SetupError, match=message):
        read(f'{{"input_length": 9, "output_length": 1, {fields}}}')


@pytest.mark.parametrize("foreign", [{"priority": "high"}, {"delay": "2s"}, {"tenant": {"id": 1}}, {"session_id": []}])
def test_a_timed_trace_opens_as_in_release_0_1_0_whatever_its_other_columns_hold(read, caplog, foreign):
    assert read("".join(json.dumps(row | foreign) + "\n" for row in ROWS)) == MOONCAKE_ARRIVALS
    assert f"the trace's {next(iter(foreign))} column is ignored, because of line 1" in caplog.text


RECORDED = """{"format":"epp-trace","version":1,"block_size":16}
{"timestamp":0.0,"input_length":40,"output_length":9,"hash_ids":[0,1],"session_id":"5f","delay":0.0,"tenant":"c1"}
"""


def test_version_1_of_a_recorded_trace_is_read(read):
    assert read(RECORDED) == [Arrival(0, 40, 9, [0, 1], "5f", tenant="c1", block_tokens=16)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (RECORDED.replace('"version":1', '"version":2'), ":1: the trace has version 2"),
        (RECORDED.replace("16", "0"), ":1: block_size must be at least"),
        (RECORDED * 2, ":3: a second recording"),
    ],
)
def test_a_recorded_trace_that_would_be_misread_is_refused(read, text, message):
    with pytest.raises(SetupError, match=message):
        read(text)
