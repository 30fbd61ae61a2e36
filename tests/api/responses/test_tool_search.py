"""A search for tools that the client runs, and the tools that wait for it."""

import json

import pytest

from app.api.responses.request import ResponsesRequest
from app.errors import ApiError
from tests.support.protocols import RESPONSES, broken_xml_call, prompt_of, respond, xml_call
from tests.support.replay import REPORT, say

QUERY = {"type": "object", "properties": {"query": {"type": "string"}, "limit": {"type": "integer"}}}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": QUERY}
LEVEL = {"properties": {"level": {"type": "integer"}}}
DIM = {"type": "function", "name": "dim", "description": "Dims.", "parameters": LEVEL, "defer_loading": True}
SHUT = {"type": "function", "name": "shut", "description": "Shuts.", "defer_loading": True}
NOTE = {"type": "custom", "name": "note", "description": "Notes.", "defer_loading": True}
QUESTION = {"role": "user", "content": REPORT}


def lamps(*members):
    return {"type": "namespace", "name": "lamps", "description": "In the hall.", "tools": list(members)}


def found(*tools, call_id="call_1"):
    place = {"call_id": call_id, "execution": "client"}
    return [
        {"type": "tool_search_call", "arguments": {"query": "light"}, **place},
        {"type": "tool_search_output", "tools": list(tools), **place},
    ]


def task(*items, **fields):
    return ResponsesRequest(input=[QUESTION, *items], **fields).task()


def names(tools):
    return [tool.name for tool in tools]


def test_a_search_comes_back_as_an_item_of_its_own(xml):
    written = f"</think>{xml_call('tool_search', query='light', limit=2)}"
    response = respond(xml, input=say(written), tools=[SEARCH, DIM])
    (call,) = response["output"]
    assert (call["type"], call["execution"], call["status"]) == ("tool_search_call", "client", "completed")
    assert call["arguments"] == {"query": "light", "limit": 2} and call["call_id"]
    assert response["tools"] == [SEARCH, {"strict": None, **DIM}]


@pytest.mark.parametrize(
    ("written", "outcome"),
    [
        (broken_xml_call("tool_search", query="light"), "broken"),
        (xml_call("tool_search", query="light " * 99), "cut"),
    ],
)
def test_a_search_that_is_not_whole_has_no_arguments(xml, written, outcome):
    fields = {"tools": [SEARCH], "max_output_tokens": 80}
    (call,) = respond(xml, input=say(f"</think>{written}"), **fields)["output"]
    assert (call["status"], call["outcome"], call["arguments"]) == ("incomplete", outcome, {})
    assert "light" in call["partial_arguments"]


@pytest.mark.parametrize("declared", [[], [lamps(DIM, SHUT), NOTE]], ids=["by the client", "deferred"])
def test_each_load_extends_the_prompt(xml, declared):
    items = [QUESTION, *found(lamps(DIM, SHUT)), *found(lamps(SHUT), NOTE, call_id="call_2")]
    items.append({"type": "additional_tools", "role": "developer", "tools": [DIM | {"defer_loading": False}]})
    first, second, third, fourth = (
        prompt_of(xml, RESPONSES, input=items[:end], tools=[SEARCH, *declared]) for end in (1, 3, 5, 6)
    )
    assert "Finds tools." in first and not any(word in first for word in ("lamps", "Dims.", "Notes."))
    assert second.startswith(first) and third.startswith(second)
    assert json.dumps(LEVEL) in second and "In the hall." in second and "Notes." not in second
    assert fourth.startswith(third.rpartition("\n</tool_response>")[0]) and '"name": "dim"' in fourth


def test_a_loaded_tool_is_typed_and_named_as_any_other(xml):
    question = {
        "role": "user",
        "content": say(f"</think>{xml_call('lamps__dim', level=4)}{xml_call('note', input='a')}"),
    }
    dim, note = respond(xml, input=[question, *found(lamps(DIM), NOTE)], tools=[SEARCH])["output"]
    assert (dim["name"], dim["namespace"], json.loads(dim["arguments"])) == ("dim", "lamps", {"level": 4})
    assert (note["type"], note["input"]) == ("custom_tool_call", "a")
    assert task(*found(DIM | {"strict": True}), tools=[SEARCH]).tools.tools[1].strict


def test_a_tool_of_the_top_stays_as_it_is_when_a_search_finds_it(xml):
    tools = [SEARCH, lamps(DIM, SHUT | {"defer_loading": False})]
    first = prompt_of(xml, RESPONSES, input=[QUESTION], tools=tools)
    assert "In the hall." in first
    assert prompt_of(xml, RESPONSES, input=[QUESTION, *found(lamps(DIM, SHUT))], tools=tools).startswith(
        first
    )


def test_additional_tools_may_bring_the_search_and_what_waits_for_it():
    added = {"type": "additional_tools", "role": "developer", "tools": [SEARCH, DIM]}
    assert names(task(added).prompt.tools) == ["tool_search"]
    assert names(task(added, *found(DIM)).prompt.tools) == ["tool_search", "dim"]
    with pytest.raises(ApiError, match="input is required"):
        ResponsesRequest(input=[added]).task()


@pytest.mark.parametrize(
    ("others", "shown", "omitted"),
    [
        ([], [], False),
        ([{"type": "tool_search"}], [], True),
        ([SEARCH | {"execution": "server"}], [], True),
        ([SEARCH, {"type": "function", "name": "tool_search"}], ["tool_search"], True),
    ],
)
def test_a_tool_that_nothing_could_load_is_shown(others, shown, omitted):
    made = task(tools=[*others, DIM])
    assert names(made.tools.tools) == [*shown, "dim"]
    assert made.adjusted == {"tools.defer_loading": "false"} | (
        {"tools.tool_search": "omitted"} if omitted else {}
    )


def allowed(*tools):
    return {"type": "allowed_tools", "mode": "required", "tools": list(tools)}


@pytest.mark.parametrize(
    ("choice", "forced", "callable", "shown"),
    [
        ("required", None, ["tool_search"], ["tool_search"]),
        ({"type": "tool_search"}, "tool_search", ["tool_search"], ["tool_search"]),
        ({"type": "function", "name": "dim"}, "lamps__dim", *[["tool_search", "lamps__dim"]] * 2),
        (allowed(NOTE), None, ["note"], ["tool_search", "note"]),
        (allowed(NOTE, SEARCH), None, ["tool_search"], ["tool_search"]),
    ],
)
def test_tool_choices(choice, forced, callable, shown):
    made = task(tools=[SEARCH, lamps(DIM), NOTE], tool_choice=choice)
    assert (made.tools.name, names(made.tools.tools), names(made.prompt.tools)) == (forced, callable, shown)
    assert made.adjusted == {}


def test_a_search_may_find_nothing():
    assert task(*found(), tools=[SEARCH]).prompt.messages[-1].content == "No tool was found."
