"""What a template needs of its input is found once, for its family and for its prompts."""

import pytest

from app.prompt import Conversation, HistoryCall, Message, PromptBuilder, Tool, select_model_family
from tests.support.invented import invented
from tests.support.loaded import load
from tests.support.templates import SMOLLM2

PLAIN = invented("<f>$name<with>$json</f>")
ANSWERS = '{%- if message.role == "assistant" %}'
HISTORY = [
    Message("user", "Dim it."),
    Message("assistant", None, tool_calls=[HistoryCall("dim", {"level": 4}, "a")]),
    Message("tool", "Dimmed.", call_id="a"),
    Message("assistant", "Done."),
    Message("user", "Thanks."),
]


def refusing(condition):
    return PLAIN.replace(
        ANSWERS, ANSWERS + "{% if " + condition + " %}{{ raise_exception('No.') }}{% endif %}"
    )


# Each writes the same prompts as `PLAIN`, but only if it gets its input in one format.
STRICT = {
    "content as parts": PLAIN.replace("{{ message.content }}", "{{ message.content[0].text }}"),
    "arguments as text": PLAIN.replace("arguments | tojson", "'' + arguments"),
    "a list of tools": PLAIN.replace("{%- if tools %}", "{%- if tools | length %}"),
    "null beside calls": refusing("message.tool_calls and message.content is not none"),
    "reasoning in every turn": refusing("message.reasoning_content is undefined"),
    "reasoning under another key": refusing("message.thinking is undefined"),
}


def served(template):
    tokenizer, vocabulary = load(SMOLLM2)
    family = select_model_family(tokenizer, (), template=template).family
    builder = PromptBuilder(tokenizer, vocabulary, family, template=template)
    prompts = [builder.build(Conversation(HISTORY, tools)).text for tools in ([], [Tool("dim")])]
    return family.calls, family.reasoning.closer, prompts


@pytest.mark.parametrize("name", STRICT)
def test_a_strict_template_gets_the_family_and_the_prompts_of_a_lenient_one(name):
    assert STRICT[name] != PLAIN
    assert served(STRICT[name]) == served(PLAIN)
