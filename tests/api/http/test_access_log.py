import uuid

import httpx
import pytest
from prometheus_client import REGISTRY, CollectorRegistry
from prometheus_fastapi_instrumentator import metrics as instrumentator

from app.api.http.access_log import without_own_keys
from app.metrics import HTTP_METRICS
from tests.support.chat import CHAT
from tests.support.replay import say, saying
from tests.support.wire import line_of, without_model

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


def logged(client, method, path, headers=None, **options):
    """The response, and its line."""
    request_id = uuid.uuid4().hex
    response = client.request(
        method, path, headers={"x-request-id": request_id, **(headers or {})}, **options
    )
    return response, line_of(request_id)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": saying("a"), "n": 2}),
        ("/v1/completions", {"prompt": say("a")}),
        ("/v1/responses", {"input": saying("a")}),
        ("/v1/messages", {"messages": saying("a"), "max_tokens": 9}),
    ],
)
def test_a_line_leads_to_the_reply_the_trace_and_the_engine(keyed, path, body):
    traced = {"traceparent": f"00-{TRACE}-00f067aa0ba902b7-01"}
    response, line = logged(keyed.http, "POST", path, traced, json=body | {"model": "harbour"})
    expected = {
        "client": "127.0.0.1",
        "model": "harbour",
        "reply_id": response.json()["id"],
        "trace_id": TRACE,
    }
    assert expected.items() <= line.items()
    given = [request.request_id for request in keyed.core.stub.received]
    assert line["engine_ids"] == given[-body.get("n", 1) :]
    assert 0 < line["ttft_ms"] <= line["duration_ms"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temperature": "zebra"}, "temperature"),
        ({"messages": [{"role": ["zebra"], "content": "zebra"}]}, "messages[0].role"),
        ({"stream_options": {"include_usage": "zebra"}}, "stream_options.include_usage"),
        ({"logit_bias": {"zebra": 1}}, "logit_bias.*"),
        ({"model": "zebra"}, "model"),
    ],
)
def test_a_refusal_names_its_field_and_none_of_the_clients_text(hermes, fields, param):
    headers = {"traceparent": "zebra", "user-agent": "zebra", "x-forwarded-for": "zebra"}
    _, line = logged(hermes.http, "POST", f"{CHAT}?zebra", headers, json={"messages": saying("a")} | fields)
    assert line["param"] == param
    assert "zebra" not in str(line)


@pytest.mark.parametrize(
    ("param", "shown"),
    [
        ("chat_template_kwargs.jane_doe", "chat_template_kwargs.*"),
        ("chat_template_kwargs.name is Jane", "chat_template_kwargs.*"),
        ("metadata.jane[5551234].name", "metadata.*"),
        ("tools[12].function.name", "tools[12].function.name"),
        ("not a field", "*"),
    ],
)
def test_a_param_is_cut_at_the_clients_own_key(hermes, param, shown):
    assert without_own_keys(param) == shown


@pytest.mark.parametrize(
    ("path", "shown"),
    [
        ("/v1/v1/chat/completions?key=zebra", "/v1/v1/chat/completions"),
        ("/v2/chat%3Fkey=zebra", "/v2/chat"),
        ("/a%0A%E2%80%A8%1B", "/a%0A%E2%80%A8%1B"),
        ("/" + "a" * 5000, "/" + "a" * 127),
    ],
    ids=range(4),
)
def test_an_unknown_route_has_its_path(hermes, path, shown):
    _, line = logged(hermes.http, "GET", path)
    assert (line["route"], line["path"], line["error"]) == ("other", shown, "unknown_route")


@pytest.mark.parametrize(("key", "status"), [({}, 404), ({"authorization": "Bearer no"}, 401)])
def test_a_known_route_has_only_its_pattern(keyed, key, status):
    _, line = logged(keyed.http, "GET", "/v1/models/zebra", key)
    assert (line["route"], line["status"]) == ("/v1/models/{name:path}", status)
    assert "zebra" not in str(line)


@pytest.mark.parametrize(
    ("flags", "routes"),
    [
        ({"disable_access_log_for_endpoints": "/health,/v1/models"}, ["/docs"]),
        ({"uvicorn_log_level": "warning"}, []),
        ({"uvicorn_log_level": "info"}, ["/v1/models", "/docs"]),
    ],
)
def test_lines_can_be_left_out_and_are_still_counted(hermes, flags, routes):
    before = hermes.metric("prefrontal_http_requests_total", route="/v1/models")
    with without_model(**flags) as url:
        for path in ("/v1/models?a=b", "/docs"):
            httpx.get(url + path, headers={"x-request-id": url}, trust_env=False)
    assert [line["route"] for line in hermes.request_log if line["request_id"] == url] == routes
    assert hermes.metric("prefrontal_http_requests_total", route="/v1/models") == before + 1


def test_a_trusted_proxy_names_the_client():
    with without_model(forwarded_allow_ips="127.0.0.0/8") as url, httpx.Client(trust_env=False) as client:
        _, line = logged(client, "GET", f"{url}/v1/models", {"x-forwarded-for": "forged, 203.0.113.7"})
    assert line["client"] == "203.0.113.7"


def test_http_series_are_those_of_vllms_instrumentator():
    theirs = CollectorRegistry()
    observe = instrumentator.default(registry=theirs)

    def samples(registry):
        HTTP_METRICS.flush()
        families = (family for family in registry.collect() if family.name.startswith("http_"))
        found = (sample for family in families for sample in family.samples if "_created" not in sample.name)
        return {(sample.name, *sorted(sample.labels.items())): sample.value for sample in found}

    before = samples(REGISTRY)
    for method, status, seconds in [
        ("POST", 200, 0.1),
        ("POST", 200, 0.3),
        ("POST", 429, 0),
        ("GET", 200, 99),
    ]:
        HTTP_METRICS.note(method, "/compared", status, seconds, 7, 11)
        request, response = (httpx.Response(200, content=b"x" * size) for size in (7, 11))
        observe(instrumentator.Info(request, response, method, "/compared", f"{status // 100}xx", seconds))
    ours, expected = samples(REGISTRY), samples(theirs)
    assert {name: ours[name] - before.get(name, 0) for name in expected} == pytest.approx(expected)


def test_requests_reach_the_http_series(hermes):
    def read():
        return [
            hermes.metric("http_requests_total", handler=CHAT, method="POST", status="2xx"),
            hermes.metric("http_request_duration_seconds_count", handler="none", method="GET"),
            hermes.metric("http_request_size_bytes_sum", handler=CHAT),
            hermes.metric("http_response_size_bytes_sum", handler=CHAT),
            hermes.metric("http_requests_total", handler="/metrics"),
        ]

    before = read()
    response, _ = logged(hermes.http, "POST", CHAT, json={"messages": saying("a")})
    logged(hermes.http, "GET", "/nowhere")
    added = [now - then for now, then in zip(read(), before, strict=True)]
    assert added == [1, 1, len(response.request.content), len(response.content), 0]
