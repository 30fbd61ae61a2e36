"""A generation as a chat completion, or as its chunks."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from app.api.chat.request import ChatRequest
from app.api.chunks import ChunkEncoder
from app.api.encoder import encode
from app.generation.choice import Choice
from app.generation.delta import Block, Delta, Transcript
from app.generation.generation import Generation
from logprobs import Entry
from parsers import Kind

Json = dict[str, Any]


class _Mold(Struct):
    """A choice's latest frame, cut around its text and any logprob entries. The next will likely fit it."""

    kind: Kind
    call_index: int
    before: bytes
    between: bytes | None
    after: bytes


class ChatEncoder(ChunkEncoder):
    def __init__(self, request: ChatRequest, generation: Generation) -> None:
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        super().__init__(request, generation, "chatcmpl-", kind)
        field = generation.settings.reasoning_field
        self._reasoning_fields = ("reasoning_content", "reasoning") if field == "both" else (field,)
        self._scope_is_all = generation.task.all_logprobs
        self._begun: set[int] = set()
        # Whether a chunk's text is all that changes from one token to the next.
        self._repeats = not (self.returns_ids or self.usage_in_every_chunk or field == "both")
        self._molds: dict[int, _Mold] = {}
        self._objects = generation.model.speller.objects

    def step(self, choice: Choice, deltas: list[Delta]) -> bytes:
        if len(deltas) == 1 and choice.finish_reason is None and (mold := self._molds.get(choice.index)):
            delta = deltas[0]
            if delta.kind is mold.kind and delta.call_index == mold.call_index and delta.text:
                if mold.between is None:
                    if delta.entries is None:
                        return b"".join((mold.before, encode(delta.text), mold.after))
                elif delta.entries:
                    entries = encode(self._objects(delta.entries))
                    return b"".join((mold.before, encode(delta.text), mold.between, entries, mold.after))
        return self._frames(choice, deltas)

    def whole(self, transcripts: list[Transcript]) -> Json:
        choices = self.generation.choices
        return {
            **self.envelope,
            "choices": [self._whole_choice(*pair) for pair in zip(choices, transcripts, strict=True)],
            "usage": self.usage(),
            **self._about_prompt(choices[0]),
        }

    def _frames(self, choice: Choice, deltas: list[Delta]) -> bytes:
        frames = []
        if choice.index not in self._begun:
            about_prompt = {} if self._begun else self._about_prompt(choice)
            self._begun.add(choice.index)
            frames.append(
                self.chunk(self._part(choice, {"role": "assistant", "content": ""}), **about_prompt)
            )
        parts = [self._part(choice, self._delta(delta), delta) for delta in deltas]
        if choice.finish_reason:
            parts.append(self._part(choice, {}) | self.ending(choice))
        if self.returns_ids and choice.new_tokens:
            parts = parts or [self._part(choice, {})]
            parts[0]["token_ids"] = choice.new_tokens
        if self._repeats and deltas and deltas[-1].kind is not Kind.CALL and not choice.finish_reason:
            self._cast_mold(choice, deltas[-1])
        return b"".join([*frames, *map(self.chunk, parts)])

    def _cast_mold(self, choice: Choice, delta: Delta) -> None:
        part = self._part(choice, self._delta(Delta(delta.kind, "-", delta.call_index)))
        if delta.entries:
            part["logprobs"] = {"content": [], self._channel(delta.kind): "-", "refusal": None}
        # The holes come last in the frame, after the model's name, which could be anything.
        before, *between, after = self.chunk(part).rsplit(b'"-"', 2 if delta.entries else 1)
        mold = _Mold(delta.kind, delta.call_index, before, between[0] if between else None, after)
        self._molds[choice.index] = mold

    def _part(self, choice: Choice, body: Json, delta: Delta | None = None) -> Json:
        logprobs = None
        if delta and delta.entries:
            logprobs = self._logprobs((delta.kind, entry) for entry in delta.entries)
        return {"index": choice.index, "delta": body, "logprobs": logprobs, "finish_reason": None}

    def _delta(self, delta: Delta) -> Json:
        if delta.kind is Kind.CALL:
            call = _call(Block(Kind.CALL, delta.text, delta.call_id))
            return {"tool_calls": [{"index": delta.call_index, **call}]}
        if not delta.text:
            return {}
        if delta.kind is Kind.ARGUMENTS:
            return {"tool_calls": [{"index": delta.call_index, "function": {"arguments": delta.text}}]}
        return dict.fromkeys(
            ("content",) if delta.kind is Kind.CONTENT else self._reasoning_fields, delta.text
        )

    def _logprobs(self, entries: Iterable[tuple[Kind, Entry]]) -> Json:
        channels: dict[str, list[Entry]] = {"content": []}
        for kind, entry in entries:
            channels.setdefault(self._channel(kind), []).append(entry)
        return {**{name: self._objects(members) for name, members in channels.items()}, "refusal": None}

    def _channel(self, kind: Kind) -> str:
        if kind is Kind.CONTENT or self._scope_is_all:
            return "content"
        return "reasoning_content" if kind is Kind.REASONING else "tool_calls"

    def _whole_choice(self, choice: Choice, transcript: Transcript) -> Json:
        content, calls = transcript.text(Kind.CONTENT), transcript.calls
        message: Json = {"role": "assistant", "content": content or (None if calls else ""), "refusal": None}
        if reasoning := transcript.text(Kind.REASONING):
            message |= dict.fromkeys(self._reasoning_fields, reasoning)
        if calls:
            message["tool_calls"] = [_call(block) for block in calls]
        wanted = self.generation.task.sampling.logprobs is not None
        return {
            "index": choice.index,
            "message": message,
            "logprobs": self._logprobs(transcript.entries) if wanted else None,
            **self.ending(choice),
            **({"token_ids": transcript.token_ids} if self.returns_ids else {}),
        }

    def _about_prompt(self, choice: Choice) -> Json:
        about = {"prompt_token_ids": choice.plan.prompt.ids} if self.returns_ids else {}
        return about if choice.prompt_scores is None else about | {"prompt_logprobs": choice.prompt_scores}


def _call(block: Block) -> Json:
    return {
        "id": block.call_id,
        "type": "function",
        "function": {"name": block.name, "arguments": block.text},
    }
