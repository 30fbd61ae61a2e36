"""Calls and formats from the real Granite 4.0 350M, a small model that was trained to call tools."""

import decimal
from typing import Annotated, Literal

import pydantic
import pytest

from app.prompt import InputGrammar
from tests.grammar.inputs.input_samples import is_valid

SUMS = """
start: sum ";"
sum: term (("+" | "*") term)*
term: INT | "(" sum ")"
%import common.INT
%ignore " "
"""


def function(name, description, argument):
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}, "required": [argument]}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


@pytest.mark.slow
def test_a_tool_that_the_model_wants_is_not_called_unless_it_is_allowed(granite):
    weather, email = (
        function("get_weather", "The weather in a city", "city"),
        function("send_email", "Send mail", "to"),
    )
    question = [{"role": "user", "content": "What is the weather in Brest?"}]

    def called(**fields):
        reply = granite.chat(question, tools=[weather, email], temperature=0, max_tokens=40, **fields)
        return {call["function"]["name"] for call in reply["choices"][0]["message"].get("tool_calls", [])}

    assert called() == {"get_weather"}
    for mode, outcomes in (("auto", [set(), {"send_email"}]), ("required", [{"send_email"}])):
        assert (
            called(tool_choice={"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [email]}})
            in outcomes
        )


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    tricks: set[str]


class Advert(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    site: pydantic.HttpUrl
    price: decimal.Decimal
    note: str = pydantic.Field(max_length=40)


@pytest.mark.slow
def test_a_pydantic_model_comes_back_as_it_was_given(granite):
    given = (
        r'{"pet": {"kind": "dog", "tricks": ["sit", "beg"]}, "site": "https://example.com", '
        r'"price": "19.99", "note": "Good dog.\nCalled \"Rex\"."}'
    )
    reply = granite.openai.chat.completions.with_raw_response.parse(
        model=granite.model,
        messages=[{"role": "user", "content": f"Repeat this JSON exactly, on one line:\n{given}"}],
        response_format=Advert,
        temperature=0,
        max_tokens=120,
    )
    [choice] = reply.parse().choices
    assert choice.message.parsed == Advert.model_validate_json(given)
    assert "uniqueItems=relaxed" in reply.headers["x-request-adjusted"]
    assert not hasattr(choice, "schema_error")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("syntax", "definition", "request_text"),
    [
        ("regex", r"^(Mon|Tues|Wednes)day \d\d:\d\d\n\"[a-z ]{3,20}\"$", "Note the tide for Monday at noon."),
        ("lark", SUMS, "Pass this as the input, exactly: (4 + 5) * 3;"),
        (
            "lark",
            'start: "=== new " /[a-z.]{1,12}/ "\\n" ("+" /.{0,30}/ "\\n"){1,2} "=== done"',
            "Create hi.py.",
        ),
    ],
    ids=["regex", "nested", "lines"],
)
def test_a_custom_tools_input_is_in_the_language_of_its_grammar(granite, syntax, definition, request_text):
    form = {"type": "grammar", "syntax": syntax, "definition": definition}
    for choice in ("auto", {"type": "custom", "name": "run"}):
        reply = granite.openai.responses.create(
            model=granite.model,
            input=f"{request_text} Use the tool.",
            tools=[{"type": "custom", "name": "run", "description": "Does what is asked.", "format": form}],
            tool_choice=choice,
            temperature=0,
            max_output_tokens=100,
        )
        inputs = [item.input for item in reply.output if item.type == "custom_tool_call"]
        assert inputs or choice == "auto"
        assert all(is_valid(InputGrammar(syntax, definition), text) for text in inputs)
