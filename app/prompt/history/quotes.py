"""Keep a template from cutting a message at a marker that the message only quotes.

Many templates take past reasoning out of an answer with `content.split("</think>")[-1]`. An answer that
merely mentions the tag then loses all that came before it. Others refuse a text that holds some marker. Such
a marker is masked as a control token is, so the template doesn't find it, and it is unmasked in the prompt.

An answer that begins with the reasoning's opener does hold reasoning. That block is left to the template.
"""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from app.prompt.messages import Message, TextPart, text_of
from app.prompt.tokens.control_tokens import hide
from parsers import Family
from parsers.family import Reasoning

# The markers at which a template loses text: in the content of each role, and under "reasoning".
Cuts = Mapping[str, Sequence[str]]


def hide_quotes(messages: list[Message], cuts: Cuts, family: Family) -> list[Message]:
    if not cuts:
        return messages
    block = family.reasoning or Reasoning()
    return [_without_cuts(message, cuts, block) for message in messages]


def _without_cuts(message: Message, cuts: Cuts, block: Reasoning) -> Message:
    if message.reasoning and "reasoning" in cuts:
        message = replace(message, reasoning=hide(message.reasoning, cuts["reasoning"]))
    markers = cuts.get(message.role)
    if not markers or not message.content:
        return message
    said = text_of(message.content)
    if not any(marker in said for marker in markers):
        return message
    if isinstance(message.content, str):
        return replace(message, content=_first_text(message.content, message, markers, block))
    first, *later = [part.text for part in message.content]
    texts = [_first_text(first, message, markers, block), *(hide(text, markers) for text in later)]
    return replace(message, content=[TextPart(text) for text in texts])


def _first_text(text: str, message: Message, markers: Sequence[str], block: Reasoning) -> str:
    opener, closer = block.opener.strip(), block.closer.strip()
    if message.role == "assistant" and opener and text.lstrip().startswith(opener):
        reasoning, closed, answer = text.partition(closer)
        if closed:
            return reasoning + closer + hide(answer, markers)
    return hide(text, markers)
