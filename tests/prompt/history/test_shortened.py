"""Real templates render all that is left of a history after each way to shorten it."""

import asyncio
import re

import pytest

from app.context.compaction import Compact, Compactor
from app.context.edits import ClearToolUses, Truncate
from app.context.measured_history import MeasuredHistory
from app.prompt import Conversation, HistoryCall, Message, Tool
from tests.prompt.samples import ALL_TEMPLATES
from tests.prompt.test_code_renderers import DEEPSEEK, load

CONTEXT = 8192
READ = Tool("read", "Reads a page.", {"type": "object", "properties": {"page": {"type": "integer"}}})


def session():
    """Two turns of many steps. One result is longer than the context, and has a word in each of its lines."""
    messages = [Message("system", "W0W")]
    for number in range(1, 25):
        if number % 12 == 1:
            messages += [Message("assistant", "Done.")] * (number > 1) + [Message("user", f"W{number}00W")]
        result = f"W{number}W" + " tide" * 400
        if number == 5:
            result = "\n".join(f"W50{line:02}W" + " tide" * 400 for line in range(25))
        call = HistoryCall("read", {"page": number}, f"call_{number}")
        messages += [Message("assistant", "", tool_calls=[call]), Message("tool", result, call_id=call.id)]
    return Conversation(messages, [READ], parts_are_lines=True)


def words(value):
    return set(re.findall(r"W\d+W", str(value)))


async def check(builder):
    async def measure(conversation):
        return len(builder.build(conversation).tokens)

    def history():
        options = {"max_model_len": CONTEXT, "max_tokens": None, "scope": ""}
        return MeasuredHistory(conversation=session(), prompts=builder, measure=measure, **options)

    def words_in_prompt(conversation):
        prompt = builder.build(conversation)
        assert len(prompt.tokens) < CONTEXT and words(prompt.text) == words(conversation.messages)
        return words(prompt.text)

    for edit in (Truncate(), ClearToolUses()):
        assert await edit.apply(edited := history())
        assert words_in_prompt(edited.conversation) >= {"W0W", "W1300W", "W24W"}

    read = set()

    async def write(conversation):
        read.update(words_in_prompt(conversation))
        return "W99W"

    compactor = Compactor(history(), Compact())
    _, going_on = await compactor.finish(await compactor.summarize(write))
    assert read == words(session().messages) | {"W99W"}
    assert words_in_prompt(going_on) == {"W0W", "W99W", "W1300W", "W24W"}


@pytest.mark.sampled(12)
@pytest.mark.parametrize("template", ALL_TEMPLATES)
def test_a_template(builder_for, template):
    asyncio.run(check(builder_for(template)))


@pytest.mark.slow
@pytest.mark.parametrize("mode", [*DEEPSEEK, "mistral"])
def test_a_code_renderer(mode):
    asyncio.run(check(load(mode)[0]))
