import httpx
import jsonschema
import pytest

from tests.support.chat import CHAT, PUT
from tests.support.replay import saying
from tests.support.server import KEYS, wait_until


def test_vllms_metrics_add_up_over_front_ends(keyed):
    steps = {
        "vllm:generation_tokens_total": 4,
        "vllm:request_success_total": 1,
        "vllm:time_to_first_token_seconds_count": 1,
        "vllm:inter_token_latency_seconds_count": 3,
        "vllm:e2e_request_latency_seconds_count": 1,
        "vllm:request_queue_time_seconds_count": 1,
        "vllm:request_generation_tokens_sum": 4,
        "vllm:prompt_tokens_total": keyed.post("/tokenize", messages=saying("red green blue"))["count"],
    }
    wait_until(keyed.is_idle)
    before = {name: keyed.metric(name, model_name="pilot", engine="0") for name in steps}
    for _ in range(20):  # Each on a new connection, which either process may accept.
        body, headers = {"messages": saying("red green blue")}, {"x-api-key": KEYS["ada"]}
        httpx.post(keyed.url + CHAT, json=body, headers=headers, trust_env=False).raise_for_status()
    wait_until(keyed.is_idle)
    assert {name: (keyed.metric(name) - before[name]) / 20 for name in steps} == steps


@pytest.mark.parametrize("server", ["hermes", "keyed"])
def test_routers_find_one_series_of_each_gauge(server, request):
    lines = request.getfixturevalue(server).http.get("/metrics").text.splitlines()
    for gauge in ("num_requests_waiting", "num_requests_running", "kv_cache_usage_perc", "cache_config_info"):
        assert sum(line.startswith(f"vllm:{gauge}{{") for line in lines) == 1


def test_our_metrics(hermes):
    counts = {"reasoning_tokens": 2, "content_fallbacks": 1, "tool_calls": 1, "malformed_calls": 1}
    before = {name: hermes.metric(f"prefrontal_{name}_total") for name in counts}
    hermes.chat(saying("<think>red green"))
    hermes.chat(saying('<tool_call>\n{"name": "put", "arguments": {"n": 1,'), tools=[PUT])
    assert {name: hermes.metric(f"prefrontal_{name}_total") - before[name] for name in counts} == counts
    assert hermes.metric("prefrontal_event_loop_lag_seconds_count") > 0


def test_a_clients_text_is_never_a_label(hermes):
    hermes.http.get("/zebra")
    hermes.http.get("/v1/models/zebra")
    hermes.http.request("PURGE", "/v1/models")
    hermes.http.post(CHAT, json={"messages": saying("a"), "model": "zebra"})
    assert "zebra" not in hermes.http.get("/metrics").text + str(hermes.request_log)


def test_one_request_id_on_requests_in_flight_harms_none(hermes):
    headers = {"x-request-id": "same"}
    body = {"messages": saying(" on", repeat=5000), "stream": True}
    with hermes.http.stream("POST", CHAT, json=body, headers=headers):
        response = hermes.http.post(CHAT, json={"messages": saying("a")}, headers=headers)
    assert (response.status_code, response.headers["x-request-id"]) == (200, "same")


def test_traceparent_reaches_the_span(keyed):
    trace, parent = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
    keyed.http.post(CHAT, json={"messages": saying("a")}, headers={"traceparent": f"00-{trace}-{parent}-01"})
    (span,) = wait_until(lambda: [span for span in keyed.collector.spans if span.trace_id.hex() == trace])
    assert (span.name, span.parent_span_id.hex()) == ("llm_request", parent)


def test_openapi_describes_requests_and_replies(hermes):
    spec = hermes.http.get("/openapi.json").json()
    operation = spec["paths"][CHAT]["post"]
    body = {"messages": saying("<think>a</think>b"), "logprobs": True, "thinking": {"type": "enabled"}}
    for described, value in (
        (operation["requestBody"], body),
        (operation["responses"]["200"], hermes.post(CHAT, **body)),
    ):
        jsonschema.validate(
            value, described["content"]["application/json"]["schema"] | {"components": spec["components"]}
        )
    assert hermes.http.get("/docs").status_code == 200
