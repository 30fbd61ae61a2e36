"""Tools that wait until a `tool_reference` or a `tool_addition` loads them."""

import json

import pytest

from app.api.messages.request import MessagesRequest
from app.context.edits import CLEARED
from tests.support.protocols import MESSAGES, message, prompt_of, xml_call
from tests.support.replay import REPORT, say

SCHEMA = {"type": "object", "properties": {"level": {"type": "integer"}}}
SEARCH = {"name": "ToolSearch", "input_schema": {"type": "object"}}
DIM = {"name": "dim", "description": "Dims.", "input_schema": SCHEMA, "defer_loading": True}
SHUT = DIM | {"name": "shut", "description": "Shuts."}
HOSTED = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
QUESTION = {"role": "user", "content": REPORT}


def found(*names, call_id="call_1"):
    references = [{"type": "tool_reference", "tool_name": name} for name in names]
    return [
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": call_id, "name": "ToolSearch", "input": {}}],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": references}]},
    ]


def addition(**tool):
    return {"role": "system", "content": [{"type": "tool_addition", "tool": tool}]}


def task(*messages, **fields):
    return MessagesRequest(messages=[QUESTION, *messages], max_tokens=9, **fields).task()


def callable_names(made):
    return [tool.name for tool in made.tools.tools]


def test_each_load_extends_the_prompt(xml):
    history = [QUESTION, *found("dim"), *found("dim", "ToolSearch", "unknown", "shut", call_id="call_2")]
    first, second, third = (
        prompt_of(xml, MESSAGES, messages=history[:end], tools=[DIM, SEARCH, SHUT]) for end in (1, 3, 5)
    )
    assert second.startswith(first) and third.startswith(second)
    assert [(each.count("Dims."), each.count("Shuts.")) for each in (first, second, third)] == [
        (0, 0),
        (1, 0),
        (1, 1),
    ]
    assert json.dumps(SCHEMA) in second


@pytest.mark.parametrize(
    ("declared", "added"),
    [
        ([DIM], {"type": "tool_reference", "name": "dim"}),
        ([], {"type": "tool_definition", "definition": DIM}),
    ],
)
def test_an_addition_stands_where_it_was_made(xml, declared, added):
    before, after = (
        prompt_of(xml, MESSAGES, messages=messages, tools=[SEARCH, *declared])
        for messages in ([QUESTION], [QUESTION, addition(**added)])
    )
    assert "Dims." not in before and "Dims." in after.partition(REPORT)[2]
    assert after.partition(REPORT)[0] == before.partition(REPORT)[0]


def test_a_loaded_tool_is_typed(xml):
    question = {"role": "user", "content": say(f"</think>{xml_call('dim', level=4)}")}
    (call,) = message(xml, messages=[question, *found("dim")], tools=[SEARCH, DIM])["content"]
    assert (call["name"], call["input"]) == ("dim", {"level": 4})


def test_a_cached_history_gets_each_requests_own_definition(xml):
    history = [QUESTION, *found("dim")]
    history += [{"role": role, "content": "More. " * 200} for role in ("assistant", "user") * 3]
    for description in ("Dims.", "Dims.", "Lowers."):
        prompt = prompt_of(
            xml, MESSAGES, messages=history, tools=[SEARCH, DIM | {"description": description}]
        )
        assert [word for word in ("Dims.", "Lowers.") if word in prompt] == [description]


@pytest.mark.parametrize(
    ("other", "defers"),
    [
        ({"name": "ToolSearch"}, True),
        ({"name": "find_more_tools"}, True),
        ({"name": "catalogue", "description": "Searches the catalogue for tools that fit a task."}, True),
        ({"name": "web_search", "description": "Use this tool to search the web."}, False),
        ({"name": "tool_search", "defer_loading": True}, False),
        (HOSTED, False),
    ],
)
def test_a_tool_that_nothing_could_load_is_shown(other, defers):
    made = task(tools=[other, DIM])
    assert ("dim" not in callable_names(made)) == ("tools.defer_loading" not in made.adjusted) == defers


def test_a_load_shows_that_the_client_has_a_search():
    made = task(*found("dim"), tools=[{"name": "ask"}, DIM, SHUT])
    assert (callable_names(made), made.adjusted) == (["ask", "dim"], {})


def test_a_deferred_tool_can_be_forced():
    made = task(tools=[SEARCH, DIM, SHUT], tool_choice={"type": "tool", "name": "shut"})
    assert (made.tools.name, callable_names(made)) == ("shut", ["ToolSearch", "shut"])


def test_a_loaded_tool_stays_in_place_when_its_result_is_cleared(xml):
    uses = {"type": "tool_uses", "value": 1}
    edits = [{"type": "clear_tool_uses_20250919", "trigger": uses, "keep": uses}]
    history = [QUESTION, *found("dim"), *found("shut", call_id="call_2")]
    fields = {"tools": [SEARCH, DIM, SHUT], "context_management": {"edits": edits}}
    prompt = prompt_of(xml, MESSAGES, messages=history, **fields)
    assert "Dims." in prompt.partition(CLEARED)[2]
