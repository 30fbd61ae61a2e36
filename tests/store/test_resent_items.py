"""Items that a client sends although the store has them, whole or by their id."""

import pytest
from openai.types.responses import ResponseToolSearchOutputItem

from tests.support.protocols import RESPONSES, xml_call
from tests.support.replay import say
from tests.support.stores import CONVERSATIONS, DIM, SHORT, fetch, prompts_of, refusal

ASK = {"role": "user", "content": "Darker."}


def begin(server, **fields):
    """A response of reasoning and a call, and the call's output."""
    server.core.stub.queued.append(say(f"Too bright.\n</think>\n\n{xml_call('dim', level=4)}", step=9))
    response = server.post(RESPONSES, input=[ASK], tools=[DIM], **fields)
    return response, {
        "type": "function_call_output",
        "call_id": response["output"][1]["call_id"],
        "output": SHORT,
    }


def answer(server, items, **fields):
    """The prompt for these items, and what was reported."""
    reply = server.http.post(RESPONSES, json={"input": items, "tools": [DIM], **fields})
    assert reply.status_code == 200, reply.text
    return prompts_of(server, 1)[0], reply.headers.get("x-request-adjusted")


def without_id(item):
    return {key: value for key, value in item.items() if key != "id"}


def test_resent_items_are_skipped(server):
    first, output = begin(server)
    thought, call = first["output"]
    chain = {"previous_response_id": first["id"]}
    expected, adjusted = answer(server, [output], **chain)
    assert adjusted is None
    for resent in (
        [thought, call],
        [ASK, thought, call],
        [ASK, without_id(call)],
        [{"type": "reasoning", "id": thought["id"]}, {"type": "item_reference", "id": call["id"]}],
        fetch(server, f"{RESPONSES}/{first['id']}/input_items")["data"],
    ):
        assert answer(server, [*resent, output], **chain) == (expected, "history.duplicates=omitted")
    refused = server.http.post(RESPONSES, json={"input": [thought, {"content": "?"}], **chain})
    assert refusal(refused) == (400, "input[1].role")


def test_a_conversation_keeps_one_copy(server):
    conversation = server.post(CONVERSATIONS)["id"]
    first, output = begin(server, conversation=conversation)
    second = server.post(RESPONSES, input=[ASK, *first["output"], output], conversation=conversation)
    everything = [ASK, *first["output"], output, *second["output"]]
    server.post(RESPONSES, input=[*map(without_id, everything), ASK], conversation=conversation)
    listed = fetch(server, f"{CONVERSATIONS}/{conversation}/items", order="asc")["data"]
    assert [item["type"] for item in listed[:7]] == [
        *(item.get("type", "message") for item in everything),
        "message",
    ]
    assert str(listed).count("Darker.") == 2 and str(listed).count("Too bright.") == 1


def test_what_only_shares_an_id_or_its_words_is_new(server):
    first = server.post(RESPONSES, input=[{"id": "m1", "role": "user", "content": f"Again. {SHORT}"}])
    for item, count in (({"id": "m1", "content": "Again. Now."}, 2), ({"content": f"Again. {SHORT}"}, 2)):
        prompt, adjusted = answer(server, [{"role": "user", **item}], previous_response_id=first["id"])
        assert (prompt.count("Again."), adjusted) == (count, None)


@pytest.mark.parametrize("reasoning", [{}, {"exclude": True}], ids=["shown", "hidden"])
def test_reasoning_that_comes_back_as_an_id_has_its_text(server, reasoning):
    first, output = begin(server, reasoning=reasoning)
    thought, call = first["output"]
    named = {"type": "reasoning", "id": thought["id"], "summary": []}
    assert answer(server, [ASK, named, call, output]) == answer(server, [ASK, thought, call, output])
    prompt, adjusted = answer(server, [ASK, named | {"id": "rs_" + "0" * 32}, call, output])
    assert "Too bright." not in prompt and adjusted == "history.reasoning=omitted"


def test_a_reply_that_was_cut_is_continued_from_the_store(server):
    server.core.stub.queued.append(say("Once upon a time there was a lamp."))
    plain = {"reasoning": {"effort": "none"}}
    first = server.post(RESPONSES, input="Tell.", max_output_tokens=3, **plain)
    written = first["output"][-1]["content"][0]["text"]
    for items in ([], first["output"]):
        assert answer(server, items, previous_response_id=first["id"], **plain)[0].endswith(written)


def test_a_chain_keeps_a_search_and_the_tools_that_it_loaded(server):
    tools = [{"type": "tool_search", "execution": "client"}]
    server.core.stub.queued.append(say(f"</think>{xml_call('tool_search', query='light')}", step=9))
    first = server.post(RESPONSES, input=[ASK], tools=tools)
    (call,) = first["output"]
    output = {"type": "tool_search_output", "call_id": call["call_id"], "tools": [DIM]}
    server.core.stub.queued.append(say(f"</think>{xml_call('dim', level=4)}", step=9))
    second = server.post(
        RESPONSES, input=[without_id(call), output], tools=tools, previous_response_id=first["id"]
    )
    before, after = prompts_of(server, 2)
    assert after.count("<function=tool_search>") == 1 and after.startswith(before)
    assert second["output"][0]["arguments"] == '{"level": 4}'
    listed = fetch(server, f"{RESPONSES}/{second['id']}/input_items", order="asc")["data"][1:]
    assert listed[0] == call and listed[1]["id"].startswith("tso_")
    ResponseToolSearchOutputItem.model_validate(listed[1])
    result = {"type": "function_call_output", "call_id": second["output"][0]["call_id"], "output": SHORT}
    prompt, adjusted = answer(server, [output, result], tools=tools, previous_response_id=second["id"])
    assert (
        prompt.startswith(after) and prompt.count('"name": "dim"') == 1 and "history.duplicates" in adjusted
    )
