import pytest
from pydantic import ValidationError

from app.settings import Settings
from tests.support.chat import CHAT, PUT
from tests.support.client import wait_until
from tests.support.protocols import broken_xml_call
from tests.support.replay import say, saying
from tests.support.wire import beside, line_of

WRITTEN = '<think>secret plan</think>Four.<tool_call>{"name": "put", "arguments": {"n": 1}}</tool_call>'
MAX_LOGGED = 400
LOGGING = {"enable_log_requests": True, "enable_log_outputs": True}


@pytest.fixture(scope="module")
def server(hermes):
    with beside(hermes, **LOGGING, max_log_len=MAX_LOGGED, health_needs_engine=True) as server:
        assert server.http.get("/health").is_success
        yield server


@pytest.fixture
def events(monkeypatch):
    lines = []
    monkeypatch.setattr("app.api.replies.content_log.log_request", lines.append)
    return lines


def test_nothing_is_logged_without_the_flags(hermes, events):
    hermes.chat(saying("a"))
    assert events == []


def test_outputs_need_requests():
    with pytest.raises(ValidationError, match="--enable-log-requests"):
        Settings(enable_log_outputs=True)


def test_a_request_and_its_output(server, events):
    reply = server.chat(saying(WRITTEN), tools=[PUT], temperature=0.5, max_tokens=999)
    request, output = events
    assert {each["reply_id"] for each in events} == {reply["id"]}
    assert request["params"] == {"temperature": 0.5, "n": 1, "max_tokens": 999}
    assert (request["prompts"], request["tools"]) == ([f"user: {say(WRITTEN)}"], ["put"])
    assert (output["reasoning"], output["content"], output["finish_reason"]) == (
        "secret plan",
        "Four.",
        "tool_calls",
    )
    assert output["tool_calls"] == [reply["choices"][0]["message"]["tool_calls"][0]["function"]]


@pytest.mark.parametrize("logs_deltas", [True, False])
@pytest.mark.usefixtures("unmerged_steps")
def test_a_streams_deltas(server, events, monkeypatch, logs_deltas):
    service = server.service
    monkeypatch.setattr(
        service, "settings", service.settings.model_copy(update={"enable_log_deltas": logs_deltas})
    )
    server.events(CHAT, messages=saying("red green blue"))
    _, *deltas, output = events
    assert [each["content"] for each in deltas] == (["red", " green", " blue"] if logs_deltas else [])
    assert (output["event"], output["content"]) == ("output", "red green blue")


def test_a_broken_call_is_not_logged_as_the_token_limit(xml, events):
    tools = [{"type": "custom", "custom": {"name": "shell"}}]
    with beside(xml, **LOGGING) as server:
        server.chat(saying(f"</think>{broken_xml_call('shell', cmd='ls')}"), tools=tools)
    assert (events[-1]["finish_reason"], events[-1]["tool_calls"][0]["outcome"]) == ("bad_call", "broken")


def test_texts_are_cut(server, events):
    server.post(
        "/v1/completions", prompt=[say(" on", repeat=200, step=50) + "x" * 999, say("b")], max_tokens=300
    )
    request, *outputs = events
    assert list(map(len, request["prompts"])) == [MAX_LOGGED, len(say("b"))]
    assert {each["index"]: len(each["content"]) for each in outputs} == {0: MAX_LOGGED, 1: 1}


@pytest.mark.slow
def test_hidden_reasoning_is_logged_neither_as_it_leaves_nor_as_it_comes_back(xml, events):
    fields = {"max_tokens": 999, "thinking": {"type": "adaptive", "display": "omitted"}}
    first = saying("secret plan</think>Four.")
    with beside(xml, **LOGGING) as server:
        server.events(CHAT, messages=first, include_reasoning=False)
        server.events("/v1/messages", messages=first, **fields)
        reply = server.post("/v1/messages", messages=first, **fields)
        assert "secret" not in str(reply)
        history = [*first, {"role": "assistant", "content": reply["content"]}]
        server.post("/v1/messages", messages=history, **fields)
    prompt = xml.core.model.checkpoint.tokenizer.decode(xml.core.stub.received[-1].prompt_token_ids)
    assert "secret plan" in prompt
    *earlier, request, _ = events  # The last output is the script again, now as the answer's continuation.
    assert "Four." in request["prompts"][0] and "secret" not in str([*earlier, request])


def test_the_log_does_not_keep_a_generation_running(server, events):
    with server.open_stream(messages=saying(" on", repeat=30_000)):
        wait_until(lambda: len(events) > 1)
    wait_until(lambda: events[-1]["event"] == "output")
    assert (events[-1]["finish_reason"], events[-1]["content"][:3]) == ("abort", " on")


def test_a_refusals_message_is_logged_too(server):
    response = server.http.post(CHAT, json={"messages": saying("a"), "model": "zebra"})
    assert "'zebra' is not served" in line_of(response.headers["x-request-id"])["message"]
