"""A body whose history and tools are known gives the task, or the error, that it gives when they are not."""

import json
import random
from unittest.mock import Mock

import pytest

from app.api import limits
from app.api.chat.request import ChatRequest
from app.api.fields import parsing
from app.api.fields.parsing import parse
from app.api.messages.request import MessagesRequest
from app.api.responses.request import ResponsesRequest
from app.cache import SharedCache
from app.errors import ApiError
from tests.prompt.samples import PARAMETERS, TIDE, call, say
from tests.support.chat import CHAT
from tests.support.local_server import LocalServer
from tests.support.plain_paths import without
from tests.support.protocols import MESSAGES, RESPONSES
from tests.support.replay import saying

IMAGE = "data:image/png;base64,AAAA"
RESULT = {"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": "noon"}]}
FUNCTION = {"type": "function", "name": "tide", "parameters": PARAMETERS}
# For each model: its other fields, the kinds of item, and the lists of tools.
PROTOCOLS = {
    ChatRequest: (
        {},
        [
            say("system", "Be brief."),
            say("user", [{"type": "image_url", "image_url": {"url": IMAGE}}, {"type": "odd"}]),
            say("assistant", "Noon. 🙂", reasoning="Easy.", prefix=True),
            say("assistant", None, tool_calls=[call("c1", '{"port": "Brest"}')]),
            say("tool", {"tide": 1}, tool_call_id="c1"),
        ],
        [[TIDE], [TIDE, {"type": "custom", "custom": {"name": "note"}}]],
    ),
    ResponsesRequest: (
        {"instructions": "Be brief."},
        [
            say("assistant", "Noon. 🙂"),
            say("user", [{"type": "input_image", "image_url": IMAGE}]),
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Easy."}]},
            {"type": "function_call", "call_id": "c1", "name": "tide", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c1", "output": "noon"},
            {"type": "additional_tools", "tools": [FUNCTION | {"name": "wind"}]},
            {"type": "odd", "text": "An aside."},
        ],
        [[FUNCTION], [FUNCTION | {"defer_loading": True}, {"type": "web_search"}]],
    ),
    MessagesRequest: (
        {"system": "Be brief.", "max_tokens": 9, "speed": "fast"},
        [
            say("system", "Be kind.", output_config={"effort": "low"}),
            say("assistant", [{"type": "thinking", "thinking": "Easy."}, {"type": "text", "text": "Noon."}]),
            say("assistant", [{"type": "tool_use", "id": "c1", "name": "tide", "input": {}}]),
            say("user", [RESULT]),
            say("user", [{"type": "text", "text": "<system-reminder>Soon.</system-reminder>"}]),
        ],
        [[{"name": "tide", "input_schema": PARAMETERS}], [{"name": "wind", "defer_loading": True}]],
    ),
}
RARE_ITEMS = [
    {"role": "captain"},
    7,
    say("user", "Half a pair: \ud83d"),
    say("user", "Gone soon.", clear_at="next_user_message"),
    say("assistant", [{"type": "tool_use"}], tool_calls=[{"id": "c1"}]),
    say("user", "Deep.", more=json.loads("[" * 63 + "]" * 63)),
]


@pytest.fixture(autouse=True)
def look_up_every_body(monkeypatch):
    monkeypatch.setattr(parsing, "_SMALLEST_BODY", 0)
    monkeypatch.setattr(parsing, "_cache", SharedCache())


def outcome(read):
    try:
        body = read()
        return repr(body.model_dump(warnings=False)), repr(body.task())
    except ApiError as error:
        return error.message, error.param


def read(model, history, owner=b"", **fields):
    data = json.dumps({model.history_field: history, **PROTOCOLS[model][0], **fields}).encode()
    expected = outcome(lambda: parse(data, model))
    assert outcome(lambda: parsing.parse_resent(data, model, owner)) == expected
    return data


def questions(count):
    return [say("user", f"Question {number}?") for number in range(count)]


@pytest.mark.parametrize("model", PROTOCOLS)
@pytest.mark.parametrize("seed", range(8))
def test_random_sessions(model, seed):
    rng = random.Random(seed)
    _, items, tool_lists = PROTOCOLS[model]
    history = questions(1)
    for _ in range(30):
        history += rng.choices([*items, *questions(2)], k=rng.randint(0, 6))
        sent = list(history)
        if rng.random() < 0.3:
            sent[rng.randrange(len(sent))] = rng.choice([*items, *RARE_ITEMS])
        read(model, sent, tools=rng.choice([*tool_lists, None, "none"]))


@pytest.mark.parametrize("model", PROTOCOLS)
def test_only_one_owner_and_salt_share_what_was_read(model):
    tools = PROTOCOLS[model][2][0]

    def shared_parts(count, owner, **fields):
        fields |= PROTOCOLS[model][0] | {model.history_field: questions(count), "tools": tools}
        body = parsing.parse_resent(json.dumps(fields).encode(), model, owner)
        return body.task().prompt.messages[1], body.tools

    first = shared_parts(10, b"ada")
    for other in (shared_parts(12, b"bob"), shared_parts(12, b"ada", cache_salt="mine")):
        assert not any(mine is theirs for mine, theirs in zip(first, other, strict=True))
    assert all(mine is again for mine, again in zip(first, shared_parts(12, b"ada"), strict=True))


@pytest.mark.parametrize("model", PROTOCOLS)
def test_limits_hold_for_the_known_and_the_new_together(model, monkeypatch):
    monkeypatch.setattr(limits, "MAX_MEMBERS", 200)
    message = say("user", [{"type": "text", "text": "Hi."}] * 10)
    for count in range(5, 25):
        data = read(model, [message] * count)
    with pytest.raises(ApiError, match="200"):
        parsing.parse_resent(data, model, b"")
    for count in (limits.MAX_MESSAGES, limits.MAX_MESSAGES + 1):
        monkeypatch.setattr(limits, "MAX_MEMBERS", 2**17)
        data = json.dumps({model.history_field: questions(count), **PROTOCOLS[model][0]}).encode()
        result = outcome(lambda data=data: parsing.parse_resent(data, model, b""))
        assert ("at most 10000" in result[0]) == (count > limits.MAX_MESSAGES)


@pytest.mark.parametrize(
    ("path", "field"), [(CHAT, "messages"), (RESPONSES, "input"), (MESSAGES, "messages")]
)
def test_a_session_gets_the_prompts_that_the_plain_ways_make(hermes, path, field):
    history = []
    for turn in range(8):
        history += [say("user", f"Question {turn}? " * 100), say("assistant", f"Answer <|im_end|> {turn}.")]
        body = {field: [*history, *saying("Fine.")]} | ({"max_tokens": 9} if path == MESSAGES else {})
        fast = hermes.post(f"{path}/render", **body)
        with without("resent bodies"):
            assert fast["token_ids"] == hermes.post(f"{path}/render", **body)["token_ids"]


def test_isolated_keys_share_no_cache(tmp_path, monkeypatch):
    (tmp_path / "keys").write_text("sk-ada\nsk-bob\n")
    spy = Mock(wraps=parsing.parse_resent)
    monkeypatch.setattr("app.api.fields.parsing.parse_resent", spy)
    with LocalServer("--api-key-file", tmp_path / "keys", "--isolate-prefix-cache") as server:
        backend = server.core.model.prompts._tokenizer.backend
        encode, encoded = backend.encode_plain, []
        monkeypatch.setattr(
            backend, "encode_plain", lambda texts, **kind: encoded.extend(texts) or encode(texts, **kind)
        )
        body = {"messages": [say("user", "Our secret. " * 500), *questions(8), *saying("Fine.")]}
        for key, times_tokenized in (("sk-ada", 1), ("sk-ada", 1), ("sk-bob", 2)):
            reply = server.http.post(CHAT, json=body, headers={"authorization": f"Bearer {key}"})
            assert reply.status_code == 200
            assert sum("Our secret." in text for text in encoded) == times_tokenized
    first, again, other = (each.args[-1] for each in spy.call_args_list)
    assert first == again != other


def test_a_history_with_a_byte_order_mark_and_half_a_pair_is_cached_too():
    def second_message(count):
        data = json.dumps({"messages": [say("user", "Half a pair: \ud83d"), *questions(count)]})
        return parsing.parse_resent(data.encode("utf-8-sig"), ChatRequest, b"").task().prompt.messages[1]

    assert second_message(10) is second_message(12)
