"""A custom tool's grammar, in Chat and Responses. The stub engine writes its script whatever that says."""

import pytest

from tests.api.test_structured_output import grammar_sent
from tests.grammar.inputs.input_samples import EDITS
from tests.support.chat import CHAT, PUT
from tests.support.protocols import RESPONSES, prompt_of, respond, xml_call
from tests.support.replay import REPORT, say, saying

EDIT = '=== edit\nnew a.py\n+print("é")\n=== done\n'


def for_responses(definition, syntax="lark"):
    form = {"type": "grammar", "syntax": syntax, "definition": definition}
    return {"type": "custom", "name": "edit", "format": form}


def for_chat(definition, syntax="lark"):
    form = {"type": "grammar", "grammar": {"syntax": syntax, "definition": definition}}
    return {"type": "custom", "custom": {"name": "edit", "format": form}}


def namespace(tool):
    return {"type": "namespace", "name": "files", "description": "Files.", "tools": [tool]}


def test_the_model_is_shown_the_grammar_and_the_engine_is_sent_it(xml):
    assert "lark grammar:\\nstart: " in prompt_of(
        xml, RESPONSES, input=REPORT, tools=[for_responses('start: "a"')]
    )
    script = f"</think>{xml_call('edit', input=EDIT)}"
    reply = xml.http.post(RESPONSES, json={"input": say(script), "tools": [for_responses(EDITS)]})
    assert reply.json()["output"][0]["input"] == EDIT
    assert "x-request-adjusted" not in reply.headers
    rules = grammar_sent(xml)
    reply = xml.http.post(CHAT, json={"messages": saying(script), "tools": [for_chat(EDITS)]})
    assert reply.json()["choices"][0]["message"]["tool_calls"][0]["custom"]["input"] == EDIT
    assert "x-request-adjusted" not in reply.headers
    assert rules and grammar_sent(xml) == rules


def test_only_a_tool_that_may_be_called_brings_a_grammar(xml):
    def rules(tool, choice="auto"):
        xml.chat(saying("a"), tools=[tool, PUT], tool_choice=choice)
        return grammar_sent(xml)

    named = {"type": "custom", "custom": {"name": "edit"}}
    assert rules(named) is None
    assert rules(for_chat("a", "regex"), "none") is None
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [named]}}
    for choice in ("auto", "required", named, allowed):
        assert rules(for_chat("a", "regex"), choice) != rules(for_chat("b", "regex"), choice)


@pytest.mark.parametrize(("text", "is_marked"), [("12", False), ("1.5", True)])
def test_an_input_that_misses_a_relaxed_part_is_marked(xml, text, is_marked):
    definition = 'start: %json {"type": "integer"}'
    script = f"</think>{xml_call('files__edit', input=text)}"
    (call,) = respond(xml, input=say(script), tools=[namespace(for_responses(definition))])["output"]
    assert (call["input"], call["namespace"], "schema_error" in call) == (text, "files", is_marked)
    body = {"messages": saying(script.replace("files__", "")), "tools": [for_chat(definition)]}
    reply = xml.http.post(CHAT, json=body)
    assert reply.headers["x-request-adjusted"] == "grammar_json=relaxed"
    assert ("schema_error" in reply.json()["choices"][0]) == is_marked


@pytest.mark.parametrize(
    ("path", "tool", "param"),
    [
        (CHAT, for_chat("start: A"), "tools[0].custom.format.grammar.definition"),
        (CHAT, for_chat("a", "ebnf"), "tools[0].custom.format.grammar.syntax"),
        (CHAT, {"custom": {"name": "a", "format": {"type": "grammar"}}}, "tools[0].custom.format.grammar"),
        (RESPONSES, for_responses("(", "regex"), "tools[0].format.definition"),
        (RESPONSES, for_responses(None), "tools[0].format.definition"),
        (RESPONSES, namespace(for_responses("start: <|im_end|>")), "tools[0].tools[0].format.definition"),
    ],
)
def test_a_refusal_names_the_field(xml, path, tool, param):
    body = {"messages": saying("a")} if path == CHAT else {"input": "a"}
    reply = xml.http.post(path, json=body | {"tools": [tool], "stream": True})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
