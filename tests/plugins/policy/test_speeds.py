from random import Random

import pytest

from epp.plugins.policy.speeds import StepModel, Work
from epp.testing import make_endpoint


@pytest.mark.parametrize(
    ("truth", "prefill", "context"),
    [
        (Work(13e-3, 63e-6, 50e-9), 300, 200_000),
        (Work(4e-3, 5e-6, 10e-9), 1000, 500_000),
        (Work(0.04, 0.02, 4e-6), 4, 8000),
    ],
    ids=["large-gpu", "small-gpu", "cpu"],
)
def test_prices_and_slowness_are_learned_on_any_hardware(truth, prefill, context):
    model, random = StepModel(), Random(0)
    slowness = {make_endpoint(): factor for factor in (1, 1, 1, 2.5)}
    for second in range(200):
        for pod, factor in slowness.items():
            work = Work(50, 50 * random.uniform(0, prefill), 50 * random.uniform(0, context))
            model.observe(pod, work, work.cost(truth) * factor * random.lognormvariate(0, 0.05), second)
    assert [price * model.typical for price in model.prices[:3]] == pytest.approx(truth[:3], rel=0.15)
    assert [value / model.typical for value in model.unusual(200).values()] == [pytest.approx(2.5, rel=0.05)]


def test_one_hung_request_does_not_condemn_a_pod():
    model, pods = StepModel(), [make_endpoint(), make_endpoint()]
    for tick in range(400):
        for pod in pods:
            model.observe(pod, Work(10), 3600 if (tick, pod) == (380, pods[1]) else 0.15, tick / 10)
    assert not model.unusual(40)
