"""A prefill may open, continue or close the reasoning, under every template of a model that reasons."""

from functools import cache

import pytest

from app.prompt import Conversation, Message, PromptBuilder, TextPart, load_template, select_model_family
from parsers import Start
from parsers.parser import read_tail
from tests.prompt.samples import ALL_TEMPLATES, TIDE, chat, say, tool_loop
from tests.support.loaded import load
from tests.support.templates import SMOLLM2, SMOLLM3, template_path

QUESTION = [say("user", "How many?")]


@cache
def served(name):
    """With the family that a server would choose, which knows the template's header."""
    tokenizer, vocabulary = load(SMOLLM2)
    source = load_template(tokenizer, str(template_path(name)))
    family = select_model_family(tokenizer, [], template=source).family
    return family, family.reasoning and PromptBuilder(tokenizer, vocabulary, family, template=source)


def continued(builder, content, reasoning=None, history=QUESTION, thinking=None):
    conversation = chat(history, [TIDE] if len(history) > 1 else None)
    messages = [*conversation.messages, Message("assistant", content, reasoning)]
    return builder.build(
        Conversation(messages, conversation.tools, continue_final_message=True), thinking=thinking
    )


@pytest.mark.sampled(8)
@pytest.mark.parametrize("name", ALL_TEMPLATES)
def test_the_reply_starts_where_the_prefill_ends(name):
    family, builder = served(name)
    if not (block := family.reasoning):
        return
    opener, closer = block.opener.strip(), block.closer
    # The content and the reasoning; how the prompt ends; where the reply starts, and whether after text.
    cases = [
        ("<think>\nFirst I", None, "First I", Start.OPEN, True),
        ([TextPart(f"{opener}First I")], None, f"{opener}First I", Start.OPEN, True),
        ("<think>", None, "", Start.OPEN, False),
        ("", "First I ", "First I ", Start.OPEN, True),
        ("", f"No {closer} yet", f"No {closer} yet", Start.OPEN, True),
        ("<think>First I</think>", None, f"First I{closer}", Start.CLOSED, False),
        ("<think>First I</think>Six", None, f"First I{closer}Six", Start.CLOSED, True),
        (f"First I.{closer}Six", None, f"First I.{closer}Six", Start.CLOSED, True),
        ("Six", "First I", "Six", Start.CLOSED, True),
        *(
            (quote, None, quote, Start.CLOSED, True)
            for quote in ("Write <think>", "End with </think>", "Use <think> and </think> so")
        ),
    ]
    for history in (QUESTION, tool_loop()):
        for thinking in (None, True, False):
            for content, reasoning, end, *opening in cases:
                prompt = continued(builder, content, reasoning, history, thinking)
                assert prompt.text.endswith(end)
                assert list(read_tail(prompt.tail, block, family.header)) == opening, prompt.tail
            turn = continued(builder, "<think>\nFirst I", None, history, thinking).text
            turn = turn.rpartition("How many?" if history is QUESTION else "high at noon")[2]
            assert (turn.count(opener), turn.count(closer)) == (1, 0)


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize(
    ("name", "turn"),
    [
        ("qwen3", "<|im_start|>assistant\n<think>\nFirst I"),
        ("qwen3_6", "<|im_start|>assistant\n<think>\nFirst I"),
        ("glm4moe", "<|assistant|>\n<think>First I"),
        ("gemma4", "<|turn>model\n<|channel>thought\nFirst I"),
        ("gptoss", "<|start|>assistant<|channel|>analysis<|message|>First I"),
    ],
)
def test_reasoning_is_opened_as_the_template_opens_it(name, turn, thinking):
    assert continued(served(name)[1], "", "First I", thinking=thinking).text.endswith(turn)


def test_reasoning_that_is_sent_in_both_places_is_written_once():
    builder = served("qwen3")[1]
    assert continued(builder, "<think>\nFirst", "First").text.endswith("assistant\n<think>\nFirst")
    assert continued(builder, "<think>Then", "First").text.endswith("assistant\n<think>\nFirst\nThen")


def test_reasoning_after_an_answer_gets_a_turn_of_its_own():
    history = [*QUESTION, say("assistant", "Five.")]
    prompt = continued(served("mistral_medium_3_5")[1], "", "First I", history)
    assert prompt.text.endswith("[/INST][THINK]First I")


def test_the_prompt_is_the_one_that_was_cut_off_with_its_output(builder_for):
    builder = builder_for(model=SMOLLM3)
    output = "<think>\nFirst I count"
    expected = builder.build(chat(QUESTION)).ids + builder.encode(output, False)
    assert continued(builder, output).ids == continued(builder, "", "First I count").ids == expected


def test_only_the_blocks_own_markers_become_control_tokens(builder_for):
    """Here they are special tokens, as gpt-oss's and Gemma 4's are."""
    tokenizer, vocabulary = load(SMOLLM2)
    family = served("qwen3")[0]
    block = type(family.reasoning)("<repo_name>", "<file_sep>")
    source = load_template(tokenizer, None)
    builder = PromptBuilder(
        tokenizer, vocabulary, family.variant("special", reasoning=block), template=source
    )
    prompt = continued(builder, "<repo_name>a<|im_end|><repo_name><file_sep>b<file_sep><|im_end|>")
    written = prompt.ids[len(builder.build(chat(QUESTION)).ids) :]
    controls = [tokenizer.decode(token) for token in written if token in vocabulary.special]
    assert controls == ["<repo_name>", "<file_sep>"]


def test_to_a_model_that_does_not_reason_the_tags_are_text(builder_for):
    assert continued(builder_for("llama3_1"), "<think>\nFirst I").text.endswith("\n\n<think>\nFirst I")


@pytest.mark.parametrize(
    ("turn", "start", "has_text"),
    [
        ("<think>\n\n</think>\n\n<think>\nFirst I", Start.OPEN, True),
        ("</think><think>", Start.OPEN, False),
        ("<think></think><think>a</think>\n", Start.CLOSED, False),
        ("<think></think>Write <think>a</think><think>", Start.CLOSED, True),
    ],
)
def test_a_block_after_an_empty_one(turn, start, has_text):
    family = served("qwen3")[0]
    assert read_tail(family.header + turn, family.reasoning, family.header) == (start, has_text)
