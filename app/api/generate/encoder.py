"""A generation as token ids with their logprobs, whole or in chunks."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count, repeat

from msgspec import Struct, to_builtins

from app.api.generate.media_fields import hashes_and_ranges
from app.api.generate.request import TokensRequest
from app.api.replies.chunks import ChunkEncoder
from app.api.replies.encoders import StreamEvent
from app.api.replies.large_json import LongList
from app.generation.aux_log import AuxLog
from app.generation.choice import Choice
from app.generation.delta import Delta, Transcript
from app.generation.generation import GenerationView
from app.json_types import JsonObject
from logprobs import Entry
from parsers import Kind

_NULL_IN_CHOICE = dict.fromkeys(
    ("finish_reason", "stop_reason", "routed_experts", "sampling_mask", "weight_versions", "aux_objects")
)
_NULL_IN_REPLY = dict.fromkeys(
    ("prompt_token_ids", "mm_placeholders", "mm_hashes", "prompt_token_id_logprobs")
)


class _Candidate(Struct, gc=False, omit_defaults=True):
    """A token in one position. vLLM gave `token` before it gave `token_id`, and clients read either."""

    token_id: int
    token: str
    logprob: float
    rank: int | None
    # Only in the output mode `text`.
    bytes: list[int] | None = None
    # Only for the token that was sampled.
    top_logprobs: "list[_Candidate] | None" = None


class TokensEncoder(ChunkEncoder):
    """Writes a generation as the reply of `/inference/v1/generate`, or as its chunks."""

    def __init__(self, request: TokensRequest, generation: GenerationView) -> None:
        super().__init__(request, generation, "", "")
        self.reply_id = f"generate-tokens-{request.request_id or generation.request_id}"
        self.envelope = {"request_id": self.reply_id, "output_mode": request.output_mode}
        self._has_text = request.output_mode == "text"
        self._streams = request.stream
        self._has_begun = False

    def step(self, choice: Choice, deltas: list[Delta]) -> list[StreamEvent]:
        token_ids = choice.new_token_ids
        if not (token_ids or choice.finish_reason):
            return []
        # The entries in deltas wait for their text, and these must come with their tokens.
        entries = (choice.step_entries or [])[: len(token_ids)]
        part = self._part(choice, "".join([delta.text for delta in deltas]), entries, token_ids)
        if self._has_begun:
            return [self.chunk(part)]
        self._has_begun = True
        return [self.chunk(part, **self._about_prompt(choice))]

    def whole(self, transcripts: list[Transcript]) -> JsonObject:
        generation = self.generation
        return {
            **self.empty_reply(),
            "model": generation.model_name,
            "created": generation.created_at,
            "choices": [
                self._part(choice, transcript.text(Kind.CONTENT), transcript.entries, choice.token_ids)
                for choice, transcript in zip(generation.choices, transcripts, strict=True)
            ],
            "usage": self.usage(),
            "prompt_logprobs": None,
            **_NULL_IN_REPLY,
            **self._about_prompt(generation.choices[0]),
        }

    def _about_prompt(self, choice: Choice) -> JsonObject:
        about: JsonObject = {}
        if self.returns_ids:
            about["prompt_token_ids"] = choice.prompt.tokens
            if choice.prompt.media:
                about |= hashes_and_ranges(choice.prompt.media)
        if choice.prompt_scores is not None:
            about["prompt_logprobs"] = choice.prompt_scores
        return about

    def _part(
        self, choice: Choice, text: str, entries: Iterable[Entry], token_ids: Sequence[int]
    ) -> JsonObject:
        """The member of `choices`."""
        part: JsonObject = {"index": choice.index, "token_ids": token_ids, "logprobs": None}
        part |= _NULL_IN_CHOICE
        if (top := self.generation.task.sampling.logprobs) is not None:
            part["logprobs"] = {"content": LongList(entries, self._positions, width=top)}
        if (log := choice.aux) and log.request.masks:
            part["sampling_mask"] = self._masks(log, len(token_ids))
        if self._has_text:
            part["text"] = text
        if choice.finish_reason:
            part |= self.ending(choice)
        return part

    def _masks(self, log: AuxLog, tokens: int) -> Sequence[Sequence[int]] | LongList:
        if self._streams:
            return log.take_masks(tokens)
        return LongList(log.masks(tokens), width=self.generation.task.sampling.top_k or 0)

    def _positions(self, entries: list[Entry]) -> list[_Candidate | JsonObject]:
        """Each sampled token with its `top_logprobs`."""
        positions: list[_Candidate | JsonObject] = []
        for entry in entries:
            position = self._sampled(entry)
            if entry.is_wide:
                positions.append(to_builtins(position) | {"top_logprobs": LongList(self._candidates(entry))})
            else:
                position.top_logprobs = list(self._candidates(entry))
                positions.append(position)
        return positions

    def _candidates(self, entry: Entry) -> Iterator[_Candidate]:
        """The sampled token, and then the others. The engine doesn't rank those that a request has listed."""
        yield self._sampled(entry)
        ranks = repeat(None) if self.generation.task.sampling.logprob_token_ids else count(1)
        for token_id, logprob, rank in zip(entry.top_ids, entry.top_logprobs, ranks, strict=False):
            if token_id != entry.token_id:
                yield self._candidate(token_id, logprob, rank)

    def _sampled(self, entry: Entry) -> _Candidate:
        # The engine's rank is 0 for a logprob that is NaN.
        return self._candidate(entry.token_id, entry.logprob, entry.rank or None)

    def _candidate(self, token_id: int, logprob: float, rank: int | None) -> _Candidate:
        token_text = self.generation.token_text
        piece = list(token_text.piece(token_id)) if self._has_text else None
        return _Candidate(token_id, token_text.name(token_id), logprob, rank, piece)
