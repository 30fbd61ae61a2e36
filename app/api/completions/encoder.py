"""A generation as a text completion, or as its chunks."""

from typing import Any

from app.api.chunks import ChunkEncoder
from app.api.completions.request import CompletionRequest
from app.api.completions.scores import Columns, PromptScores
from app.generation.choice import Choice
from app.generation.delta import Delta, Transcript
from app.generation.generation import Generation
from logprobs import Entry
from parsers import Kind

Json = dict[str, Any]


class CompletionEncoder(ChunkEncoder):
    def __init__(self, request: CompletionRequest, generation: Generation) -> None:
        super().__init__(request, generation, "cmpl-", "text_completion")
        self._echo = request.echo
        self._top = request.logprobs
        self._begun: set[int] = set()

    def step(self, choice: Choice, deltas: list[Delta]) -> bytes:
        first = choice.index not in self._begun
        if not (first or deltas or choice.finish_reason or self.returns_ids):
            return b""
        self._begun.add(choice.index)
        text = "".join([delta.text for delta in deltas])
        entries = [entry for delta in deltas for entry in delta.entries or ()]
        return self.chunk(self._part(choice, text, entries, choice.new_tokens, first))

    def whole(self, transcripts: list[Transcript]) -> Json:
        choices = [
            self._part(
                choice, each.text(Kind.CONTENT), [e for _, e in each.entries], each.token_ids, first=True
            )
            for choice, each in zip(self.generation.choices, transcripts, strict=True)
        ]
        return {**self.envelope, "choices": choices, "usage": self.usage()}

    def _part(self, choice: Choice, text: str, entries: list[Entry], tokens: list[int], first: bool) -> Json:
        prompt = choice.plan.prompt
        scores: PromptScores | None = choice.prompt_scores if first else None
        part: Json = {
            "index": choice.index,
            "text": prompt.text + text if first and self._echo else text,
            "logprobs": None,
            "finish_reason": None,
        }
        if self._top is not None:
            start, before = len(prompt.text) if self._echo else 0, scores.echoed if scores else Columns()
            part["logprobs"] = before.extended(self.generation.model.speller, entries, start, self._top)
        if scores and scores.by_id is not None:
            part["prompt_logprobs"] = scores.by_id
        if self.returns_ids:
            part |= {"token_ids": tokens, **({"prompt_token_ids": prompt.ids} if first else {})}
        return part | self.ending(choice) if choice.finish_reason else part
