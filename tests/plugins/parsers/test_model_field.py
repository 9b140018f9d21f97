"""`model` on the routes where nothing else is read."""

import email
import json

import httpx
import pytest

from epp.experimental import ModelInfo
from epp.state.objectives import Objectives, RewriteRule
from tests.harness.inprocess import make_director, make_endpoints, route

SOUND = bytes(range(256)) * 2000 + b'\r\nContent-Disposition: form-data; name="model"\r\n\r\ndecoy'
FORM_PATHS = ["/v1/audio/transcriptions", "/v1/audio/translations", "/v1/images/edits"]
JSON_PATHS = [
    *("/v1/audio/speech", "/rerank", "/v1/rerank", "/v2/rerank", "/score", "/tokenize", "/detokenize", "/pooling"),
    *("/generative_scoring", "/v1/decisions", "/v1/responses/compact", "/invocations"),
    *("/infill", "/embedding", "/apply-template"),
]


@pytest.fixture
def director():
    endpoints, objectives = make_endpoints(3, engine="vllm", models={"other": ModelInfo()}), Objectives()
    endpoints[1].models = {"hörer": ModelInfo()}
    objectives.replace_rules([RewriteRule("rule", ("alias",), ("hörer",), (1,))])
    return make_director(endpoints=endpoints, objectives=objectives)


def form(model, file_first):
    parts = [("model", (None, model)), ("file", ("model", SOUND))]
    request = httpx.Request("POST", "http://127.0.0.1", files=parts[::-1] if file_first else parts)
    return request.read(), {"content-type": request.headers["content-type"]}


def fields(body, headers):
    message = email.message_from_bytes(f"content-type: {headers['content-type']}\r\n\r\n".encode() + body)
    return {
        p.get_param("name", header="content-disposition"): p.get_payload(decode=True) for p in message.get_payload()
    }


@pytest.mark.parametrize("path", FORM_PATHS)
@pytest.mark.parametrize("file_first", [False, True])
def test_a_form_goes_to_the_holder_and_only_its_model_is_rewritten(director, path, file_first):
    body, headers = form("hörer", file_first)
    exchanges = [route(director, body, path, headers) for _ in range(4)]
    assert {(e.response.endpoint.name, e.request.body) for e in exchanges} == {("pod-1", body)}

    body, headers = form("alias", file_first)
    rewritten = route(director, body, path, headers).request.body
    assert rewritten == body.replace(b"alias", "hörer".encode())
    assert fields(rewritten, headers)["model"] == "hörer".encode()


@pytest.mark.parametrize("path", JSON_PATHS)
def test_json_goes_to_the_holder_under_its_new_name(director, path):
    exchanges = [route(director, {"query": 1.10, "model": "alias"}, path) for _ in range(4)]
    assert {exchange.response.endpoint.name for exchange in exchanges} == {"pod-1"}
    assert json.loads(exchanges[0].request.body) == {"query": 1.10, "model": "hörer"}


def test_a_realtime_websocket_goes_to_the_holder_under_its_new_name(director):
    path, upgrade = "/v1/realtime?a_model=1&model=alias&b=2", {"upgrade": "websocket"}
    exchanges = [route(director, b"", path, upgrade, "GET") for _ in range(4)]
    assert {exchange.response.endpoint.name for exchange in exchanges} == {"pod-1"}
    assert exchanges[0].request.headers[":path"] == path.replace("alias", "h%C3%B6rer")


@pytest.mark.parametrize(
    ("content_type", "body", "model"),
    [
        (
            'Multipart/Form-Data; boundary="a b"',
            b"hi\r\n--a b\r\ncontent-disposition:form-data; name=model\r\n\r\nm\r\n--a b--",
            "m",
        ),
        (
            "multipart/form-data; boundary=c",
            b'--c\r\nContent-Disposition: form-data; name="model"\r\n\r\ncut short',
            "",
        ),
        ("multipart/form-data", b"--c\r\n\r\n", ""),
        ("image/png", b"\x89PNG", ""),
        ("application/json", b"[1, 2]", ""),
    ],
)
def test_any_body_reaches_a_server_as_it_is(director, content_type, body, model):
    request = route(director, body, "/classify", {"content-type": content_type}).request
    assert (request.body, request.model) == (body, model)
