import pytest

from epp import Reject
from epp.config.build import build_director
from epp.config.load import load_text
from epp.state.pool import Pool
from tests.harness.inprocess import make_director, route

ADMIN = {"body": {"lora_name": "x", "lora_path": "y"}, "path": "/v1/load_lora_adapter"}


def config(*parsers):
    listed = ", ".join(f"{{pluginRef: {name}-parser}}" for name in parsers)
    return f"{{plugins: [{{type: queue-scorer}}], requestHandler: {{parsers: [{listed}]}}}}"


@pytest.mark.parametrize("path", [ADMIN["path"], "/v2/repository/models/m/unload", "/collective_rpc"])
def test_a_go_list_of_parsers_keeps_other_routes_from_the_servers(path):
    director = make_director(config("openai"))
    with pytest.raises(Reject, match="add passthrough-parser") as refusal:
        route(director, ADMIN["body"], path)
    assert refusal.value.status == 400
    assert route(director).response and route(director, b"", "/version", method="GET").response


def test_what_it_still_lets_through_is_announced():
    build_director(loaded := load_text(config("openai")), Pool())
    assert "their routes still reach the model servers" in str(loaded.notices)


@pytest.mark.parametrize("parsers", [(), ("openai", "passthrough"), ("passthrough",), ("oip",)])
def test_other_configs_let_unknown_routes_pass(parsers):
    assert route(make_director(config(*parsers)), ADMIN["body"], "/collective_rpc").response
