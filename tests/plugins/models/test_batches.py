from itertools import groupby

import pytest

import epp
from epp.api.errors import SetupError
from epp.experimental import ModelInfo, Outcome, Placement, Stage
from epp.plugins.models.batches import BatchFillScorer
from epp.testing import make_endpoint, make_plugin
from tests.harness.inprocess import make_director, make_endpoints, route
from tests.harness.tools import ROOT

MODELS = dict.fromkeys("mn", ModelInfo(batch_size=5, batch_window=0.1))


class Rig:
    def __init__(self, parameters=None, **fields):
        self.now = 0.0
        self.scorer = make_plugin(BatchFillScorer, parameters, now=lambda: self.now)
        self.endpoints = [make_endpoint(**{"models": MODELS} | fields) for _ in range(2)]

    def request(self, model="m", rows=1, operation="infer"):
        return epp.Request(operation=operation, target_model=model, batch_rows=rows)

    def book(self, index, **request):
        booking = self.request(**request), Placement(self.endpoints[index], Stage.SERVE)
        self.scorer.on_placed(*booking)
        return booking

    def scores(self, **request):
        return self.scorer.score(self.request(**request), self.endpoints)


def test_an_open_batch_scores_by_how_full_it_is_until_it_is_full():
    rig = Rig()
    seen = [rig.scores()[0]]
    for _ in range(6):
        rig.book(0)
        seen.append(rig.scores()[0])
    assert seen == [0, 0.625, 0.75, 0.875, 1, 0, 0.625]


def test_a_request_that_never_arrived_leaves_its_batch():
    rig = Rig()
    first, second = rig.book(0), rig.book(0)
    rig.scorer.on_released(*second, Outcome.FELL_BACK)
    assert rig.scores() == [0.625, 0]
    rig.scorer.on_released(*first, Outcome.REFUSED)
    assert rig.scores() == [0, 0]


def test_the_window_runs_from_the_first_request():
    rig = Rig()
    rig.book(1)
    rig.now = 0.09
    rig.book(1)
    assert rig.scores() == [0, 0.75]
    rig.now = 0.11
    assert rig.scores() == [0, 0]


def test_only_inference_on_the_same_model_joins_or_opens_a_batch():
    rig = Rig()
    rig.book(0)
    rig.book(1, operation="model-ready")
    assert rig.scores() == [0.625, 0]
    assert rig.scores(model="n") == rig.scores(operation="model-ready") == [0, 0]


@pytest.mark.parametrize(("engine", "two_rows", "three_rows"), [("triton", 0.875, 0), ("torchserve", 0.625, 0.625)])
def test_triton_counts_rows_and_the_others_count_requests(engine, two_rows, three_rows):
    rig = Rig(engine=engine)
    rig.book(0, rows=3)
    assert (rig.scores(rows=2)[0], rig.scores(rows=3)[0]) == (two_rows, three_rows)


@pytest.mark.parametrize(
    ("models", "score"),
    [(None, 0.75), ({"m": ModelInfo()}, 0.75), (MODELS, 0.625), ({"m": ModelInfo(batch_size=8)}, 0)],
)
def test_the_parameters_stand_in_for_a_server_that_does_not_say(models, score):
    rig = Rig({"batchSize": 3, "batchWindow": "1s"}, models=models)
    rig.book(0)
    assert rig.scores() == [score, 0]


def test_many_model_names_push_out_the_oldest_batch():
    rig = Rig({"batchSize": 3, "batchWindow": "1s"}, models=None)
    for number in range(1000):
        rig.book(0, model=str(number))
    assert (rig.scores(model="0")[0], rig.scores(model="999")[0]) == (0, 0.75)


def test_a_size_needs_a_window():
    with pytest.raises((SetupError, ValueError), match="both batchSize and batchWindow"):
        make_plugin(BatchFillScorer, {"batchSize": 4})


def test_the_shipped_config_deals_whole_batches_round_the_pool():
    config = (ROOT / "config" / "oip.yaml").read_text()
    director = make_director(config, make_endpoints(4, models=MODELS), now=lambda: 0.0)
    body = {"inputs": [{"name": "x", "datatype": "INT32", "shape": [1], "data": [1]}]}
    picks = [route(director, body, "/v2/models/m/infer").response.endpoint for _ in range(40)]
    assert all(len(list(run)) % 5 == 0 for _, run in groupby(picks))
    assert [endpoint.in_flight for endpoint in director.pool.endpoints] == [10, 10, 10, 10]
