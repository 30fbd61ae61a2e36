"""Reads a chat reply, whole or streamed, into one form, and compares two greedy replies.

A GPU adds numbers in an order that depends on the batch, so logits differ a little between runs. Where the
two likeliest tokens are nearly tied, each run may take another one, and all that follows differs. That is no
fault. It is one if a run takes a token that the other run rated far below its own.
"""

from collections.abc import AsyncIterator
from dataclasses import dataclass

from msgspec import Struct, field

from app.check.http_client import Fault, SentRequest, decoded

# The logprob that the server writes for NaN and -inf.
NO_NUMBER = -9999.0


class LogprobEntry(Struct):
    """An entry of a reply's logprobs."""

    token: str
    logprob: float
    bytes: list[int]
    top_logprobs: list["LogprobEntry"] = []

    def is_same(self, other: "LogprobEntry") -> bool:
        return (self.token, self.bytes) == (other.token, other.bytes)


class SeenFunction(Struct):
    name: str = ""
    arguments: str = ""


class SeenCall(Struct):
    """A tool call, or the part of one that a chunk has."""

    index: int | None = None
    id: str = ""
    function: SeenFunction = field(default_factory=SeenFunction)
    outcome: str = "whole"


class _ReasoningCount(Struct):
    reasoning_tokens: int


class SeenUsage(Struct):
    prompt_tokens: int
    completion_tokens: int
    completion_tokens_details: _ReasoningCount


class _Texts(Struct):
    """A message or a delta."""

    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[SeenCall] | None = None


class _TokenLists(Struct):
    content: list[LogprobEntry] | None = None
    reasoning_content: list[LogprobEntry] | None = None


class _Part(Struct):
    """A member of `choices`, in a reply or in a chunk."""

    index: int
    message: _Texts | None = None
    delta: _Texts | None = None
    logprobs: _TokenLists | None = None
    finish_reason: str | None = None
    content_fallback: bool = False
    schema_error: str | None = None


class _ErrorEvent(Struct):
    message: str


class _Chunk(Struct):
    """A chunk of a stream. A whole reply is read as a stream of one chunk."""

    choices: list[_Part] = []
    usage: SeenUsage | None = None
    error: _ErrorEvent | None = None


class SeenChoice(Struct):
    """One choice, with its deltas joined."""

    content: str = ""
    reasoning: str = ""
    calls: list[SeenCall] = []
    # The entries of `logprobs.content` and `logprobs.reasoning_content`.
    tokens: list[LogprobEntry] = []
    reasoning_tokens: list[LogprobEntry] = []
    finish_reason: str | None = None
    content_fallback: bool = False
    schema_error: str | None = None

    @property
    def has_broken_call(self) -> bool:
        return any(call.outcome == "broken" for call in self.calls)

    @property
    def answer(self) -> str:
        """The content, unless it is only a line of the reasoning."""
        return "" if self.content_fallback else self.content


@dataclass
class SeenReply:
    """A finished chat reply, and the request that got it."""

    request: SentRequest
    choices: list[SeenChoice]
    usage: SeenUsage
    # The fields of `x-request-adjusted`.
    adjusted: dict[str, str]

    @property
    def choice(self) -> SeenChoice:
        return self.choices[0]

    @property
    def reasoning_tokens(self) -> int:
        return self.usage.completion_tokens_details.reasoning_tokens

    def fault(self, message: str) -> Fault:
        return Fault(message, self.request)


class ReplyReader:
    """Joins chunks into a `SeenReply`, and raises a `Fault` if they are not well formed."""

    def __init__(self, request: SentRequest) -> None:
        self._request = request
        self._choices: dict[int, SeenChoice] = {}
        self._usage: SeenUsage | None = None

    async def read_stream(self, frames: AsyncIterator[str]) -> None:
        async for frame in frames:
            if frame == "[DONE]":
                return
            self.read(frame)
        raise self._fault("The stream ended without [DONE].")

    def read(self, text: bytes | str) -> None:
        chunk = decoded(text, _Chunk, self._request)
        if chunk.error:
            raise self._fault(f"The reply ended in an error: {chunk.error.message}")
        self._usage = chunk.usage or self._usage
        for part in chunk.choices:
            self._add(self._choices.setdefault(part.index, SeenChoice()), part)

    def finish(self, adjusted_header: str) -> SeenReply:
        indices = sorted(self._choices)
        if not indices or indices != list(range(len(indices))):
            raise self._fault(f"The reply's choices have the indices {indices}.")
        if not all(choice.finish_reason for choice in self._choices.values()):
            raise self._fault("A choice has no finish_reason.")
        if self._usage is None:
            raise self._fault("The reply has no usage.")
        fields = (each.strip().partition("=") for each in adjusted_header.split(","))
        adjusted = {name: value for name, _, value in fields if name}
        return SeenReply(self._request, [self._choices[at] for at in indices], self._usage, adjusted)

    def _add(self, choice: SeenChoice, part: _Part) -> None:
        if choice.finish_reason:
            raise self._fault("A choice went on after its finish_reason.")
        texts = part.message or part.delta or _Texts()
        choice.content += texts.content or ""
        choice.reasoning += texts.reasoning_content or texts.reasoning or ""
        for call in texts.tool_calls or ():
            self._add_call(choice.calls, call)
        if part.logprobs:
            choice.tokens += part.logprobs.content or []
            choice.reasoning_tokens += part.logprobs.reasoning_content or []
        choice.finish_reason = part.finish_reason
        choice.content_fallback = part.content_fallback
        choice.schema_error = part.schema_error

    def _add_call(self, calls: list[SeenCall], call: SeenCall) -> None:
        if call.index is not None and 0 <= call.index < len(calls):
            calls[call.index].function.arguments += call.function.arguments
            calls[call.index].outcome = call.outcome
        elif call.index in (None, len(calls)) and call.id and call.function.name:
            calls.append(call)
        else:
            raise self._fault("A call began without its id, its name or the next index.")

    def _fault(self, message: str) -> Fault:
        return Fault(message, self._request)


# The fields with which a reply lists every token that the engine wrote.
EVERY_TOKEN = {"logprobs": True, "logprobs_scope": "all"}
# In logprob. Logits in bfloat16 move in steps of up to 0.25, and quantized experts add a few such steps.
_NEAR_TIE = 1.0


def diverge_at_near_tie(first: SeenReply, second: SeenReply) -> bool:
    """Whether two greedy replies diverge where two tokens are nearly tied.

    False if they have the same tokens as far as both go. Raises a `Fault` if they diverge at no tie.
    """
    for reply in (first, second):
        if len(reply.choice.tokens) != reply.usage.completion_tokens:
            counts = f"{len(reply.choice.tokens)} entries for {reply.usage.completion_tokens} tokens"
            raise reply.fault(f'With logprobs_scope "all", the reply has {counts}.')
    for at, (one, other) in enumerate(zip(first.choice.tokens, second.choice.tokens, strict=False)):
        if one.is_same(other):
            continue
        gap = max(_lead(one, other), _lead(other, one), abs(one.logprob - other.logprob))
        if gap > _NEAR_TIE:
            message = (
                f"Two greedy runs part at token {at + 1}, with {one.token!r} and {other.token!r}. "
                f"These are at least {gap:.2f} apart in logprob, which is more than rounding."
            )
            raise Fault(message, first.request, second.request)
        return True
    return False


def _lead(taken: LogprobEntry, rival: LogprobEntry) -> float:
    """How much likelier than `rival` the run that took `taken` found it, at least."""
    for alternative in taken.top_logprobs:
        if alternative.is_same(rival):
            return abs(taken.logprob - alternative.logprob)
    # A token that isn't listed is no likelier than the last that is.
    return taken.logprob - min((each.logprob for each in taken.top_logprobs), default=taken.logprob)
