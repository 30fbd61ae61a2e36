"""Find the markers that must stay text in a tool's result, and make the masks for a model.

Many of a format's markers are added tokens that the tokenizer doesn't call special, such as Qwen's
`</tool_response>`. A user may type them, but in a fetched page they would close the result or forge a call.
Tokenizers also add tokens that are mere vocabulary, such as runs of spaces or HTML tags, and nothing in the
tokenizer tells the two apart. So an added token is a marker if the template, the family or our own repairs
use it.

A marker that has no token of its own is ordinary tokens wherever it stands. It is masked all the same if the
template looks for it, so that the template leaves the result as it is.
"""

import re
from collections.abc import Collection, Sequence

from app.prompt.history.adapt import NOTE_TAGS
from app.prompt.history.past_calls import RESULT_TAGS
from app.prompt.prompt_writer import PromptWriter
from app.prompt.tokens.escaping import EscapeKind, Escaper
from app.prompt.tokens.tokenizer import PromptTokenizer
from parsers import Family, Vocabulary
from parsers.family import Reasoning
from parsers.introspection import marker_texts
from parsers.syntax import TAUGHT

_PUNCTUATION = re.compile(r"[^\w\s▁]")
_TAG = re.compile(r"<\S+>|\[\S+\]|◁\S+▷")
# How the tokens for roles and tasks are spelled. A renderer's code may write some that no sample shows.
_BARRED_TAG = re.compile(r"<[|｜].+[|｜]>")


class ModelEscapers:
    """One model's masks, and what its tokenizer needs for them.

    `placeholders` are the texts that stand for media. With `is_trusting`, nothing is masked.
    """

    def __init__(
        self,
        tokenizer: PromptTokenizer,
        vocabulary: Vocabulary,
        family: Family,
        writers: Sequence[PromptWriter],
        placeholders: Collection[str],
        *,
        is_trusting: bool,
    ) -> None:
        special = set() if is_trusting else set(tokenizer.special)
        markers = set() if is_trusting else find_markers(writers, family, vocabulary)
        tokens = {text: vocabulary.added[text] for text in markers if text in vocabulary.added}
        self.markers = tokenizer.markers(tokens) if tokens else None
        # What a tool's result never holds.
        self.control_tokens = vocabulary.special | set(tokens.values())
        # Placeholders that are no special tokens. The tokenizer can't tell a typed one from the template's.
        self.plain_placeholders = set() if is_trusting else set(placeholders) - special
        erased = [text for writer in writers for text in writer.renderer.erased]
        disguises = self.markers.disguises if self.markers else None

        def escaper_of(texts: set[str]) -> Escaper:
            escaper = Escaper(texts, erased)
            if markers:
                escaper.for_results = Escaper(texts | markers, erased, EscapeKind.MARKERS, disguises)
            return escaper

        self.for_text = escaper_of(special)
        self.for_media = escaper_of(special | self.plain_placeholders) if placeholders else self.for_text


def find_markers(writers: Sequence[PromptWriter], family: Family, vocabulary: Vocabulary) -> set[str]:
    """Those that are no special tokens."""
    blocks = [Reasoning(), family.reasoning or Reasoning()]
    sought = [text for block in blocks for text in (*block.openers, block.closer)]
    for writer in writers:
        sought += [*writer.renderer.searched, *writer.renderer.erased]
    own_texts = [text for writer in writers for text in writer.own_texts()]
    ours = [*RESULT_TAGS, *NOTE_TAGS, TAUGHT.opener, TAUGHT.closer]
    used = "\0".join([*sought, *own_texts, *marker_texts(family), family.header, *ours])
    has_code = any(writer.renderer.texts is None for writer in writers)
    markers = {text.strip() for text in sought if _TAG.fullmatch(text.strip())}
    for text in vocabulary.added:
        is_markup = len(set(text.strip())) > 1 and _PUNCTUATION.search(text)
        if is_markup and (text in used or (has_code and _BARRED_TAG.fullmatch(text))):
            markers.add(text)
    return {text for text in markers if vocabulary.added.get(text) not in vocabulary.special}
