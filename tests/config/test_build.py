"""What a config leaves out is filled in, and what it gets wrong is refused by line."""

import textwrap

import pytest

from epp.api.errors import Reject, SetupError
from epp.config import registry
from epp.config.build import build_director
from epp.config.load import load_text
from epp.config.unsupported import NEAREST_TYPE
from epp.state.pool import Pool
from tests.harness.inprocess import make_director, route

OLDER_API = "apiVersion: inference.networking.x-k8s.io/v1alpha1\n"
OURS = "kind: EndpointPickerConfig\nplugins: [{type: random-picker}]\n"


def types(text):
    return [plugin.type_name for plugin in make_director(text).plugins.all]


def notices(text):
    config = load_text(text, "f")
    build_director(config, Pool())
    return config.notices


def test_without_profiles_every_declared_filter_scorer_and_picker_runs():
    text = "plugins: [{type: queue-scorer}, {type: encode-filter}, {type: random-picker}, {type: decode-filter}]"
    scheduler = make_director(text).scheduler
    (profile,) = scheduler.profiles.values()
    assert (profile.name, scheduler.handler.name) == ("default", "single-profile-handler")
    assert [filter_.name for filter_ in profile.filters] == ["encode-filter", "decode-filter"]
    assert [(scorer.name, weight) for scorer, weight in profile.scorers] == [("queue-scorer", 1)]
    assert profile.picker.name == "random-picker"


@pytest.mark.parametrize(("declared", "picker"), [("{type: random-picker}", "random-picker"), ("", "max-score-picker")])
def test_a_profile_without_a_picker_gets_one(declared, picker):
    director = make_director(f"plugins: [{declared}]\nschedulingProfiles: [{{name: a}}]")
    assert director.scheduler.profiles["a"].picker.name == picker


def test_default_sources_are_added_once_unless_switched_off():
    renamed = "plugins: [{type: metrics-data-source, name: mine}]"
    assert [types(renamed).count(name) for name in ("metrics-data-source", "core-metrics-extractor")] == [1, 1]
    assert not {"metrics-data-source", "core-metrics-extractor"} & set(types("dataLayer: {injectDefaults: false}"))


def test_naming_an_implicit_plugin_does_not_add_a_second():
    assert types("plugins: [{type: outlier-ejection, name: mine}]").count("outlier-ejection") == 1


def test_naming_a_parser_leaves_the_others_and_tensor_validation_on():
    director = make_director("parser: {pluginRef: vllmhttp-parser}")
    assert director.plugins.parsers[0].name == "vllmhttp-parser"
    assert route(director).request.protocol == "openai"
    with pytest.raises(Reject, match="shape"):
        route(
            director, {"inputs": [{"name": "x", "datatype": "FP32", "shape": [3], "data": [1]}]}, "/v2/models/m/infer"
        )


def test_the_passthrough_parser_alone_reads_no_body():
    director = make_director("parser: {pluginRef: passthrough-parser}")
    for path in ("/v1/completions", "/v2/models/m/infer"):
        assert route(director, b"not json", path).request.protocol == ""


@pytest.mark.parametrize(
    "text",
    [
        f"kind: Service\n---\n{OURS}---\nsomething: else\n",
        f"kind: ConfigMap\ndata:\n  envoy.yaml: 'admin: {{}}'\n  epp.yaml: |\n{textwrap.indent(OURS, '    ')}",
    ],
)
def test_the_config_is_found_among_other_documents(text):
    assert load_text(text).model_dump() == load_text(OURS).model_dump()


def test_a_parameter_may_be_in_any_case_as_in_go():
    director = make_director("plugins: [{type: random-picker, parameters: {maxNumOfEndPoints: 2}}]")
    assert len(route(director).response.result.addresses) == 2


FAULTS = {
    "# nothing": "f is empty",
    f"{OURS}---\n{OURS}": "f:4: a second config, after the one on line 1",
    "apiVersion: v1\nkind: Service": "f:2: kind: should be 'EndpointPickerConfig', not 'Service'",
    "apiVersion: llm-d.ai/v2": "f:1: apiVersion: should be 'llm-d.ai/v1alpha1' or",
    "- type: queue-scorer": "f:1: should be a mapping, not a list",
    "plugins: []\nschedulingProfile: []": (
        "f:2: schedulingProfile: unknown field 'schedulingProfile'; did you mean 'schedulingProfiles'?"
    ),
    "plugins:\n- queue-scorer": "f:2: plugins[0]: should be a mapping, not 'queue-scorer'",
    "plugins:\n- name: a": "f:2: plugins[0]: 'type' is required",
    "plugins:\n- tpye: a": "f:2: plugins[0].tpye: unknown field 'tpye'; did you mean 'type'?",
    "plugins:\n- type: queue-scorrer": (
        "f:2: plugins[0].type: unknown plugin type 'queue-scorrer'; did you mean 'queue-scorer'?"
    ),
    "plugins:\n- type: zones.Zone": (
        "f:2: plugins[0].type: unknown plugin type 'zones.Zone'; did you mean 'zones:Zone'?"
    ),
    "plugins:\n- type: queue-scorer\n- type: queue-scorer": "f:3: plugins[1]: the plugin on line 2 is also called",
    "plugins:\n- type: random-picker\n  parameters:\n    maxNumEndpoints: 2": (
        "f:4: plugins[0].parameters.maxNumEndpoints: unknown field 'maxNumEndpoints'; did you mean 'maxNumOfEndpoints'?"
    ),
    "plugins:\n- type: disagg-profile-handler\n  parameters:\n    profiles:\n      decod: a": (
        "f:5: plugins[0].parameters.profiles.decod: unknown field 'decod'; did you mean 'decode'?"
    ),
    "plugins:\n- type: by-label": "f:2: plugins[0]: 'label' is required",
    "plugins:\n- type: random-picker\n- type: max-score-picker": (
        "f:3: plugins[1]: profile 'default' already has the picker 'random-picker'"
    ),
    "schedulingProfiles:\n- name: a\n  plugins:\n  - pluginRef: random-picker\n  - pluginRef: max-score-picker": (
        "f:5: schedulingProfiles[0].plugins[1]: profile 'a' already has the picker"
    ),
    "plugins:\n- type: single-profile-handler\n- type: data-parallel-profile-handler": (
        "f:3: plugins[1]: 'single-profile-handler' is a profile handler too"
    ),
    "schedulingProfiles:\n- name: a\n- name: b": "f:3: schedulingProfiles[1]: several profiles need a profile handler",
    "schedulingProfiles:\n- name: a\n- name: a": "f:3: schedulingProfiles[1].name: another profile is also called 'a'",
    "plugins:\n- type: single-profile-handler\nschedulingProfiles: [{name: a}, {name: b}]": (
        "f:2: plugins[0]: plugin 'single-profile-handler': it runs exactly one profile"
    ),
    "plugins: [{type: queue-scorer, name: short}]\nschedulingProfiles:\n- {name: a, plugins: [{pluginRef: shrot}]}": (
        "f:3: schedulingProfiles[0].plugins[0].pluginRef: no plugin is called 'shrot'; did you mean 'short'?"
    ),
    "plugins: [{type: queue-scorer, name: q}]\nschedulingProfiles:\n- {name: a, plugins: [pluginRef: queue-scorer]}": (
        "f:3: schedulingProfiles[0].plugins[0].pluginRef: no plugin is called 'queue-scorer'; did you mean 'q'?"
    ),
    "plugins:\n- type: disagg-profile-handler\n  parameters:\n    deciders:\n      prefill: absent": (
        "f:5: plugins[0].parameters.deciders.prefill: no plugin is called 'absent'"
    ),
    "plugins:\n- type: disagg-profile-handler\n  parameters:\n    deciders: {}\n    decodeProfile: d": (
        "f:5: plugins[0].parameters.decodeProfile: the older flat form cannot be mixed with the nested one"
    ),
    "featureGates:\n- flowcontrol": (
        "f:2: featureGates[0]: unknown feature gate 'flowcontrol'; did you mean 'flowControl'"
    ),
    "featureGates:\n- flowControl: true": (
        "f:2: featureGates[0]: a feature gate is written NAME, NAME=true or NAME=false"
    ),
    "featureGates: flowControl": "f:1: featureGates: should be a list",
    "flowControl:\n  defaultRequestTTL: 30": "f:2: flowControl.defaultRequestTTL: '30' is not a duration",
    "flowControl:\n  priorityBands: [{priority: 1}, {priority: 1}]": (
        "f:2: flowControl.priorityBands: 2 bands have priority 1"
    ),
    "featureGates: [flowControl]\nflowControl:\n  defaultPriorityBand:\n    orderingPolicyRef: queue-scorer": (
        "f:4: flowControl.defaultPriorityBand.orderingPolicyRef: 'queue-scorer' is not of the kind"
    ),
    "dataLayer:\n  peerDiscovery: {pluginRef: a}": "f:2: dataLayer.peerDiscovery: peerDiscovery is not supported",
    "dataLayer:\n  sources:\n  - pluginRef: models-data-source\n    extractors: [pluginRef: core-metrics-extractor]": (
        "f:4: dataLayer.sources[0].extractors[0].pluginRef: 'core-metrics-extractor' is not a models-data-extractor"
    ),
    "requestHandler:\n  composeFairnessIDs: true": "f:2: requestHandler.composeFairnessIDs: composeFairnessIDs is not",
    "flowControl:\n  bandSelectionPolicyPluginRef: a": "f:2: flowControl.bandSelectionPolicyPluginRef: bandSelection",
    "flowControl:\n  priorityBands:\n  - maxBytesPerFlow: 1Mi": "f:3: flowControl.priorityBands[0].maxBytesPerFlow:",
    "flowControl:\n  defaultPriorityBand: {maxRequestsPerFlow: 1}": "f:2: flowControl.defaultPriorityBand.maxRequestsP",
    "dataLayer:\n  discovery:\n    peers: {pluginRef: a}": "f:3: dataLayer.discovery.peers: peers is not supported",
    "dataLayer:\n  discovery:\n    endpoints: {pluginRef: queue-scorer}": (
        "f:3: dataLayer.discovery.endpoints.pluginRef: 'queue-scorer' is not a file-discovery"
    ),
    "dataLayer:\n  discovery: {pluginRef: queue-scorer}": (
        "f:2: dataLayer.discovery.pluginRef: 'queue-scorer' is not a file-discovery"
    ),
    "plugins:\n- {type: metrics-data-source, name: a}\n- {type: metrics-data-source, name: b}": (
        "f:3: plugins[1]: 'a' is a metrics-data-source too"
    ),
}


@pytest.mark.parametrize("text", FAULTS, ids=range(len(FAULTS)))
def test_a_fault_names_the_line_the_cause_and_the_nearest_name(text):
    with pytest.raises(SetupError) as raised:
        notices(text)
    assert str(raised.value).startswith(FAULTS[text])
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("name", NEAREST_TYPE)
def test_an_unsupported_type_is_refused_with_one_that_exists(name):
    assert NEAREST_TYPE[name] in registry.built_ins()
    with pytest.raises(SetupError, match=f"'{name}' is not supported; the nearest is '{NEAREST_TYPE[name]}'"):
        make_director(f"plugins: [{{type: {name}}}]")


PASSED_OVER = {
    f"{OLDER_API}plugins:\n- type: random-picker\n  parameters: {{maxNumEndpoints: 2}}": (
        "f:4: plugins[0].parameters.maxNumEndpoints: ignored: unknown field 'maxNumEndpoints'; did you mean"
    ),
    "plugins:\n- type: queue-scorer\n  parameters: {size: 2}": (
        "f:3: plugins[0].parameters.size: ignored: unknown field"
    ),
    "plugins:\n- type: queue-scorer\nschedulingProfiles: [{name: a}]": "f:2: plugins[0]: 'queue-scorer' has no effect",
    "plugins:\n- type: concurrency-detector\nschedulingProfiles: [{name: a}]": (
        "f:2: plugins[0]: 'concurrency-detector' has no effect"
    ),
    "plugins:\n- type: always-disagg-pd-decider": "f:2: plugins[0]: 'always-disagg-pd-decider' has no effect",
    "flowControl:\n  maxRequests: 5": (
        "f:2: flowControl.maxRequests: has no effect without `featureGates: [flowControl]`"
    ),
    "featureGates: [flowControl]\nflowControl: {maxBytes: 10Gi}": "f:2: flowControl.maxBytes: the queue holds",
    "plugins:\n- type: core-metrics-extractor\ndataLayer: {injectDefaults: false}": (
        "f:2: plugins[0]: 'core-metrics-extractor' has no effect without a metrics-data-source"
    ),
    "featureGates: [dataLayer]": "f:1: featureGates[0]: the feature gate dataLayer has no effect here",
}


@pytest.mark.parametrize("text", PASSED_OVER, ids=range(len(PASSED_OVER)))
def test_nothing_is_passed_over_in_silence(text):
    (notice,) = notices(text)
    assert notice.startswith(PASSED_OVER[text])
