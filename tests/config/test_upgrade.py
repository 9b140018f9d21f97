"""Each older spelling gives the same config as today's."""

import json
import re

import pytest
import yaml

from epp.api.errors import SetupError
from epp.api.limits import Limits
from epp.config.load import default_config, load_text
from epp.config.upgrade import FLOW_CONTROL_VARIABLE, upgrade
from epp.yamlfiles.documents import parse_documents
from tests.harness.inprocess import make_director

PRODUCER = "approx-prefix-cache-producer"
PROFILES = "\nschedulingProfiles: [{name: d}, {name: p}, {name: e}]"
PD_PROFILES = "\nschedulingProfiles: [{name: decode}, {name: prefill}]"

SPELLINGS = {
    "parser": ("parser: {pluginRef: openai-parser}", "requestHandler: {parsers: [{pluginRef: openai-parser}]}"),
    "the new parser field wins": (
        "parser: {pluginRef: openai-parser}\nrequestHandler: {parsers: [{pluginRef: anthropic-parser}]}",
        "requestHandler: {parsers: [{pluginRef: anthropic-parser}]}",
    ),
    "detector": (
        "saturationDetector: {pluginRef: concurrency-detector}\nflowControl: {maxRequests: 1k}",
        "flowControl: {maxRequests: 1000, saturationDetector: {pluginRef: concurrency-detector}}",
    ),
    "data": ("data: {injectDefaults: false}", "dataLayer: {injectDefaults: false}"),
    "empty older fields": ("parser:\ndata:\nsaturationDetector:\nfeatureGates:\nmetadata: {name: x}", "{}"),
    "gates": (
        "featureGates: [dataLayer, prepareDataPlugins, enableLegacyMetrics, flowControl=true]",
        "featureGates: [flowControl]",
    ),
    "gates that are off": ("featureGates: [flowControl=false, haPopulateNonLeaderDatastore=false]", "{}"),
    "features that are off": ("requestHandler: {composeFairnessIDs: false}", "{}"),
    "the tokenizer sidecar": (
        "plugins: [{type: token-producer, parameters: {modelName: m, udsTokenizerConfig: {socketFile: a}}}]",
        "plugins: [{type: token-producer, parameters: {}}]",
    ),
    "the media cache's size": (
        "plugins: [{type: mm-embeddings-cache-producer, parameters: {cacheSizeInMB: 8}}]",
        "plugins: [{type: mm-embeddings-cache-producer, parameters: {cacheSizeInMBPerServer: 8}}]",
    ),
    "types": (
        """plugins: [{type: by-label-selector}, {type: tokenizer}, {type: model-server-protocol-metrics, name: m},
                     {type: prefill-header-handler}]""",
        """plugins: [{type: label-selector-filter, name: by-label-selector}, {type: token-producer, name: tokenizer},
                     {type: core-metrics-extractor, name: m},
                     {type: disagg-headers-handler, name: prefill-header-handler}]""",
    ),
    "the notification source": (
        """{plugins: [{type: endpoint-notification-source, name: n}, {type: inflight-load-producer}],
            dataLayer: {sources: [{pluginRef: n, extractors: [{pluginRef: inflight-load-producer}]}]}}""",
        "plugins: [{type: inflight-load-producer}]",
    ),
    "the render address": (
        "plugins: [{type: token-producer, parameters: {vllm: {http: 'http://127.0.0.1:1'}}}]",
        "plugins: [{type: token-producer, parameters: {vllm: {url: 'http://127.0.0.1:1'}}}]",
    ),
    "the flat handler": (
        """plugins: [{type: disagg-profile-handler, parameters: {decodeProfile: d, prefillProfile: p, encodeProfile: e,
            deciderPluginName: always-disagg-pd-decider, encodeDeciderPluginName: always-disagg-multimodal-decider}}]"""
        + PROFILES,
        """plugins: [{type: disagg-profile-handler, parameters: {profiles: {decode: d, prefill: p, encode: e},
            deciders: {prefill: always-disagg-pd-decider, encode: always-disagg-multimodal-decider}}}]"""
        + PROFILES,
    ),
    "a threshold in characters": (
        "plugins: [{type: pd-profile-handler, name: h, parameters: {threshold: 401, hashBlockSize: 5}}]" + PD_PROFILES,
        """plugins: [{type: pd-profile-handler, name: h, parameters: {deciderPluginName: h-decider}},
                     {type: prefix-based-pd-decider, name: h-decider, parameters: {nonCachedTokens: 101}}]"""
        + PD_PROFILES,
    ),
    "a threshold of 0 always splits": (
        "plugins: [{type: pd-profile-handler, name: h, parameters: {threshold: 0}}]" + PD_PROFILES,
        """plugins: [{type: pd-profile-handler, name: h, parameters: {deciderPluginName: h-decider}},
                     {type: always-disagg-pd-decider, name: h-decider, parameters: {}}]"""
        + PD_PROFILES,
    ),
    "block sizes in characters": (
        f"plugins: [{{type: {PRODUCER}, parameters: {{blockSize: 512}}}}]",
        f"plugins: [{{type: {PRODUCER}, parameters: {{blockSizeTokens: 128}}}}]",
    ),
    "the request timeout": (
        "plugins: [{type: active-request-scorer, parameters: {requestTimeout: 2m}}]",
        "plugins: [{type: active-request-scorer, parameters: {}}]",
    ),
    "a missing space": (
        "schedulingProfiles:\n- name: a\n  plugins:\n  - pluginRef: queue-scorer\n  -pluginRef: random-picker",
        "schedulingProfiles: [{name: a, plugins: [{pluginRef: queue-scorer}, {pluginRef: random-picker}]}]",
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_an_older_spelling_equals_todays(name):
    old, new = SPELLINGS[name]
    assert load_text(old).model_dump() == load_text(new).model_dump()
    make_director(old)


@pytest.mark.parametrize("name", SPELLINGS)
def test_the_step_is_pure_and_leaves_todays_spelling_alone(name):
    (document,) = parse_documents(SPELLINGS[name][0], "f", Limits())
    before = document.root.plain()
    once = upgrade(document.root, {}).root
    again = upgrade(once, {})
    twice, notices = again.root, again.notices
    assert document.root.plain() == before
    assert (twice.plain(), notices) == (once.plain(), [])


def plugins_of(text):
    return {plugin.name: plugin for plugin in make_director(text).plugins.all}


def test_a_scorers_index_settings_reach_the_producer_that_others_use_too():
    plugins = plugins_of("""
plugins:
- type: prefix-cache-affinity-filter
- type: prefix-cache-scorer
  parameters: {hashBlockSize: 512, maxPrefixBlocksToMatch: 3, lruCapacityPerServer: 9, matchLengthWeight: 0.5}
""")
    params = plugins[PRODUCER].params
    assert (params.block_size_tokens, params.lru_capacity_per_server) == (128, 9)
    assert (params.max_prefix_blocks_to_match, params.max_prefix_tokens_to_match) == (3, 0)
    assert plugins["prefix-cache-scorer"].params.match_length_weight == 0.5
    assert plugins["prefix-cache-scorer"].prefixes is plugins["prefix-cache-affinity-filter"].prefixes


def test_scorers_with_different_settings_keep_separate_indexes():
    plugins = plugins_of("""
plugins:
- {type: prefix-cache-scorer, name: gpu, parameters: {lruCapacityPerServer: 10}}
- {type: prefix-cache-scorer, name: cpu, parameters: {lruCapacityPerServer: 90}}
- {type: prefix-cache-scorer, name: same, parameters: {lruCapacityPerServer: 90}}
- {type: no-hit-lru-scorer, parameters: {prefixPluginType: prefix-cache-scorer, prefixPluginName: cpu}}
""")
    assert [plugins[name].prefixes.params.lru_capacity_per_server for name in ("gpu", "cpu")] == [10, 90]
    assert plugins["cpu"].prefixes is plugins["same"].prefixes is plugins["no-hit-lru-scorer"].prefixes


def test_a_declared_producer_wins_and_the_loser_is_reported():
    config = load_text(f"""plugins:
- {{type: {PRODUCER}, parameters: {{autoTune: false}}}}
- {{type: prefix-cache-scorer, parameters: {{autoTune: true, blockSizeTokens: 99}}}}
""")
    assert config.plugins[0].parameters == {"autoTune": False, "blockSizeTokens": 99}
    assert config.notices == [
        "the config:3: plugins[1].parameters.autoTune: ignored, because line 2 sets the same thing"
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "plugins:\n- type: prefix-cache-scorer\n  parameters:\n    autoTune: true\n    blockSize: big",
            r"5: plugins\[0\]\.parameters\.blockSize: should be a valid integer",
        ),
        ("plugins: []\nparser:\n  pluginRef: queue-scorer", r"3: parser\.pluginRef: 'queue-scorer' is not of the kind"),
        ("plugins: []\ndata:\n  source: []", r"3: data\.source: unknown field 'source'; did you mean 'sources'"),
        ("plugins:\n- type: endpoint-notification-source\n- type: nope", r"3: plugins\[1\]\.type: unknown plugin"),
    ],
)
def test_a_fault_in_a_moved_value_names_the_place_where_it_was_written(text, message):
    with pytest.raises(SetupError, match=f"^the config:{message}"):
        make_director(text)


def test_the_environment_turns_flow_control_on_unless_the_config_says_no(monkeypatch):
    assert not default_config().gate("flowControl")
    monkeypatch.setenv(FLOW_CONTROL_VARIABLE, "true")
    assert default_config().gate("flowControl")
    assert not load_text("featureGates: [flowControl=false]").gate("flowControl")


def with_one_value_replaced(value):
    yield from (None, True, -1, "x", [], [None], {}, {"x": []})
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        for replacement in with_one_value_replaced(value[key]):
            changed = value.copy()
            changed[key] = replacement
            yield changed


def test_a_value_of_the_wrong_shape_anywhere_is_refused_by_line():
    scorer = "plugins: [{type: prefix-cache-scorer, parameters: {blockSize: 5}}, {type: no-hit-lru-scorer}]"
    refusals = 0
    for text in (scorer, *(old for old, _ in SPELLINGS.values())):
        for broken in with_one_value_replaced(yaml.safe_load(text)):
            try:
                make_director(json.dumps(broken))
            except SetupError as error:
                assert re.match("the config(:1: | is empty)", str(error)), broken
                assert " raised " not in str(error)
                refusals += 1
    assert refusals > 500
