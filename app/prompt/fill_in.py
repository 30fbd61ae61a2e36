"""Prompts that ask a model to fill in the middle of a file, in the form that its vocabulary shows.

The prompt is put together from tokens, not from text. A file may well spell one of the model's own markers,
and that must stay a part of the file.
"""

from array import array
from typing import NamedTuple

from app.prompt.prompt_limits import PromptLimits
from app.prompt.tokens.tokenizer import PromptTokenizer
from parsers import Vocabulary


class FillInFormat(NamedTuple):
    """The token before each of the two texts, and the one after which the model writes."""

    prefix: str
    suffix: str
    middle: str | None
    suffix_first: bool = False

    @property
    def markers(self) -> list[str]:
        return [each for each in (self.prefix, self.suffix, self.middle) if each]


FORMATS = (
    FillInFormat("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, Granite 4, CodeGemma
    FillInFormat("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3, Stable Code
    FillInFormat("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    FillInFormat("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    FillInFormat("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    FillInFormat("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    FillInFormat("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", suffix_first=True),  # Seed-Coder
    FillInFormat("[PREFIX]", "[SUFFIX]", None, suffix_first=True),  # Codestral
)
# What follows the middle in training: its own end, padding, or the next file or document. A chat model's EOS
# is often none of these.
_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|endofprompt|>", "<|im_start|>", "<|im_end|>", "<eos>", "</s>"),
    *("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "▁<EOT>", "<|EOT|>", "<｜end▁of▁sentence｜>", "[MIDDLE]"),
    *("<[end▁of▁sentence]>", "<[PAD▁TOKEN]>", "<[SEP▁TOKEN]>"),
    *("<|file_sep|>", "<file_sep>", "<|file_separator|>", "<|filename|>", "<filename>"),
    *("<|repo_name|>", "<repo_name>", "<|reponame|>", "<reponame>"),
)
# These have the markers because they took OpenAI's cl100k vocabulary whole. Their makers describe no use.
_INHERITING_MODEL_TYPES = ("dbrx", "olmo2", "phi3")
# It joins with nothing that may follow it, and so can take the space that SentencePiece puts before a text.
_LEAD_IN = "☺"


class FillIn:
    """Writes one model's fill-in prompts. `end_tokens` are those at which the middle is over."""

    def __init__(
        self, form: FillInFormat, ids: dict[str, int], tokenizer: PromptTokenizer, vocabulary: Vocabulary
    ) -> None:
        self.format = form
        self.end_tokens = sorted(ids.values())
        self._ids = ids
        self._tokenizer = tokenizer
        self._markers = tokenizer.markers(ids)
        lead_in = tokenizer.encode_text(_LEAD_IN, self._markers, at_start=False)
        self._lead_in_tokens = len(lead_in) if vocabulary.pieces[lead_in[0]].startswith(b" ") else 0

    def applies_to(self, prompt: str, suffix: str) -> bool:
        """Whether these are the two sides of a gap. A client that writes the markers itself has no suffix."""
        return bool(suffix) or self.format.suffix.lstrip("▁") not in prompt

    def encode(self, prefix: str, suffix: str, limits: PromptLimits, *, add_start: bool) -> "array[int]":
        """The prompt's tokens, or `PromptTooLong`. With `add_start`, they begin as the tokenizer's own do."""
        form, encode = self.format, self._tokenizer.encode_text
        # As in the makers' own code, a tokenizer that adds a space to a text adds it to the prefix alone.
        before = encode(limits.fitted(prefix), self._markers, at_start=True, limits=limits)
        led = _LEAD_IN * bool(self._lead_in_tokens) + limits.fitted(suffix)
        after = encode(led, self._markers, at_start=False, limits=limits)[self._lead_in_tokens :]

        parts = [(form.prefix, before), (form.suffix, after)]
        tokens = array("i", self._tokenizer.start_tokens if add_start else ())
        for marker, text in reversed(parts) if form.suffix_first else parts:
            tokens.append(self._ids[marker])
            tokens.extend(text)
        if form.middle:
            tokens.append(self._ids[form.middle])
        return tokens


def find_fill_in(
    tokenizer: PromptTokenizer, vocabulary: Vocabulary, vocab_size: int, model_type: str
) -> FillIn | None:
    """The model's way to fill in the middle, if it has all the markers of one.

    A token past `vocab_size` has no weights, as where Code Llama 34B has the tokenizer of the smaller models.
    """
    if model_type in _INHERITING_MODEL_TYPES:
        return None
    known = {text: token for text, token in vocabulary.added.items() if token < vocab_size}
    for form in FORMATS:
        if all(marker in known for marker in form.markers):
            ids = {text: known[text] for text in (*form.markers, *_ENDS) if text in known}
            return FillIn(form, ids, tokenizer, vocabulary)
    return None
