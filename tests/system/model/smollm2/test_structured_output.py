"""Constrained output from the real SmolLM2, a model that left to itself keeps to no format."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest

QUESTION = [{"role": "user", "content": "When is high tide in Brest?"}]

pytestmark = pytest.mark.slow


class Tide(pydantic.BaseModel):
    port: str = pydantic.Field(max_length=8)
    hour: int = pydantic.Field(ge=0, le=23)
    state: Literal["high", "low"]


TOOL = openai.pydantic_function_tool(Tide, name="tide")
NAMED = {"type": "function", "function": {"name": "tide"}}


def create(server, **fields):
    return server.openai.chat.completions.create(model=server.model, messages=QUESTION, **fields)


def test_parse_returns_the_pydantic_object(smollm2):
    reply = smollm2.openai.chat.completions.parse(
        model=smollm2.model, messages=QUESTION, response_format=Tide, temperature=1, seed=0, n=4
    )
    assert [type(choice.message.parsed) for choice in reply.choices] == [Tide] * 4
    assert {choice.finish_reason for choice in reply.choices} == {"stop"}


def test_a_forced_strict_call_fits_its_schema_with_any_seed(smollm2):
    def choices(seed, tool_choice):
        fields = {"tools": [TOOL], "tool_choice": tool_choice, "parallel_tool_calls": False}
        return create(smollm2, temperature=1.5, seed=seed, n=8, **fields).choices

    with ThreadPoolExecutor() as pool:
        batches = list(pool.map(choices, (100, 200), (NAMED, "required")))
    arguments = set()
    for choice in (choice for batch in batches for choice in batch):
        [call] = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "tide")
        assert not choice.message.content
        arguments.add(Tide.model_validate_json(call.function.arguments).model_dump_json())
    assert len(arguments) > 8


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"\d\d:\d\d"}, r"\d\d:\d\d"),
        ({"choice": ["noon", "dusk"]}, "noon|dusk"),
        ({"grammar": 'root ::= "at " [1-9]'}, "at [1-9]"),
        ({"json": json.dumps({"type": "boolean"})}, "true|false"),
    ],
)
def test_structured_outputs(smollm2, constraint, pattern):
    [choice] = create(smollm2, seed=0, extra_body={"structured_outputs": constraint}).choices
    assert re.fullmatch(pattern, choice.message.content)
    assert choice.finish_reason == "stop"


def test_special_tokens_stay_out_of_a_string_even_when_the_model_wants_them(smollm2):
    schema = {"type": "string", "minLength": 3, "maxLength": 3}
    # SmolLM2's <|endoftext|>, <|im_start|> and <|im_end|>.
    fields = {"logit_bias": dict.fromkeys("012", 100), "extra_body": {"structured_outputs": {"json": schema}}}
    [choice] = create(smollm2, seed=0, **fields).choices
    assert len(json.loads(choice.message.content)) == 3
    fields["extra_body"] = {"structured_outputs": {"json": {"type": "string"}}, "skip_special_tokens": False}
    [choice] = create(smollm2, seed=0, max_tokens=5, **fields).choices
    assert "<|" not in choice.message.content


def test_json_that_is_cut_off_says_so(smollm2):
    [choice] = create(smollm2, response_format={"type": "json_object"}, max_tokens=1, seed=0).choices
    assert choice.message.content.startswith("{")
    assert choice.finish_reason == "length"


def test_a_broken_schema_is_a_400_that_names_the_cause(smollm2):
    schema = {"name": "broken", "schema": {"$ref": "#/$defs/gone"}}
    with pytest.raises(openai.BadRequestError, match="points to nothing") as refusal:
        create(smollm2, response_format={"type": "json_schema", "json_schema": schema})
    assert refusal.value.param == "response_format"
