"""The constraints on a request's output, in the form in which they travel to the engine.

There are two: a grammar, which `plugins/grammar_backend.py` enforces in the engine core, and a limit on
thinking, which `plugins/logits/thinking_budgets.py` enforces in the workers. Reasoning that loops gets such
a limit from `plugins/loop_watch.py`.
"""

import base64
import zlib
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, NamedTuple, Self

import msgspec

from app.engine import patches
from app.engine.token_cycles import LoopFinder
from app.errors import ApiError, StartupError
from parsers import Vocabulary
from parsers.introspection import Place, ReasoningAutomaton

if TYPE_CHECKING:
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.sampling_params import SamplingParams
    from vllm.v1.engine import EngineCoreRequest

    from app.engine.sampling_options import Sampling

# The name under which the engine knows our grammar backend.
BACKEND = "prefrontal"
# The `stop_reason` of a sequence whose grammar could not be followed any further.
GAVE_UP = "grammar"
# Names the thinking limit in a sequence's `extra_args`.
LIMIT_KEY = "prefrontal_thinking"
# Asks there for the sequence to be watched for loops.
LOOP_KEY = "prefrontal_loops"
# How many tokens past its limit reasoning may go while a marker is under way. The head of a call is shorter.
GRACE = 64
# A number of tokens that no output reaches.
UNLIMITED = 2**31

_RESTRICTING_FIELDS = ("allowed_token_ids", "bad_words", "stop_token_ids")


@dataclass(frozen=True)
class Grammar:
    """Rules in llguidance's Lark for the whole output, reasoning included.

    An id-only token matches only where a rule gives its id, never as text. The `markers` are id-only, and
    with `special_by_id` all special tokens are. `param` is the field of the request that an error names.
    """

    rules: str
    markers: tuple[int, ...] = ()
    special_by_id: bool = True
    param: str = "response_format"

    def too_costly(self) -> ApiError:
        message = f"The grammar for {self.param} is too ambiguous or complex to follow, or led to a dead end."
        return ApiError(message, param=self.param)

    def conflict(self, fields: list[str]) -> ApiError:
        message = f"With this {' and '.join(fields)}, no token is left that {self.param} allows."
        return ApiError(message, param=fields[0])


class SentGrammar(msgspec.Struct):
    """A sequence's grammar as the engine is sent it, in the one string that vLLM has for a grammar."""

    grammar: Grammar
    # The choices of one generation share a compiled grammar, and no others do.
    generation_id: str
    # The tokens that a resumed sequence has written already.
    output: Sequence[int]

    def dumps(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def loads(cls, text: str) -> Self:
        return msgspec.json.decode(text, type=cls)


@dataclass(frozen=True)
class Restrictions:
    """The sampling fields that limit a request's tokens besides its grammar, as the engine applies them."""

    allowed: list[int] | None
    bad_words: list[list[int]]
    stops: frozenset[int]
    max_tokens: int

    @classmethod
    def of(cls, request: "EngineCoreRequest") -> Self:
        params = request.sampling_params
        assert params and params.max_tokens is not None
        bad_words, stops = params.bad_words_token_ids or [], frozenset(params.all_stop_token_ids)
        return cls(params.allowed_token_ids, bad_words, stops, params.max_tokens)


def banned_after(output: Sequence[int], bad_words: Iterable[Sequence[int]]) -> list[int]:
    """The tokens that can't follow `output`, because each would complete a bad word."""
    return [last for *head, last in bad_words if not head or list(output[-len(head) :]) == head]


def restricting_fields(sampling: "Sampling") -> list[str]:
    """The fields of a request that may take away the only tokens that its grammar allows."""
    return [name for name in _RESTRICTING_FIELDS if getattr(sampling, name)]


def install_grammar_backend(args: "AsyncEngineArgs") -> None:
    """Have the engine load our grammar backend. Call it before its configuration is made from `args`."""
    backend = args.structured_outputs_config.backend
    # All of these mean ours: it reads xgrammar's dialects, and runs them on llguidance.
    if backend not in ("auto", "xgrammar", "guidance"):
        raise StartupError(f"Structured output takes the auto, xgrammar or guidance backend, not {backend}.")
    # This makes the engine core import a module, on any node. VLLM_PLUGINS could turn a plug-in off.
    args.reasoning_parser_plugin = "app.engine.plugins.engine_core"


def constrain(request: "EngineCoreRequest", grammar: Grammar, output: Sequence[int]) -> None:
    """Attach the grammar to vLLM's request for a sequence that has written `output` so far.

    Call it after vLLM has checked the request, or vLLM would compile the grammar with its own backend.
    """
    generation_id, _, _choice = request.request_id.rpartition("-")
    assert request.sampling_params
    patches.set_grammar(request.sampling_params, SentGrammar(grammar, generation_id, output).dumps(), BACKEND)
    # A reasoning parser that vLLM picks by itself, as for gpt-oss, would hold the grammar back.
    request.reasoning_ended = True


class ReasoningFormat(msgspec.Struct, frozen=True):
    """All that a worker needs to know of a family: where its reasoning ends, and how to end it."""

    automaton: ReasoningAutomaton
    # Forced before the closer, and counted within both limits.
    lead_in: list[int]
    closer: list[int]

    def pack(self) -> str:
        """The format as text. Each limited request carries it, and a worker unpacks it only once."""
        return base64.b64encode(zlib.compress(msgspec.msgpack.encode(self), level=9)).decode()

    @staticmethod
    @cache
    def unpack(packed: str) -> "ReasoningFormat":
        return msgspec.msgpack.decode(zlib.decompress(base64.b64decode(packed)), type=ReasoningFormat)


class WatchedReasoning(NamedTuple):
    """Reasoning that is to be closed if it loops, as it stands in a request's `extra_args`."""

    packed_format: str
    starts_open: bool
    # The tokens from where a loop is found to where the ending is due. No step has more drafts.
    delay: int

    def has_ended(self, output: Sequence[int], vocabulary: Vocabulary) -> bool:
        """Whether the output has left its reasoning for good, or has none."""
        automaton = ReasoningFormat.unpack(self.packed_format).automaton
        return automaton.after(automaton.start(self.starts_open), output, vocabulary) == automaton.ended

    def was_closed(self, output: "array[int]", vocabulary: Vocabulary) -> bool:
        """Whether a finished output has a loop, and then the ending just where the engine forces it."""
        found_at = LoopFinder().read(memoryview(output))
        if found_at is None:
            return False
        form, due = ReasoningFormat.unpack(self.packed_format), found_at + self.delay
        automaton, ending = form.automaton, [*form.lead_in, *form.closer]
        state = automaton.after(automaton.start(self.starts_open), output[:due], vocabulary)
        for at in range(due, len(output)):
            if state == automaton.ended:
                break
            place = automaton.places[state]
            if place is Place.REASONING or (place is Place.UNDECIDED and at >= due + GRACE):
                return list(output[at : at + len(ending)]) == ending
            state = automaton.after(state, [output[at]], vocabulary)
        return False


@dataclass(frozen=True)
class ThinkingLimit:
    """When a request's reasoning must close, and the tokens that close it."""

    packed_format: str
    opener: Sequence[int]
    lead_in: Sequence[int]
    closer: Sequence[int]
    starts_open: bool = False
    # The maximum number of tokens between the markers.
    budget: int | None = None
    # The latest position in the output, from 0, at which the closer may begin.
    close_by: int | None = None
    # `WatchedReasoning.delay`. With None, loops are left alone.
    loop_delay: int | None = None

    @property
    def watched(self) -> WatchedReasoning | None:
        if self.loop_delay is None:
            return None
        return WatchedReasoning(self.packed_format, self.starts_open, self.loop_delay)

    def for_workers(self) -> "WorkerLimit | None":
        """The limit that holds from the start, if any. The lead-in is left out if it doesn't fit."""
        if self.budget is None and self.close_by is None:
            return None
        budget, close_by = _clamped(self.budget), _clamped(self.close_by)
        lead_in = self.lead_in
        if min(budget, close_by) < len(lead_in):
            lead_in = ()
        return WorkerLimit(
            packed_format=self.packed_format,
            first_token=[*lead_in, *self.closer][0],
            starts_open=self.starts_open,
            budget=budget - len(lead_in),
            close_by=close_by - len(lead_in),
        )


class WorkerLimit(NamedTuple):
    """A limit as it stands in a request's `extra_args`. Both numbers say when `first_token` is due."""

    packed_format: str
    first_token: int
    starts_open: bool
    budget: int
    close_by: int


def limit_thinking(params: "SamplingParams", limit: ThinkingLimit) -> None:
    """Add the limit to a sequence's parameters."""
    if watched := limit.watched:
        params.extra_args = {**(params.extra_args or {}), LOOP_KEY: list(watched)}
    if sent := limit.for_workers():
        params.extra_args = {**(params.extra_args or {}), LIMIT_KEY: list(sent)}


def close_reasoning_at(params: "SamplingParams", reasoning: WatchedReasoning, due: int) -> None:
    """Make the ending due at this position of the output, unless the sequence's own limit comes sooner."""
    extra_args = params.extra_args or {}
    if LIMIT_KEY in extra_args:
        limit = WorkerLimit(*extra_args[LIMIT_KEY])
    else:
        form = ReasoningFormat.unpack(reasoning.packed_format)
        first_token = [*form.lead_in, *form.closer][0]
        limit = WorkerLimit(reasoning.packed_format, first_token, reasoning.starts_open, UNLIMITED, UNLIMITED)
    params.extra_args = {**extra_args, LIMIT_KEY: list(limit._replace(close_by=min(limit.close_by, due)))}


def _clamped(tokens: int | None) -> int:
    if tokens is None:
        return UNLIMITED
    return min(max(tokens, 0), UNLIMITED)
