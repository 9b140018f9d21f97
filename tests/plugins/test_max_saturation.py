import pytest

from epp import ServerMetrics
from epp.api.errors import SetupError
from epp.testing import make_endpoint
from tests.harness.inprocess import make_director

CONFIG = """
plugins:
- {type: max-saturation-detector, parameters: {detectors: [count, queue], stages: {%s}}}
- {type: concurrency-detector, name: count, parameters: {maxConcurrency: 10}}
- {type: utilization-detector, name: queue}
flowControl: {saturationDetector: {pluginRef: max-saturation-detector}}
"""


@pytest.mark.parametrize(
    ("stages", "saturation", "full"),
    [
        ("", 1.2, ["prefill"]),
        ("count: [decode]", 0.75, []),
        ("count: [decode], queue: [prefill]", 0.3, []),
        ("count: [prefill], queue: [prefill]", 1.2, ["prefill"]),
    ],
)
def test_saturation_is_the_largest_of_the_detectors_of_each_stage(stages, saturation, full):
    endpoints = [
        make_endpoint(
            role, labels={"llm-d.ai/role": role}, in_flight=count, metrics=ServerMetrics(waiting=0, kv_cache_usage=kv)
        )
        for role, count, kv in (("prefill", 12, 0.2), ("decode", 3, 0.6))
    ]
    admission = make_director(CONFIG % stages, endpoints).admission
    assert admission.saturation() == pytest.approx(saturation)
    assert [endpoint.name for endpoint in admission.at_capacity(endpoints)] == full


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (CONFIG % "other: [decode]", "not one of its detectors"),
        (CONFIG.replace("[count, queue]", "[queue-scorer]") % "", "is not of the kind"),
        (CONFIG.replace("[count, queue]", "[max-saturation-detector]") % "", "require each other"),
    ],
)
def test_bad_parameters_are_refused(config, message):
    with pytest.raises(SetupError, match=message):
        make_director(config)
