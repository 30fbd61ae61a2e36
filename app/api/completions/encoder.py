"""A generation as a text completion, or as its chunks."""

from collections.abc import Iterable, Sequence

from app.api.completions.request import CompletionRequest
from app.api.completions.scores import Columns, PromptScores
from app.api.replies.chunks import ChunkEncoder
from app.generation.choice import Choice
from app.generation.delta import Delta, Transcript
from app.generation.view import GenerationView
from app.json_types import JsonObject
from logprobs import Entry
from parsers import Kind


class CompletionEncoder(ChunkEncoder):
    def __init__(self, request: CompletionRequest, generation: GenerationView) -> None:
        super().__init__(request, generation, "cmpl-", "text_completion")
        self._echo = request.echo
        self._top_logprobs = request.logprobs
        # The choices that have had their first part, by index.
        self._begun: set[int] = set()

    def step(self, choice: Choice, deltas: list[Delta]) -> bytes:
        has_news = deltas or choice.finish_reason or self.returns_ids
        if choice.index in self._begun and not has_news:
            return b""
        text = "".join([delta.text for delta in deltas])
        entries = [entry for delta in deltas for entry in delta.entries or ()]
        return self.chunk(self._part(choice, text, entries, choice.new_token_ids))

    def whole(self, transcripts: list[Transcript]) -> JsonObject:
        parts = [
            self._part(choice, transcript.text(Kind.CONTENT), transcript.entries, choice.token_ids)
            for choice, transcript in zip(self.generation.choices, transcripts, strict=True)
        ]
        return {**self.envelope, "choices": parts, "usage": self.usage()}

    def _part(
        self, choice: Choice, text: str, entries: Iterable[Entry], token_ids: Sequence[int]
    ) -> JsonObject:
        """A choice's first part also holds all that is asked about its prompt."""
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
        return before.extended(self.generation.token_text, entries, offset, self._top_logprobs)
