"""Each protocol reports the end of the context as its vendor does."""

import re

import openai
import pytest

from tests.context.agent_histories import CONTEXT, filler, user
from tests.support.chat import CHAT
from tests.support.protocols import MESSAGES, RESPONSES, fold_message, named_events

LONG = user(filler("long", 3000))


def size_of(server, history):
    return server.post(f"{MESSAGES}/count_tokens", messages=history)["input_tokens"]


@pytest.mark.parametrize("stream", [False, True])
def test_messages_gives_both_numbers(server, stream):
    reply = server.http.post(MESSAGES, json={"messages": LONG, "max_tokens": 9, "stream": stream})
    message = f"prompt is too long: {size_of(server, LONG)} tokens > {CONTEXT} maximum"
    assert (reply.status_code, reply.json()["error"]) == (
        400,
        {"type": "invalid_request_error", "message": message},
    )


@pytest.mark.parametrize("tokens", [CONTEXT, 10**6])
def test_the_numbers_always_show_an_excess(server, tokens):
    """One prompt just fills the context, and the other is refused before it is tokenized."""
    history = user(filler("long", tokens - size_of(server, user(filler("long", 1))) + 1))
    error = server.http.post(MESSAGES, json={"messages": history, "max_tokens": 9}).json()["error"]
    size, limit = re.fullmatch(r"prompt is too long: (\d+) tokens > (\d+) maximum", error["message"]).groups()
    assert int(size) > int(limit) >= CONTEXT - 1


@pytest.mark.parametrize("stream", [False, True])
def test_chat(server, stream):
    reply = server.http.post(CHAT, json={"messages": LONG, "stream": stream})
    message = (
        f"This model's maximum context length is {CONTEXT} tokens. However, your messages resulted in "
        f"{size_of(server, LONG)} tokens. Please reduce the length of the messages."
    )
    error = {"type": "invalid_request_error", "param": "messages", "code": "context_length_exceeded"}
    assert (reply.status_code, reply.json()["error"]) == (400, error | {"message": message})


def test_responses_refuses_a_whole_reply_with_a_status(server):
    with pytest.raises(openai.BadRequestError, match="Your input exceeds the context window") as raised:
        server.openai.responses.create(input=LONG)
    assert (raised.value.code, raised.value.param) == ("context_length_exceeded", "input")


def test_responses_fails_a_stream_within_it(server):
    rejected = server.metric("prefrontal_rejections_total", reason="context_length_exceeded")
    events = named_events(server, RESPONSES, input=LONG, instructions="Be brief.")
    kinds = ["response.created", "response.in_progress", "error", "response.failed"]
    assert [(event["sequence_number"], event["type"]) for event in events] == list(enumerate(kinds))
    openai.types.responses.Response.model_validate(events[0]["response"], strict=True)
    response = events[-1]["response"]
    assert (response["status"], response["instructions"], response["store"]) == ("failed", "Be brief.", False)
    assert response["error"]["code"] == events[2]["error"]["code"] == "context_length_exceeded"
    assert server.metric("prefrontal_rejections_total", reason="context_length_exceeded") == rejected + 1


@pytest.mark.parametrize(("kind", "status"), [("turn", 200), ("compaction", 400)])
def test_codexs_own_request_for_a_summary_must_leave_room_for_one(server, kind, status):
    """At this refusal it drops an item and asks again. A summary that was cut would end its session."""
    metadata = {"x-codex-turn-metadata": f'{{"window_number":0,"request_kind":"{kind}"}}'}
    body = {"input": user(filler("long", 1900)), "client_metadata": metadata}
    assert server.http.post(RESPONSES, json=body).status_code == status


def test_another_refusal_of_a_stream_keeps_its_status(server):
    assert server.http.post(RESPONSES, json={"input": "a", "model": "x", "stream": True}).status_code == 404


@pytest.mark.parametrize(("more", "reason"), [(0, "max_tokens"), (1, "model_context_window_exceeded")])
def test_a_reply_that_the_context_cuts(server, model, more, reason):
    model.reply = " on" * 200
    history = user(filler("long", 1950))
    body = {"messages": history, "max_tokens": CONTEXT - size_of(server, history) + more}
    assert server.post(MESSAGES, **body)["stop_reason"] == reason
    assert fold_message(named_events(server, MESSAGES, **body))["stop_reason"] == reason
