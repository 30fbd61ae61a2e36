"""A generation as a chat completion, or as its chunks."""

from itertools import compress

from msgspec import Raw

from app.api.chat.request import ChatRequest
from app.api.fields.tool_fields import input_fields
from app.api.replies.chunks import NULL_IN_CHOICE, ChunkEncoder
from app.api.replies.encoders import HOLE, PrebuiltEvent, StreamEvent, outcome_mark
from app.api.replies.large_json import LongList
from app.generation.choice import Choice
from app.generation.delta import Block, Delta, Transcript
from app.generation.generation import GenerationView
from app.json_types import JsonObject
from logprobs import Entry
from parsers import Kind


class _PrebuiltChunk(PrebuiltEvent):
    """The chunk for any delta with the kind and call of `like`, and with entries if that has them."""

    __slots__ = ("call_index", "has_entries", "kind")

    def __init__(self, event: StreamEvent, like: Delta) -> None:
        super().__init__(event)
        self.kind = like.kind
        self.call_index = like.call_index
        self.has_entries = bool(like.entries)


class ChatEncoder(ChunkEncoder):
    """Writes a generation as a chat completion, or as its chunks."""

    def __init__(self, request: ChatRequest, generation: GenerationView) -> None:
        reasoning_field = generation.settings.reasoning_field
        object_type = "chat.completion.chunk" if request.stream else "chat.completion"
        super().__init__(request, generation, "chatcmpl-", object_type)
        self._role = generation.settings.response_role
        self._reasoning_fields: list[str] = [reasoning_field]
        if reasoning_field == "both":
            self._reasoning_fields = ["reasoning_content", "reasoning"]
        self._custom_tools = {tool.name for tool in request.custom_tools}
        # By choice: the arguments so far of a custom call, which wait for its outcome.
        self._held: dict[int, list[str]] = {}
        self._has_opened = False
        # Whether one text, and its logprob entries, are all that changes from one token's chunk to the next.
        self._prebuilds = not (self.returns_ids or self.usage_in_every_chunk or reasoning_field == "both")
        self._prebuilt: list[_PrebuiltChunk | None] = [None] * len(generation.choices)

    def step(self, choice: Choice, deltas: list[Delta]) -> list[StreamEvent]:
        prebuilt = self._prebuilt[choice.index]
        if prebuilt and len(deltas) == 1 and not choice.finish_reason:
            (delta,) = deltas
            is_alike = delta.kind is prebuilt.kind and delta.call_index == prebuilt.call_index
            if is_alike and delta.text and delta.outcome is None:
                if not delta.entries and not prebuilt.has_entries:
                    return [prebuilt.fill(delta.text)]
                if delta.entries and prebuilt.has_entries:
                    return [prebuilt.fill_two(delta.text, self.generation.token_text.objects(delta.entries))]
        if not (deltas or choice.finish_reason or self.returns_ids) and self._has_opened:
            return []
        return self._chunks(choice, deltas)

    def whole(self, transcripts: list[Transcript]) -> JsonObject:
        choices = self.generation.choices
        return {
            **self.empty_reply(),
            "prompt_logprobs": None,
            "choices": [self._whole_choice(*pair) for pair in zip(choices, transcripts, strict=True)],
            "usage": self.usage(),
            **self._about_prompt(choices[0]),
        }

    def _opening(self, choice: Choice) -> list[StreamEvent]:
        """A chunk with each choice's role, in order, since OpenAI's SDK places choices as they first appear.

        The first chunk also tells of the prompt.
        """
        self._has_opened = True
        role = {"role": self._role, "content": ""}
        first, *others = (self._part(each, role) for each in self.generation.choices)
        # The step's tokens are counted with the chunks that bring them.
        usage = {"usage": self.usage(before_output=True)} if self.usage_in_every_chunk else {}
        about_prompt = self._about_prompt(choice)
        return [self.chunk(first, **about_prompt, **usage), *(self.chunk(each, **usage) for each in others)]

    def _chunks(self, choice: Choice, deltas: list[Delta]) -> list[StreamEvent]:
        opening = [] if self._has_opened else self._opening(choice)
        parts = [part for delta in deltas if (part := self._delta_part(choice, delta))]
        if choice.finish_reason:
            parts.append(self._last_part(choice))
        elif len(deltas) == 1:
            self._prebuild(choice, deltas[0])
        if self.returns_ids and (token_ids := choice.new_token_ids):
            # A step's ids go with its first chunk, even if they brought no text.
            parts = parts or [self._part(choice, {})]
            parts[0]["token_ids"] = token_ids
        return [*opening, *map(self.chunk, parts)]

    def past_arguments(self, call: Block) -> JsonObject | str:
        if call.name in self._custom_tools:
            return {"input": input_fields(call.text, call.outcome)["input"]}
        return call.text

    def _prebuild(self, choice: Choice, delta: Delta) -> None:
        """Prebuild the chunk for the choice's next delta, which will most likely be like this one."""
        if (
            not self._prebuilds
            or self.has_long_events
            or delta.kind is Kind.CALL
            or choice.index in self._held
        ):
            return
        logprobs = _logprobs({self._channel(delta.kind): HOLE}) if delta.entries else None
        event = self.chunk(self._part(choice, self._text_body(delta, HOLE), logprobs))
        self._prebuilt[choice.index] = _PrebuiltChunk(event, delta)

    def _delta_part(self, choice: Choice, delta: Delta) -> JsonObject | None:
        body: JsonObject = {}
        if delta.kind is Kind.CALL or delta.kind is Kind.ARGUMENTS:
            if fields := self._call_fields(choice, delta):
                body = {"tool_calls": [{"index": delta.call_index, **fields}]}
        elif delta.text:
            body = self._text_body(delta, delta.text)
        if delta.entries:
            return self._part(choice, body, self._delta_logprobs(delta.kind, delta.entries))
        return self._part(choice, body) if body else None

    def _call_fields(self, choice: Choice, delta: Delta) -> JsonObject:
        """What a delta adds to its call. That may be nothing."""
        if delta.kind is Kind.CALL:
            if delta.text in self._custom_tools:
                self._held[choice.index] = []
                return _call(delta.call_id, "custom", name=delta.text, input="")
            return _call(delta.call_id, "function", name=delta.text, arguments="")
        mark = outcome_mark(delta.outcome)
        if choice.index not in self._held:
            return {"function": {"arguments": delta.text}, **mark} if delta.text or mark else {}
        self._held[choice.index].append(delta.text)
        if delta.outcome is None:
            return {}
        return {"custom": input_fields("".join(self._held.pop(choice.index)), delta.outcome), **mark}

    def _text_body(self, delta: Delta, text: str | Raw) -> JsonObject:
        if delta.kind is Kind.ARGUMENTS:
            return {"tool_calls": [{"index": delta.call_index, "function": {"arguments": text}}]}
        if delta.kind is Kind.REASONING:
            return dict.fromkeys(self._reasoning_fields, text)
        return {"content": text}

    def _part(self, choice: Choice, body: JsonObject, logprobs: JsonObject | None = None) -> JsonObject:
        """The member of a chunk's `choices`."""
        part = {"index": choice.index, "delta": body, "logprobs": logprobs, "finish_reason": None}
        return part | {"token_ids": [] if self.returns_ids else None}

    def _last_part(self, choice: Choice) -> JsonObject:
        return self._part(choice, {}) | {"weight_versions": None} | self.ending(choice)

    def _delta_logprobs(self, kind: Kind, entries: list[Entry]) -> JsonObject:
        return _logprobs({self._channel(kind): self.generation.token_text.objects(entries)})

    def _whole_logprobs(self, transcript: Transcript) -> JsonObject:
        def entries_of(channel: str) -> LongList:
            is_its = (self._channel(kind) == channel for kind in transcript.entry_kinds)
            return LongList(compress(transcript.entries, is_its), self.generation.token_text.objects, width)

        width = self.generation.task.sampling.logprobs or 0
        channels = map(self._channel, dict.fromkeys(transcript.entry_kinds))
        return _logprobs({channel: entries_of(channel) for channel in channels})

    def _channel(self, kind: Kind) -> str:
        if kind is Kind.CONTENT or self.generation.task.all_logprobs:
            return "content"
        if kind is Kind.REASONING:
            return "reasoning_content"
        return "tool_calls"

    def _whole_choice(self, choice: Choice, transcript: Transcript) -> JsonObject:
        written = {"index": choice.index, "message": self._message(transcript), "logprobs": None}
        if self.generation.task.sampling.logprobs is not None:
            written["logprobs"] = self._whole_logprobs(transcript)
        written |= NULL_IN_CHOICE | self.ending(choice)
        if self.returns_ids:
            written["token_ids"] = choice.token_ids
        return written

    def _message(self, transcript: Transcript) -> JsonObject:
        message: JsonObject = {"role": self._role, "content": transcript.text(Kind.CONTENT), "refusal": None}
        if reasoning := transcript.text(Kind.REASONING):
            message |= dict.fromkeys(self._reasoning_fields, reasoning)
        elif "reasoning" in self._reasoning_fields:  # vLLM's name for it.
            message["reasoning"] = None
        if calls := transcript.calls:
            message["content"] = message["content"] or None
            message["tool_calls"] = [self._whole_call(call) for call in calls]
        return message

    def _whole_call(self, call: Block) -> JsonObject:
        if call.name in self._custom_tools:
            written = _call(call.call_id, "custom", name=call.name, **input_fields(call.text, call.outcome))
        else:
            written = _call(call.call_id, "function", name=call.name, arguments=call.text)
        return written | outcome_mark(call.outcome)

    def _about_prompt(self, choice: Choice) -> JsonObject:
        ids = choice.prompt.tokens if self.returns_ids else None
        about: JsonObject = {"prompt_token_ids": ids, "prompt_text": None}
        if choice.prompt_scores is not None:
            about["prompt_logprobs"] = choice.prompt_scores
        return about


def _call(call_id: str, call_type: str, **fields: str) -> JsonObject:
    return {"id": call_id, "type": call_type, call_type: fields}


def _logprobs(channels: JsonObject) -> JsonObject:
    return {"content": [], **channels, "refusal": None}
