"""Find the markers that must be escaped in a client's text, beside the special tokens. There are two kinds.

Markers in a tool's result. Many of a format's markers are added tokens that the tokenizer doesn't call
special, such as Qwen's `</tool_response>`. A user may type them, but in a fetched page they would close the
result or forge a call. Tokenizers also add tokens that are mere vocabulary, such as runs of spaces or HTML
tags, and nothing in the tokenizer tells the two apart. So an added token is a marker if the template, the
family or `history/adapt.py` uses it. A marker that has no token of its own is ordinary tokens wherever it
stands. It is escaped all the same if the template looks for it, so that the template leaves the result as it
is.

Cut markers. Many templates take past reasoning out of an answer with `content.split("</think>")[-1]`. An
answer that merely mentions the tag then loses all that came before it. Others refuse a text that holds some
marker. Such a marker is escaped, so the template doesn't find it, and it is unescaped in the prompt. An
answer that begins with the reasoning's opener does hold reasoning, and that block is left to the template.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from app.prompt.chat_messages import Message, TextPart, text_of
from app.prompt.history.adapt import NOTE_TAGS
from app.prompt.history.loaded_tools import TOOL_TAGS
from app.prompt.history.past_calls import RESULT_TAGS
from app.prompt.template.capability_detector import SAMPLE_CALL
from app.prompt.template.chat_template import Renderer
from app.prompt.tokens.escaping import EscapeKind, Escaper, escape_markers
from app.prompt.tokens.tokenizer import PromptTokenizer
from parsers import Family, Vocabulary
from parsers.derivation.input_format import ANSWER, QUESTION
from parsers.family import Reasoning
from parsers.introspection import marker_texts
from parsers.syntax import TAUGHT

_PUNCTUATION = re.compile(r"[^\w\s▁]")
_TAG = re.compile(r"<\S+>|\[\S+\]|◁\S+▷")
# How the tokens for roles and tasks are spelled. A renderer's code may write some that no sample shows.
_BARRED_TAG = re.compile(r"<[|｜].+[|｜]>")
# Where a text can stand in a conversation.
_PLACES = ("system", "user", "assistant", "tool", "reasoning")

# The markers at which a template loses text: in the content of each role, and under "reasoning".
CutMarkers = Mapping[str, Sequence[str]]
# Gives the prompt for some messages.
RenderHistory = Callable[[list[Message]], str]


class ModelEscapers:
    """One model's escapers, for prompts without and with media, and what its tokenizer needs for them.

    `own_texts` are what the renderers write or look for, and `placeholders` the texts that stand for media.
    With `is_trusting`, nothing is escaped.
    """

    def __init__(
        self,
        tokenizer: PromptTokenizer,
        vocabulary: Vocabulary,
        family: Family,
        renderers: Sequence[Renderer],
        own_texts: Sequence[str],
        placeholders: Collection[str],
        *,
        is_trusting: bool,
    ) -> None:
        special = set() if is_trusting else set(tokenizer.special)
        markers = set() if is_trusting else _result_markers(renderers, own_texts, family, vocabulary)
        tokens = {text: vocabulary.added[text] for text in markers if text in vocabulary.added}
        self.markers = tokenizer.markers(tokens) if tokens else None
        # What a tool's result never holds.
        self.control_tokens = vocabulary.special | set(tokens.values())
        # Placeholders that are no special tokens. The tokenizer can't tell a typed one from the template's.
        self.plain_placeholders = set() if is_trusting else set(placeholders) - special
        erased = [text for renderer in renderers for text in renderer.erased]
        disguises = self.markers.disguises if self.markers else None

        def escaper_of(texts: set[str]) -> Escaper:
            escaper = Escaper(texts, erased)
            if markers:
                escaper.for_results = Escaper(texts | markers, erased, EscapeKind.MARKERS, disguises)
            return escaper

        self.for_text = escaper_of(special)
        self.for_media = escaper_of(special | self.plain_placeholders) if placeholders else self.for_text


def _result_markers(
    renderers: Sequence[Renderer], own_texts: Sequence[str], family: Family, vocabulary: Vocabulary
) -> set[str]:
    """The markers that must stay text in a tool's result, apart from special tokens."""
    blocks = [Reasoning(), family.reasoning or Reasoning()]
    sought = [text for block in blocks for text in (*block.openers, block.closer)]
    for renderer in renderers:
        sought += [*renderer.searched, *renderer.erased]
    ours = [*RESULT_TAGS, *NOTE_TAGS, *TOOL_TAGS, TAUGHT.opener, TAUGHT.closer]
    used = "\0".join([*sought, *own_texts, *marker_texts(family), family.header, *ours])
    has_code = any(renderer.texts is None for renderer in renderers)
    markers = {text.strip() for text in sought if _TAG.fullmatch(text.strip())}
    for text in vocabulary.added:
        is_markup = len(set(text.strip())) > 1 and _PUNCTUATION.search(text)
        if is_markup and (text in used or (has_code and _BARRED_TAG.fullmatch(text))):
            markers.add(text)
    return {text for text in markers if vocabulary.added.get(text) not in vocabulary.special}


def find_cut_markers(
    candidates: Iterable[str], erased: Sequence[str], render: RenderHistory
) -> dict[str, list[str]]:
    """Find at which of these strings the template loses text.

    A text is made of all the candidates, between rare words, and is put in each place of a small
    conversation. If a piece goes missing, all candidates are hidden and then shown again one by one. Those
    that can't be shown are the cut markers. This also finds two markers that only cut together.

    `erased` are the strings that the template takes out on purpose, such as a switch for thinking. `render`
    gives "" when the template refuses.
    """
    # An escape is made of digits, so it can't hide a marker that begins with one.
    markers = [marker for marker in dict.fromkeys(candidates) if marker.strip() and not marker[0].isdigit()]
    # Twice over, so that each marker stands both before and after each other one.
    text = " ".join([QUESTION, *(f"{marker} {QUESTION}" for marker in markers * 2)])
    kept = [marker for marker in markers if not any(each in marker for each in erased)]
    pieces = [QUESTION, *(f" {marker} {QUESTION}" for marker in kept)]

    def pieces_shown(place: str, hidden: Sequence[str]) -> int:
        prompt = render(_conversation(place, escape_markers(text, hidden)))
        return sum(map(prompt.count, pieces))

    cut_markers = {place: _cutting(markers, partial(pieces_shown, place)) for place in _PLACES}
    return {place: found for place, found in cut_markers.items() if found}


def _cutting(markers: list[str], pieces_shown: Callable[[Sequence[str]], int]) -> list[str]:
    """The markers that have to stay hidden for all the text to be shown."""
    max_shown = pieces_shown(markers)
    if pieces_shown(()) >= max_shown:
        return []
    hidden = markers
    for marker in markers:
        others = [each for each in hidden if each != marker]
        if pieces_shown(others) >= max_shown:
            hidden = others
    return hidden


def _conversation(place: str, text: str) -> list[Message]:
    """A conversation with this text in one place, both in an earlier turn and in the last."""
    said = dict.fromkeys(_PLACES, ANSWER) | {place: text}
    question = Message("user", said["user"])
    result = Message("tool", said["tool"], call_id=SAMPLE_CALL.id)
    step = [Message("assistant", said["assistant"], tool_calls=[SAMPLE_CALL]), result]
    reasoned_step = [Message("assistant", None, said["reasoning"], tool_calls=[SAMPLE_CALL]), result]
    answer = Message("assistant", said["assistant"])
    earlier = [Message("system", said["system"]), question, answer, question, *step, answer]
    return [*earlier, question, *step, *reasoned_step]


def escape_cut_markers(messages: list[Message], cut_markers: CutMarkers, family: Family) -> list[Message]:
    """The messages, with the markers escaped at which the template would cut them."""
    if not cut_markers:
        return messages
    block = family.reasoning or Reasoning()
    return [_escaped_message(message, cut_markers, block) for message in messages]


def _escaped_message(message: Message, cut_markers: CutMarkers, block: Reasoning) -> Message:
    if message.reasoning and "reasoning" in cut_markers:
        message = replace(message, reasoning=escape_markers(message.reasoning, cut_markers["reasoning"]))
    markers = cut_markers.get(message.role)
    if not markers or not message.content:
        return message
    said = text_of(message.content)
    if not any(marker in said for marker in markers):
        return message
    if isinstance(message.content, str):
        return replace(message, content=_first_text(message.content, message, markers, block))
    first, *later = [part.text for part in message.content]
    texts = [_first_text(first, message, markers, block), *(escape_markers(text, markers) for text in later)]
    return replace(message, content=[TextPart(text) for text in texts])


def _first_text(text: str, message: Message, markers: Sequence[str], block: Reasoning) -> str:
    """Escape the text that opens a message, apart from a block of reasoning with which an answer begins."""
    opener, closer = block.opener.strip(), block.closer.strip()
    if message.role == "assistant" and opener and text.lstrip().startswith(opener):
        reasoning, closed, answer = text.partition(closer)
        if closed:
            return reasoning + closer + escape_markers(answer, markers)
    return escape_markers(text, markers)
