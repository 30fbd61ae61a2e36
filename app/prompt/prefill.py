"""Write a prefill that begins with the model's reasoning.

A template renders the assistant's messages as finished turns. Given `<think>So far`, one puts an empty block
before it, another cuts the text at a tag, and none can leave a message's own reasoning open. So such a
prefill doesn't go through the template. The conversation before it is rendered with a generation prompt, and
the prefill follows as if the model had written it:

    <|im_start|>assistant\\n<think>\\n\\n</think>\\n\\n     the generation prompt, here with thinking off
    <|im_start|>assistant\\n<think>\\nSo far             its block has given way to the prefill's
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from app.prompt.chat_messages import Message, text_of
from app.prompt.template.chat_template import Rendering
from app.prompt.tokens.escaping import Escaper
from parsers.derivation.input_format import ANSWER, QUESTION, THOUGHT
from parsers.family import Reasoning

# Clients write these tags whatever the model's own markers are.
_USUAL = Reasoning()
# A marker that follows one of these is quoted in a sentence.
_BEFORE_QUOTE = tuple(" `'\"“‘(")

# Renders some messages with thinking on or off, and continues a final answer. Empty if the template refuses.
RenderSample = Callable[[list[Message], bool], Rendering]


class Prefill(NamedTuple):
    """The start of the assistant's turn, in its pieces. The reasoning is still open if `closer` is empty."""

    opener: str
    """Empty unless the client wrote one of the model's own."""
    reasoning: str
    closer: str = ""
    answer: str = ""


def read_prefill(message: Message, block: Reasoning | None) -> Prefill | None:
    """Split a final message that begins with reasoning into its pieces.

    None for a message that a template can continue: one with no reasoning, or with its answer apart.
    """
    if block is None or message.role != "assistant" or message.tool_calls:
        return None
    text = text_of(message.content)
    prefill = _in_own_markers(text, block) or _in_usual_tags(text, block)
    if not message.reasoning:
        return prefill or _without_opener(text, block)
    if prefill is None:
        return None if text.strip() else Prefill("", message.reasoning)
    # Some clients send the same reasoning in both places.
    if message.reasoning.strip() in prefill.reasoning:
        return prefill
    return prefill._replace(opener="", reasoning=f"{message.reasoning}\n{prefill.reasoning}")


def _in_own_markers(text: str, block: Reasoning) -> Prefill | None:
    text = text.lstrip()
    for opener in block.openers:
        if text.startswith(opener):
            return Prefill(opener, *text.removeprefix(opener).partition(block.closer))
    return None


def _in_usual_tags(text: str, block: Reasoning) -> Prefill | None:
    typed = _in_own_markers(text, _USUAL)
    if typed is None:
        return None
    return Prefill("", typed.reasoning.lstrip("\n"), typed.closer and block.closer, typed.answer.lstrip("\n"))


def _without_opener(text: str, block: Reasoning) -> Prefill | None:
    """A prefill with only the closer, as the model writes it where the prompt opens the reasoning."""
    reasoning, closer, answer = text.partition(block.closer)
    if not closer or reasoning.endswith(_BEFORE_QUOTE) or any(each in reasoning for each in block.openers):
        return None
    return Prefill("", reasoning, closer, answer)


class PromptEnding(NamedTuple):
    """How a prefill changes the end of a prompt."""

    removed: str
    added: str
    tail: str
    """The assistant's turn, for the parser."""


class PrefillWriter:
    """Ends one template's prompts with a prefill. `block` is the family's reasoning."""

    def __init__(self, block: Reasoning, header: str, sample: RenderSample) -> None:
        self._header = header
        openers = "|".join(map(re.escape, block.openers))
        self._opener = re.compile(f"(?:{openers})\n?")
        closers = "|".join(map(re.escape, (block.closer, *block.answer_openers)))
        self._marker = re.compile(f"{openers}|{closers}")
        self._usual_lead, self._usual_opener = self._find_opening(sample) or ("", block.opener)

    def ending(self, tail: str, prefill: Prefill, escaper: Escaper) -> PromptEnding:
        """How the prefill changes the generation prompt `tail`. Its markers become the model's own."""
        kept, removed = self._split(tail)
        if self._opener.fullmatch(removed):
            lead, opener = "", removed
        else:
            lead, opener = "" if kept.endswith(self._usual_lead) else self._usual_lead, self._usual_opener
        opener = prefill.opener or opener
        reasoning, rest = escaper.text(prefill.reasoning), prefill.closer + escaper.text(prefill.answer)
        # The parser reads a tail by its spelling, and must not take a quoted marker for the reasoning's end.
        turn = (self._header or kept) + opener + self._marker.sub("\ufffd", reasoning) + rest
        return PromptEnding(removed, lead + opener + reasoning + rest, turn)

    def _split(self, tail: str) -> tuple[str, str]:
        """A generation prompt's header, and what it has written of the reasoning's block."""
        header = self._marker.split(tail, maxsplit=1)[0]
        return header, tail.removeprefix(header)

    def _find_opening(self, sample: RenderSample) -> tuple[str, str] | None:
        """What the template writes between the header and the opener, and the opener with any newline."""
        question = Message("user", QUESTION)
        asked = sample([question], True)
        block = self._split(asked.tail or "")[1]
        before_block = asked.text.removesuffix(block)
        answered = sample([question, Message("assistant", ANSWER, THOUGHT)], True).text
        past_block = answered.removeprefix(before_block) if answered.startswith(before_block) else ""
        empty_block = self._split(sample([question], False).tail or "")[1]
        for text in (block, past_block, empty_block):
            if found := self._opener.search(text):
                return text[: found.start()], found[0]
        return None
