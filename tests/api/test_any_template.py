"""Servers whose template no family declares, has no calls at all, or can't be read back."""

import pytest

from app.errors import StartupError
from tests.conftest import local_server
from tests.support.chat import CHAT, PUT, streamed, whole
from tests.support.invented import FORMATS, UNREADABLE, invented
from tests.support.replay import saying
from tests.support.templates import TEMPLATES

CALL = ["put", '{"path": "a", "n": 4}']


def test_a_derived_family():
    output = 'Hm.</muse>So.<use tool="put">\n<arg key="path">a</arg>\n<arg key="n">4</arg>\n</use>'
    with local_server("--chat-template", FORMATS["tagged"], "--tool-call-parser", "dots") as server:
        assert server.core.model.warnings == []
        reply = whole(server, saying(output), tools=[PUT], thinking=True)
        assert (reply["reasoning"], reply["content"], reply["calls"]) == ("Hm.", "So.", [CALL])
        assert streamed(server, saying(output), tools=[PUT], thinking=True) == reply
        assert whole(server, saying("<muse>So."), thinking=False)["content"] == "<muse>So."


@pytest.mark.slow
def test_a_templates_own_word_for_no_effort():
    prefill = (
        "{% set effort = reasoning_effort | default('idle') %}"
        "{% if effort not in ['high', 'low', 'idle'] %}{{ raise_exception('No.') }}{% endif %}"
        "<muse>{% if effort == 'idle' %}</muse>{% endif %}"
    )
    with local_server("--chat-template", invented("<f>$name<with>$json</f>", prefill=prefill)) as server:
        variables = server.core.model.prompts.thinking_variables
        assert (variables(True), variables(False)) == (
            {"reasoning_effort": "high"},
            {"reasoning_effort": "idle"},
        )


def test_the_taught_syntax_is_read_back():
    with local_server("--chat-template", TEMPLATES / "smollm2.jinja") as server:
        tokens = server.post("/tokenize", messages=[{"role": "user", "content": "Hi."}], tools=[PUT])[
            "tokens"
        ]
        prompt = server.core.model.decode(tokens)
        taught = prompt.partition("To call one, write:\n")[2].partition("<|im_end|>")[0]
        call = taught.replace("function_name", "put").replace('{"parameter_name": "value"}', CALL[1])
        for choice in ("auto", "required"):
            assert whole(server, saying(call), tools=[PUT], tool_choice=choice)["calls"] == [CALL]
        assert streamed(server, saying(f"So.\n{call}"), tools=[PUT])["calls"] == [CALL]
        assert whole(server, saying(call))["content"] == call
        response = server.http.post(CHAT, json={"messages": saying(call), "tools": [PUT]})
        assert "x-request-adjusted" not in response.headers


@pytest.mark.slow
def test_calls_that_nothing_reads_back_are_reported():
    with local_server("--chat-template", UNREADABLE) as server:
        assert "No family reads back" in server.core.model.warnings[0]
        body = {"messages": saying("put n 4")}
        response = server.http.post(CHAT, json=body | {"tools": [PUT]})
        assert response.headers["x-request-adjusted"] == "tools=unparsed"
        assert response.json()["choices"][0]["message"]["content"] == "put n 4"
        assert "x-request-adjusted" not in server.http.post(CHAT, json=body).headers


def test_a_parser_that_needs_the_template_stops_the_start():
    with pytest.raises(StartupError, match="nothing reads this template back"):
        local_server("--chat-template", UNREADABLE, "--tool-call-parser", "xlam")
