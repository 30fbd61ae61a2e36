"""A generation as a text completion, or as its chunks."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

from msgspec import Raw

from app.api.completions.request import CompletionRequest
from app.api.replies.chunks import NULL_IN_CHOICE, ChunkEncoder, prompt_logprobs
from app.api.replies.encoders import StreamEvent
from app.api.replies.large_json import LongList, LongMap, encode
from app.generation.choice import Choice
from app.generation.delta import Delta, Transcript
from app.generation.generation import GenerationView
from app.generation.task import WHOLE_VOCABULARY
from app.json_types import JsonObject
from app.prompt import Prompt
from logprobs import MAX_NARROW, Entry, TokenText
from parsers import Kind


@dataclass(slots=True)
class Columns:
    """Logprobs in the columns of the completions API."""

    tokens: list[str] = field(default_factory=list)
    token_logprobs: list[float | None] = field(default_factory=list)
    top_logprobs: list[Raw | LongMap | None] = field(default_factory=list)
    text_offset: list[int] = field(default_factory=list)

    def add(self, token_text: TokenText, token_id: int, entry: Entry | None, offset: int, top: int) -> None:
        self.tokens.append(token_text.label(token_id))
        self.token_logprobs.append(entry.logprob if entry else None)
        self.top_logprobs.append(_alternatives(token_text, entry, top) if entry else None)
        self.text_offset.append(offset)

    def extended(self, token_text: TokenText, entries: Iterable[Entry], start: int, width: int) -> JsonObject:
        """The columns with `entries` after them, whose text begins at `start`. Each reads `entries` anew."""
        added: dict[str, Iterable[Any]] = {
            "tokens": (token_text.label(entry.token_id) for entry in entries),
            "token_logprobs": (entry.logprob for entry in entries),
            "top_logprobs": (_alternatives(token_text, entry, len(entry.top_ids)) for entry in entries),
            "text_offset": (start + entry.offset for entry in entries),
        }
        return {name: LongList(chain(getattr(self, name), more), width=width) for name, more in added.items()}


@dataclass(frozen=True, slots=True)
class PromptScores:
    """A prompt's logprobs, as `echo` and as `prompt_logprobs` ask for them."""

    echoed: Columns
    by_id: Raw | LongList | None


class CompletionEncoder(ChunkEncoder):
    """Writes a generation as a text completion, or as its chunks."""

    def __init__(self, request: CompletionRequest, generation: GenerationView) -> None:
        super().__init__(request, generation, "cmpl-", "text_completion")
        self._echo = request.echo
        self._top_logprobs = generation.task.sampling.logprobs
        self._prompt_logprobs = request.prompt_logprobs
        # `logprob_token_ids` are for the output alone.
        self._echoed_top = request.logprobs
        # The choices that have had their first part, by index.
        self._begun: set[int] = set()

    def step(self, choice: Choice, deltas: list[Delta]) -> list[StreamEvent]:
        has_news = deltas or choice.finish_reason or self.returns_ids
        if choice.index in self._begun and not has_news:
            return []
        text = "".join([delta.text for delta in deltas])
        entries = [entry for delta in deltas for entry in delta.entries or ()]
        return [self.chunk(self._part(choice, text, entries, choice.new_token_ids))]

    def whole(self, transcripts: list[Transcript]) -> JsonObject:
        parts = [
            self._part(choice, transcript.text(Kind.CONTENT), transcript.entries, choice.token_ids)
            for choice, transcript in zip(self.generation.choices, transcripts, strict=True)
        ]
        choices = [
            part | {key: part.get(key) for key in (*NULL_IN_CHOICE, "prompt_logprobs")} for part in parts
        ]
        return {**self.empty_reply(), "choices": choices, "usage": self.usage()}

    def write_scores(self, prompt: Prompt, entries: list[Entry | None]) -> PromptScores:
        token_text, echoed = self.generation.token_text, Columns()
        if self._echo and self._echoed_top is not None:
            tokens = prompt.ids
            offsets = token_text.offsets(tokens, prompt.text)
            for token_id, entry, offset in zip(tokens, entries, offsets, strict=True):
                echoed.add(token_text, token_id, entry, offset, self._settled(self._echoed_top))
        if self._prompt_logprobs is None:
            return PromptScores(echoed, None)
        return PromptScores(
            echoed, prompt_logprobs(token_text, entries, self._settled(self._prompt_logprobs))
        )

    def _settled(self, top: int) -> int:
        """A request's number of alternatives for the prompt, or the vocabulary's size for -1."""
        return (self.generation.task.sampling.prompt_logprobs or 0) if top == WHOLE_VOCABULARY else top

    def _part(
        self, choice: Choice, text: str, entries: Iterable[Entry], token_ids: Sequence[int]
    ) -> JsonObject:
        """The member of `choices`. A choice's first also holds all that is asked about its prompt."""
        is_first = choice.index not in self._begun
        self._begun.add(choice.index)
        scores: PromptScores | None = choice.prompt_scores if is_first else None
        if is_first and self._echo:
            text = choice.prompt.text + text
        part: JsonObject = {
            "index": choice.index,
            "text": text,
            "logprobs": self._logprobs(choice, entries, scores),
            "finish_reason": None,
            "stop_reason": None,
            "prompt_token_ids": None,
            "token_ids": None,
            "weight_versions": None,
        }
        if scores and scores.by_id is not None:
            part["prompt_logprobs"] = scores.by_id
        if self.returns_ids:
            part["token_ids"] = token_ids
            if is_first:
                part["prompt_token_ids"] = choice.prompt.tokens
        if choice.finish_reason:
            part |= self.ending(choice)
        return part

    def _logprobs(
        self, choice: Choice, entries: Iterable[Entry], scores: PromptScores | None
    ) -> JsonObject | None:
        if self._top_logprobs is None:
            return None
        before = scores.echoed if scores else Columns()
        offset = len(choice.prompt.text) if self._echo else 0
        width = max(self._top_logprobs, self._settled(self._echoed_top or 0) if self._echo else 0)
        return before.extended(self.generation.token_text, entries, offset, width)


def _alternatives(token_text: TokenText, entry: Entry, top: int) -> Raw | LongMap:
    """The token itself and then the `top` likeliest, as in vLLM. Of two with one label, the likelier."""
    if top > MAX_NARROW:
        return LongMap(partial(_wide_alternatives, token_text, entry, top))
    alternatives = {token_text.label(entry.token_id): entry.logprob}
    for token_id, logprob in zip(entry.top_ids[:top], entry.top_logprobs, strict=False):
        label = token_text.label(token_id)
        if alternatives.setdefault(label, logprob) < logprob:
            alternatives[label] = logprob
    return Raw(encode(alternatives))


def _wide_alternatives(token_text: TokenText, entry: Entry, top: int) -> Iterator[tuple[str, float]]:
    seen = set()
    others = zip(entry.top_ids[:top], entry.top_logprobs, strict=False)
    for token_id, logprob in chain([(entry.token_id, entry.logprob)], others):
        if (label := token_text.label(token_id)) not in seen:
            seen.add(label)
            yield label, logprob
