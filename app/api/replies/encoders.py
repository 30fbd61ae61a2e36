"""What a protocol supplies to write a generation: typed events for a stream, or one value.

Nothing here knows how events travel. A socket frames them as server-sent events, and the store logs them.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from msgspec import Raw, Struct

from app.api.fields.history_builder import read_call
from app.api.replies.large_json import LongBase64, encode, json_pieces
from app.context.compaction import Compaction
from app.errors import ApiError
from app.generation.choice import Choice
from app.generation.delta import Block, Delta, EntryPlace, Transcript, adds_to, block_begun_by
from app.generation.exact_history import PastReply
from app.generation.generation import GenerationView
from app.json_types import JsonObject
from app.prompt import Message, Prompt
from logprobs import Entry
from parsers import Kind, Outcome

# msgspec copies a `Raw` into its output as it is. JSON never holds this byte, so no client can forge it.
HOLE = Raw(b"\0")


class StreamEvent(Struct, gc=False):
    """One event of a stream."""

    # Its type, in the protocols that name their events. Empty for a chunk of chat or text completions.
    name: str
    # An object that nothing changes any more or, from a `PrebuiltEvent`, the JSON of one.
    data: JsonObject | bytes

    def json(self) -> bytes:
        return self.data if isinstance(self.data, bytes) else encode(self.data)

    def json_pieces(self) -> Iterable[bytes]:
        """Its JSON in short pieces, for a stream whose encoder `has_long_events`."""
        return [self.data] if isinstance(self.data, bytes) else json_pieces(self.data)


class PrebuiltEvent:
    """Makes events that differ only in a value or two, without building and encoding the rest each time.

    Most of a token's event is the same as the last token's: ids, the model's name, the keys. So an encoder
    makes the event once in its ordinary way, with `HOLE` in place of each value that changes, and `fill`
    puts values into the holes. This saves 18% of a chat token's CPU time.
    """

    __slots__ = ("_name", "_pieces")

    def __init__(self, event: StreamEvent) -> None:
        self._name = event.name
        self._pieces = tuple(event.json().split(bytes(HOLE)))

    def fill(self, value: Any) -> StreamEvent:
        before, after = self._pieces
        return StreamEvent(self._name, b"".join((before, encode(value), after)))

    def fill_two(self, first: Any, second: Any) -> StreamEvent:
        """Fill an event with two holes, in the order in which they stand."""
        before, between, after = self._pieces
        return StreamEvent(self._name, b"".join((before, encode(first), between, encode(second), after)))


class Encoder(ABC):
    """Writes one generation in one protocol."""

    # Where `whole` looks for logprob entries.
    entry_place: EntryPlace = "in order"
    # Whether server-sent events end with `data: [DONE]`.
    ends_with_done = False

    def __init__(self, generation: GenerationView) -> None:
        self.generation = generation
        # The `id` that the client sees. Each protocol puts its prefix before it.
        self.reply_id = generation.id
        # Set once it has given, or is going to give, an event that is too long to be encoded at once.
        self.has_long_events = generation.task.sampling.has_wide_logprobs

    def first_events(self) -> list[StreamEvent]:
        """The events before the engine's first step."""
        return []

    @abstractmethod
    def step(self, choice: Choice, deltas: list[Delta]) -> list[StreamEvent]:
        """The events, if any, for one engine step of a choice. On its last, `choice.finish_reason` is set."""

    @abstractmethod
    def closing(self) -> list[StreamEvent]:
        """The events after every choice has finished."""

    @abstractmethod
    def failure(self, error: ApiError) -> list[StreamEvent]:
        """The events in place of whatever was still to come."""

    @abstractmethod
    def whole(self, transcripts: list[Transcript]) -> JsonObject:
        """The unstreamed reply. There is a transcript for each choice."""

    def write_scores(self, prompt: Prompt, entries: list[Entry | None]) -> Any:
        """A prompt's logprobs as the protocol gives them, for `Choice.prompt_scores`. It runs in a thread."""
        return entries

    def read_back(self, transcript: Transcript) -> PastReply:
        """A finished choice as the server will read it in a later history. It runs in a thread."""
        calls = [read_call(call.call_id, call.name, self.past_arguments(call)) for call in transcript.calls]
        return PastReply(
            Message("assistant", transcript.text(Kind.CONTENT), transcript.text(Kind.REASONING), calls)
        )

    def past_arguments(self, call: Block) -> Any:
        """The arguments that a client has of a call, as JSON or as its text."""
        return call.text


class BlockEncoder(Encoder):
    """Cuts the deltas of a single choice into the blocks that `Transcript` would fold them into."""

    entry_place: EntryPlace = "by block"

    def __init__(self, generation: GenerationView) -> None:
        super().__init__(generation)
        self.begun = False
        # Until it has been written. It comes before the first block.
        self._compaction = generation.compaction
        # The latest block. A call stays here after its outcome has closed it.
        self._block: Block | None = None
        self._is_open = False

    @property
    def choice(self) -> Choice:
        return self.generation.choices[0]

    @abstractmethod
    def opening(self) -> list[StreamEvent]:
        """The events before the first block."""

    @abstractmethod
    def compacting(self) -> list[StreamEvent]:
        """The events that show, now and then, that the model is still writing a summary."""

    @abstractmethod
    def compacted(self, compaction: Compaction) -> list[StreamEvent]:
        """The events that give the finished summary."""

    @abstractmethod
    def open_block(self, block: Block) -> list[StreamEvent]:
        """The events that begin `block`, which has no text yet."""

    @abstractmethod
    def grow_block(self, text: str, entries: list[Entry] | None) -> list[StreamEvent]:
        """The events that add `text` to the open block. It runs for every token."""

    @abstractmethod
    def close_block(self, *, is_last: bool) -> list[StreamEvent]:
        """The events that end the open block. `is_last` says that the choice's end has closed it."""

    def marks(self, block: Block) -> dict[str, str]:
        """The keys that a finished block carries if it isn't whole, or doesn't fit its schema."""
        keys = outcome_mark(block.outcome)
        if error := self.choice.schema_error_in(block):
            keys["schema_error"] = error
        return keys

    def loop_marks(self) -> dict[str, bool]:
        """The keys that a finished reply carries if its reasoning looped, or if a repetition ended it."""
        marks = {
            "reasoning_loop": self.choice.reasoning_loop,
            "repetition_detected": self.choice.finish_reason == "repetition",
        }
        return {key: True for key, holds in marks.items() if holds}

    @cached_property
    def token_fields(self) -> JsonObject:
        """The keys that a finished reply has for a trainer. They leave out the tokens of a summary."""
        choice, compaction = self.choice, self.generation.compaction
        fields: JsonObject = {}
        if self.generation.task.returns_token_ids:
            # If only a summary is asked for, the choice's prompt is an outline that the model never read.
            is_prompted = not compaction or compaction.answers
            fields = {
                "prompt_token_ids": choice.prompt.tokens if is_prompted else [],
                "token_ids": choice.token_ids,
                "token_logprobs": choice.token_logprobs,
            }
        fields |= trainer_keys(choice)
        # The client and the store both get them, so they are encoded once.
        return {name: Raw(encode(values)) for name, values in fields.items()}

    def step(self, choice: Choice, deltas: list[Delta]) -> list[StreamEvent]:
        events: list[StreamEvent] = []
        if not self.begun:
            self.begun = True
            events += self.opening()
        if self._compaction:
            if not self._compaction.result:
                return events + self.compacting()
            events += self.compacted(self._compaction.result)
            self._compaction = None
        for delta in deltas:
            if block := block_begun_by(delta, self._block):
                events += self._close(is_last=False)
                self._block, self._is_open = block, True
                events += self.open_block(block)
            if self._block and self._is_open and adds_to(delta, self._block):
                events += self.grow_block(delta.text, delta.entries)
                if delta.outcome:
                    self._block.outcome = delta.outcome
                    events += self._close(is_last=False)
        if choice.finish_reason:
            events += self._close(is_last=True)
        return events

    def _close(self, *, is_last: bool) -> list[StreamEvent]:
        was_open, self._is_open = self._is_open, False
        return self.close_block(is_last=is_last) if was_open else []


def trainer_keys(choice: Choice) -> JsonObject:
    """The routed experts, weight versions and forced positions of a finished choice, if it has them."""
    keys: JsonObject = {}
    if log := choice.aux:
        if experts := log.experts_file(len(choice.token_ids)):
            keys["routed_experts"] = LongBase64(experts)
        if log.request.versions:
            keys["weight_versions"] = log.version_spans(len(choice.token_ids))
    if choice.forced_positions is not None:
        keys["forced_token_positions"] = choice.forced_positions
    return keys


def outcome_mark(outcome: Outcome | None) -> dict[str, str]:
    """The key that a call carries in every protocol, unless it is whole."""
    return {} if outcome is None or outcome is Outcome.WHOLE else {"outcome": outcome.value}
