"""What the stub engine can't show: vLLM's own scheduler and metrics, under two front-end processes.

Any test can run alone. The last one ends the server.
"""

import json
import time
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest

from tests.api.test_custom_grammars import EDIT, for_chat
from tests.api.test_refusals import ODD, REFUSED
from tests.conformance.checker import CASES, check_case
from tests.grammar.costly import AMBIGUOUS
from tests.grammar.inputs.input_samples import EDITS
from tests.support.agents import ChatAgent
from tests.support.chat import CHAT, whole
from tests.support.client import wait_until
from tests.support.collector import Collector
from tests.support.replay import say, saying
from tests.support.server import Server, is_running

HERMES_CASES = [case for case in CASES if case["server"] == "hermes"]


@pytest.fixture(scope="module")
def server():
    flags = ("--api-server-count", 2, "--max-num-seqs", 4, "--max-num-queued-reqs", 8)
    env = {"PREFRONTAL_MAX_BODY_BYTES": str(2**20), "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"}
    with (
        Collector() as collector,
        Server.replay(*flags, "--otlp-traces-endpoint", collector.url, env=env) as server,
    ):
        server.collector = collector
        yield server.wait_ready()


@pytest.mark.sampled(8)
@pytest.mark.parametrize("case", HERMES_CASES, ids=[case["name"] for case in HERMES_CASES])
def test_conformance(server, case):
    check_case(server.port, server.model, case)


def test_a_variable_reaches_every_front_end(server):
    for _ in range(6):
        response = httpx.post(server.url + CHAT, content=b" " * (2**20 + 1), trust_env=False, timeout=60)
        assert response.status_code == 413


def test_an_exact_history_is_known_to_every_front_end(server):
    agent, sequence = ChatAgent(server, return_token_ids=True), []
    for number in range(12):
        agent.say(say(["rend", "er", "ing", f" {number}"]))
        with httpx.Client(base_url=server.url, trust_env=False, timeout=60) as http:  # A new connection.
            agent.server = SimpleNamespace(http=http)
            agent.ask()
        assert agent.reply["prompt_token_ids"][: len(sequence)] == sequence and agent.adjusted is None
        sequence = agent.reply["prompt_token_ids"] + agent.reply["choices"][0]["token_ids"]


def test_sequences_are_bounded_over_all_front_ends(server):
    endless = {"messages": saying(["<think>", " on" * 15_000], repeat=2), "include_reasoning": False}
    with ExitStack() as streams:
        for _ in range(8):
            streams.enter_context(server.open_stream(**endless))
        gauges = ("vllm:num_requests_waiting", "vllm:num_requests_running")
        wait_until(lambda: list(map(server.metric, gauges)) == [4, 4])
        assert server.http.post(CHAT, json=endless).json()["error"]["code"] == "too_many_sequences"
    wait_until(server.is_idle)


def test_the_scheduler_notices_a_loop_but_a_script_goes_on_and_is_not_marked(server):
    wait_until(server.is_idle)
    before = server.metric("vllm:num_preemptions_total")
    reply = whole(server, saying(["<think>", " so" * 600, "\n", "</think>", "No."]))
    assert (reply["reasoning_tokens"], reply["content"], reply.get("reasoning_loop")) == (601, "No.", None)
    wait_until(lambda: server.metric("vllm:num_preemptions_total") == before + 1)


def test_each_request_is_a_line_of_json_on_standard_output(server):
    body = {"messages": [{"role": "user", "content": "my private words"}, *saying("red green")]}
    server.http.post(CHAT, json=body, headers={"x-request-id": "r-1"})
    (line,) = wait_until(lambda: [each for each in server.request_log if each["request_id"] == "r-1"])
    assert line["completion_tokens"] == 3
    assert "private words" not in server.log + str(server.request_log)


def test_vllms_metrics_add_up_over_front_ends(server):
    steps = {
        "vllm:generation_tokens_total": 4,
        "vllm:request_success_total": 1,
        "vllm:time_to_first_token_seconds_count": 1,
        "vllm:inter_token_latency_seconds_count": 3,
        "vllm:e2e_request_latency_seconds_count": 1,
        "vllm:request_queue_time_seconds_count": 1,
        "vllm:request_generation_tokens_sum": 4,
        "vllm:prompt_tokens_total": server.post("/tokenize", messages=saying("red green blue"))["count"],
    }
    wait_until(server.is_idle)
    time.sleep(0.5)  # For earlier tests' steps to be recorded in both processes.
    before = {name: server.metric(name, model_name=server.model, engine="0") for name in steps}
    for _ in range(20):  # Each on a new connection, which either process may accept.
        body = {"messages": saying("red green blue")}
        httpx.post(server.url + CHAT, json=body, trust_env=False, timeout=60).raise_for_status()
    # The front-end that doesn't answer a scrape records its last steps a moment later.
    wait_until(lambda: {name: (server.metric(name) - before[name]) / 20 for name in steps} == steps)


def test_traceparent_reaches_the_span(server):
    trace, parent = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
    server.http.post(CHAT, json={"messages": saying("a")}, headers={"traceparent": f"00-{trace}-{parent}-01"})
    (span,) = wait_until(lambda: [span for span in server.collector.spans if span.trace_id.hex() == trace])
    assert (span.name, span.parent_span_id.hex()) == ("llm_request", parent)
    values = {each.key.removeprefix("gen_ai."): each.value for each in span.attributes}
    assert values["request.model"].string_value == server.model
    assert [each.string_value for each in values["response.finish_reasons"].array_value.values] == ["stop"]
    assert values["usage.output_tokens"].int_value == values["usage.completion_tokens"].int_value == 2
    assert values["usage.input_tokens"].int_value == values["usage.prompt_tokens"].int_value > 0


def test_routers_find_one_series_of_each_gauge(server):
    lines = server.http.get("/metrics").text.splitlines()
    for gauge in ("num_requests_waiting", "num_requests_running", "kv_cache_usage_perc", "cache_config_info"):
        assert sum(line.startswith(f"vllm:{gauge}{{") for line in lines) == 1


def test_the_engine_lets_reasoning_pass_and_holds_the_answer_to_the_grammar(server):
    """The replay engine ignores masks, but its scheduler checks every token against the grammar."""
    fields = {"response_format": {"type": "json_object"}}
    [choice] = server.chat(saying('<think>\nNot JSON.\n</think>\n\n{"a": 1}'), **fields)["choices"]
    assert (choice["message"]["reasoning_content"], choice["message"]["content"]) == ("Not JSON.", '{"a": 1}')
    for wrong in ("<think>\nHm.\n</think>\n\nNot JSON.", "<think>\nStopped here.", "No thought."):
        response = server.http.post("/v1/chat/completions", json={"messages": saying(wrong), **fields})
        assert "error" in response.json(), wrong


def test_the_engine_holds_a_custom_tools_input_to_its_grammar(server):
    def reply(text):
        call = json.dumps({"name": "edit", "arguments": {"input": text}})
        script = f"<think>\nHm.\n</think>\n\nI will edit it.\n<tool_call>\n{call}\n</tool_call>"
        return server.http.post(CHAT, json={"messages": saying(script), "tools": [for_chat(EDITS)]}).json()

    assert reply(EDIT)["choices"][0]["message"]["tool_calls"][0]["custom"]["input"] == EDIT
    assert "error" in reply(EDIT.replace("+", "-"))


def test_a_grammar_that_is_too_costly_to_follow_fails_its_request_with_a_400(server):
    fields = {"structured_outputs": {"grammar": AMBIGUOUS}, "messages": saying("Q" + " a" * 200 + "!")}
    error = server.http.post(CHAT, json=fields)
    assert (error.status_code, error.json()["error"]["param"]) == (400, "structured_outputs.grammar")


def test_a_ban_that_shows_only_in_the_engine_is_named_too(server):
    fields = {"response_format": {"type": "json_object"}, "bad_words": ["tide"], "messages": saying("{a")}
    error = server.http.post(CHAT, json=fields)
    assert (error.status_code, error.json()["error"]["param"]) == (400, "bad_words")


def test_no_odd_or_refused_request_brings_the_engine_down(server):
    for fields, _ in REFUSED:
        assert server.http.post(CHAT, json={"messages": saying("a"), **fields}).status_code == 400
    for fields in ODD:
        assert whole(server, saying("Ash"), **fields)["content"] == "Ash"
    assert server.metric("prefrontal_engine_restarts_total") == 0


def test_sigkill_leaves_no_orphan(server):
    (engine,) = server.engines()
    family = server.descendants()
    engine.suspend()  # So it can't notice anything, and has to be killed.
    server.process.kill()
    wait_until(lambda: not any(map(is_running, family)))
