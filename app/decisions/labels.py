"""Finds where a model's answer begins, and the labels that are one token there.

A generation prompt doesn't always end where the answer begins. Some leave the reasoning open even with
thinking off, gpt-oss has yet to name a channel, and after `Assistant:` a space comes first. So the template
is shown a sample turn, and what it writes before that turn's answer is added to each prompt:

    <|im_start|>assistant\\n<think>\\n       gets    \\n</think>\\n\\n
    <|start|>assistant                     gets    <|channel|>final<|message|>

That end is then tokenized again with a label after it, as it was in training. So a last space becomes part
of the label, and two newlines become one token.
"""

from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice, product, takewhile
from operator import eq
from string import ascii_lowercase, ascii_uppercase, digits
from typing import NamedTuple

from app.engine.sampling_options import MAX_LOGPROB_TOKEN_IDS
from app.prompt import Conversation, Message, Prompt, PromptBuilder, PromptError
from parsers import Family, Start, Vocabulary
from parsers.derivation.input_format import ANSWER, QUESTION, THOUGHT
from parsers.parser import read_tail

# "I" is no label, since it begins "I can't".
_LETTERS = ascii_uppercase.replace("I", "")
# These begin an answer that is no label.
_WORDS = {"AI", "NA", "NO", "OK", "As", "If", "In", "It", "My", "No", "Oh", "Ok", "So", "To", "We"}
_YES_AND_NO = ("Yes", "No")
_LONGEST_LABEL = 3
# How much of a prompt's end is tokenized again. All of that is the template's text or ours.
_END_TOKENS = 6


class Label(NamedTuple):
    """What the model answers to choose one option."""

    text: str
    # The tokens that spell it, with and without a space before it.
    token_ids: list[int]


class _End(NamedTuple):
    """How a prompt's last tokens change, so that a label can follow."""

    removed: int
    added: list[int]
    # Whether the label then has a space before it.
    is_spaced: bool


class Labeller:
    """Labels the options of questions for one model, and ends its prompts. Safe to use from any thread.

    Making it raises `PromptError` if the model has no chat template.
    """

    def __init__(
        self, prompts: PromptBuilder, vocabulary: Vocabulary, family: Family, vocab_size: int
    ) -> None:
        self._prompts = prompts
        self._pieces = vocabulary.pieces
        self._family = family
        self._spellings = defaultdict[str, list[int]](list)
        for token, piece in enumerate(islice(vocabulary.pieces, vocab_size)):
            word = piece.removeprefix(b" ")
            if len(word) <= _LONGEST_LABEL and word.isalnum() and token not in vocabulary.special:
                self._spellings[piece.decode()].append(token)

        question = Message("user", f"{QUESTION} " * _END_TOKENS + "?")
        asked = prompts.build(Conversation([question]), thinking=False)
        answered = self._before_answer([question, Message("assistant", ANSWER)], thinking=False)
        self._usual_tail = asked.tail
        self._usual_lead = answered.removeprefix(asked.text) if answered.startswith(asked.text) else ""
        reasoned = self._before_answer([question, Message("assistant", ANSWER, THOUGHT)], thinking=True)
        self._after_thought = reasoned.partition(THOUGHT)[2]
        self._space = " " if self._end(asked, self._lead(asked.tail)).is_spaced else ""
        self._letters = [each for each in _LETTERS if self._is_token(each)]
        self._codes = max(
            list(islice(self._long_codes(), MAX_LOGPROB_TOKEN_IDS)), self._characters(), key=len
        )

    @property
    def max_options(self) -> int:
        return len(self._codes)

    def for_options(self, count: int) -> list[Label]:
        """Letters or, where those are too few, codes. No label is the start of another.

        There are fewer than `count` if that is past `max_options`.
        """
        texts = (self._letters if count <= len(self._letters) else self._codes)[:count]
        labels = [self._label(text) for text in texts]
        if sum(len(label.token_ids) for label in labels) <= MAX_LOGPROB_TOKEN_IDS:
            return labels
        return [Label(text, self._encode(f"\n{self._space}{text}")[-1:]) for text in texts]

    def for_levels(self, count: int) -> list[Label] | None:
        """The digits from 0, if each is a token."""
        labels = [self._label(text) for text in digits[:count]]
        return labels if len(labels) == count and all(label.token_ids for label in labels) else None

    def for_truth(self) -> list[Label] | None:
        """Yes and No, in any case, if each is a token."""
        if not all(map(self._is_token, _YES_AND_NO)):
            return None
        return [self._label(text, text.lower(), text.upper()) for text in _YES_AND_NO]

    def at_answer(self, prompt: Prompt) -> Prompt:
        """A prompt that was built with thinking off, continued to where a label comes. It has no text."""
        lead = self._lead(prompt.tail)
        end = self._end(prompt, lead)
        tokens = prompt.tokens[: len(prompt.tokens) - end.removed] + array("i", end.added)
        return replace(prompt, tokens=tokens, text="", tail=prompt.tail + lead)

    def _before_answer(self, messages: list[Message], *, thinking: bool) -> str:
        """What the template writes before the last message's answer. Empty if it refuses."""
        try:
            text = self._prompts.build(
                Conversation(messages, add_generation_prompt=False), thinking=thinking
            ).text
        except PromptError:
            return ""
        return text.rpartition(ANSWER)[0]

    def _lead(self, tail: str) -> str:
        """The text between a generation prompt and the answer."""
        block = self._family.reasoning
        lead = self._usual_lead if tail == self._usual_tail else ""
        start = read_tail(tail + lead, block, self._family.header).start
        if block is None or start is Start.CLOSED:
            return lead
        if start is Start.UNDECIDED:  # A family that writes a series of messages has a header for the answer.
            return lead + next(filter(block.closer.endswith, block.answer_openers), "")
        if block.closer in self._after_thought:
            return lead + self._after_thought
        return lead + (f"\n{block.closer}\n\n" if tail.endswith("\n") else block.closer)

    def _end(self, prompt: Prompt, lead: str) -> _End:
        last = prompt.tokens[-_END_TOKENS:].tolist()
        text = self._text_of(last)
        plain = self._encode(text)
        *led, label = self._encode(f"{text}{lead}A")
        piece = self._text_of([label])
        if piece.lstrip(" ") != "A":  # It would join the punctuation before it.
            led, piece = self._encode(text + lead), ""
        shared = len(list(takewhile(bool, map(eq, plain, led))))
        removed = len(plain) - shared
        if removed > len(last) or last[len(last) - removed :] != plain[shared:]:
            # A renderer that tokenizes for itself has cut the text otherwise.
            return _End(0, self._encode(lead.rstrip(" ")), lead.endswith(" "))
        return _End(removed, led[shared:], piece.startswith(" "))

    def _long_codes(self) -> Iterator[str]:
        """The pairs of letters that are tokens, capitals first."""
        for cases in product((ascii_uppercase, ascii_lowercase), repeat=2):
            yield from (
                code for code in map("".join, product(*cases)) if code not in _WORDS and self._is_token(code)
            )

    def _characters(self) -> list[str]:
        """The labels of a vocabulary that has hardly any pairs."""
        return [each for each in _LETTERS + ascii_lowercase + digits if self._is_token(each)]

    def _is_token(self, text: str) -> bool:
        """Whether the tokenizer writes `text` as one token where an answer begins."""
        spelled = self._space + text
        return spelled in self._spellings and self._encode(f"\n{spelled}")[-1] in self._spellings[spelled]

    def _label(self, *texts: str) -> Label:
        spellings = (self._spellings.get(space + text, ()) for text in texts for space in ("", " "))
        return Label(texts[0], [token for tokens in spellings for token in tokens])

    def _encode(self, text: str) -> list[int]:
        return self._prompts.encode_markup(text) if text else []

    def _text_of(self, tokens: Sequence[int]) -> str:
        return b"".join([self._pieces[token] for token in tokens]).decode(errors="replace")
