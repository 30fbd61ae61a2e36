"""Takes the engine's outputs for one choice, and hands the deltas to the choice's generation.

Outputs usually pass straight through. They wait in their receiver, and keep their order, for three reasons:
the sender has used up its time in this turn of the event loop, a finished value is being validated, or the
prompt's logprobs are being written.
"""

import asyncio
import contextvars
from collections import deque
from collections.abc import Callable, Coroutine, Hashable, Sequence
from typing import Any, Protocol, TypeAlias
from weakref import WeakKeyDictionary, WeakValueDictionary

from app import metrics
from app.engine.engine_request import AuxOutput, Ending
from app.errors import ApiError, internal_error
from app.generation.choice import Choice
from app.generation.delta import Block, Delta, Transcript
from app.generation.planning import Plan
from app.grammar.grammar_request import ToolUse
from app.logs import log_failure
from app.prompt.chat_messages import Tool
from app.work import current_sender, in_thread
from logprobs import Rows
from parsers import Kind, Parser, Start

_Output: TypeAlias = tuple[list[int], Rows | None, Ending | None]

# What one sender's slow steps may take of one turn of the event loop.
MAX_SECONDS_PER_TURN = 0.02
# A longer output, which only a front-end that has fallen behind gets, is read for calls in pieces.
_MAX_TOKENS_AT_ONCE = 64


class Owner(Protocol):
    """What a receiver needs of its generation."""

    closed: bool

    def sequence_id(self, number: int) -> str: ...

    def note_prefilled(self, choice: Choice) -> None: ...

    def end_sequence(self, number: int, *, finished: bool) -> None: ...

    def deliver(self, choice: Choice, deltas: list[Delta]) -> None: ...

    def fail(self, error: ApiError) -> None: ...

    def spawn(self, work: Coroutine[Any, Any, None], doing: str) -> None: ...


class TimeShare:
    """One sender's share of a turn of the event loop.

    One step of a parser is bounded, but hundreds of choices may take a slow one at the same moment. Once
    those have used up the share, the sender's further outputs wait for the next turn.
    """

    def __init__(self) -> None:
        self.is_spent = False
        # What goes on once there is time again.
        self.queue = deque[Callable[[], None]]()
        self._seconds = 0.0

    @classmethod
    def of_current_request(cls) -> "TimeShare":
        return _shares.setdefault((asyncio.get_running_loop(), current_sender()), cls())

    def spend(self, seconds: float) -> None:
        if not self._seconds:
            asyncio.get_running_loop().call_soon(self._renew)
        self._seconds += seconds
        self.is_spent = self._seconds > MAX_SECONDS_PER_TURN

    def _renew(self) -> None:
        self._seconds, self.is_spent = 0.0, False
        while self.queue and not self.is_spent:
            self.queue.popleft()()


_shares = WeakValueDictionary[tuple[asyncio.AbstractEventLoop, Hashable], TimeShare]()
# A generation validates one value at a time, so that it never takes more than one job's memory.
_validation_locks = WeakKeyDictionary[Owner, asyncio.Lock]()


class ChoiceReceiver:
    """The engine's `Receiver` for one choice. It is made in its request's context, which names the sender."""

    __slots__ = ("_choice", "_on_prefilled", "_owner", "_share", "_waiting", "sequence_id")
    _may_hold = False  # Saves a call of `_holds` for each token.

    def __init__(self, owner: Owner, choice: Choice) -> None:
        self.sequence_id = owner.sequence_id(choice.index)
        self._owner = owner
        self._choice = choice
        self._share = TimeShare.of_current_request()
        # None unless outputs have to wait.
        self._waiting: list[_Output] | None = None
        self._on_prefilled: Callable[[Rows | None], None] | None = None

    def begin(self, cached_tokens: int, prompt_rows: Rows | None) -> None:
        self._choice.cached_tokens = cached_tokens
        self._owner.note_prefilled(self._choice)
        if on_prefilled := self._on_prefilled:
            self._on_prefilled = None  # It refers to this receiver.
            on_prefilled(prompt_rows)

    def take_aux(self, aux: AuxOutput) -> None:
        assert self._choice.aux
        if not self._choice.finish_reason:
            self._choice.aux.add(aux)

    def advance(self, tokens: list[int], rows: Rows | None, ending: Ending | None) -> None:
        owner, choice = self._owner, self._choice
        # Outputs that were made to wait may come after the end.
        if owner.closed or choice.finish_reason:
            return
        if self._waiting is not None:
            self._waiting.append((tokens, rows, ending))
        elif choice.has_tools and self._share.is_spent:
            self._waiting = [(tokens, rows, ending)]
            self._share.queue.append(self._catch_up)
        elif choice.has_tools and len(tokens) > _MAX_TOKENS_AT_ONCE and rows is None:
            for start in range(0, len(tokens), _MAX_TOKENS_AT_ONCE):
                end = start + _MAX_TOKENS_AT_ONCE
                self.advance(tokens[start:end], None, ending if end >= len(tokens) else None)
        else:
            deltas = choice.advance(tokens, rows, ending)
            if choice.slow_seconds:
                self._share.spend(choice.slow_seconds)
                choice.slow_seconds = 0.0
            if choice.finish_reason:
                owner.end_sequence(choice.index, finished=True)
            if not (self._may_hold and self._holds(deltas)):
                owner.deliver(choice, deltas)

    def fail(self, error: ApiError) -> None:
        self._owner.fail(error)

    def output(self) -> list[int]:
        waiting = [token for tokens, _, _ in self._waiting or () for token in tokens]
        return self._choice.token_ids.tolist() + waiting

    def _catch_up(self) -> None:
        waiting, self._waiting = self._waiting or [], None
        try:
            for output in waiting:
                self.advance(*output)
        except Exception as failure:
            log_failure("reading a reply", failure)
            self.fail(internal_error())

    def _holds(self, deltas: list[Delta]) -> bool:
        """Whether a subclass has taken it upon itself to deliver this step."""
        return False


def hold_until_scored(receivers: Sequence[ChoiceReceiver], score: Callable[[Rows | None], None]) -> None:
    """Make the outputs for one prompt wait until `score` has run on its logprobs.

    Those come with the first output of the prompt's first sequence, and there can be very many, so they are
    written in a thread. A reply gives them before any token.
    """
    # The thread counts against the request's sender. The task that reads the engine belongs to no request.
    context, first = contextvars.copy_context(), receivers[0]

    async def score_and_release(rows: Rows | None) -> None:
        await in_thread(score, rows)
        for receiver in receivers:
            receiver._catch_up()

    for receiver in receivers:
        receiver._waiting = []
    first._on_prefilled = lambda rows: context.run(
        first._owner.spawn, score_and_release(rows), "scoring a prompt"
    )


class ValidatingReceiver(ChoiceReceiver):
    """Delivers the step that finishes a value only once that has been validated. Later steps wait for it."""

    __slots__ = ("_validation",)
    _may_hold = True

    def __init__(self, owner: Owner, choice: Choice, plan: Plan) -> None:
        super().__init__(owner, choice)
        self._validation = Validation(plan)

    def _holds(self, deltas: list[Delta]) -> bool:
        if values := self._validation.finished_values(deltas, self._choice):
            self._waiting = []
            self._owner.spawn(self._validate(values, deltas), "validating a value")
        return bool(values)

    async def _validate(self, values: list[Block], deltas: list[Delta]) -> None:
        """Validate `values`, and then deliver. Raises a 503 if the sandbox has no room to find out."""
        for value in values:
            async with _validation_locks.setdefault(self._owner, asyncio.Lock()):
                error = await self._validation.error_in(value, self._choice)
            if error:
                self._choice.schema_errors[value.call_index] = error
                self._choice.fails_strict_schema |= self._validation.is_strict(value)
        self._owner.deliver(self._choice, deltas)
        self._catch_up()


class Validation:
    """Validates the values of one choice that its grammar can't vouch for: the answer, and arguments."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        # Jobs start from the task that reads the engine, which belongs to no request.
        self._sender = current_sender()
        self._transcript = Transcript()
        self._passed = 0

    def finished_values(self, deltas: list[Delta], choice: Choice) -> list[Block]:
        """The values in doubt that this step finishes. A cut answer, or a call that can't be run, is none."""
        self._transcript.extend(deltas)
        blocks = self._transcript.blocks
        end = len(blocks)
        if blocks and (choice.is_cut or not choice.finish_reason) and not blocks[-1].is_runnable:
            end -= 1
        finished, self._passed = blocks[self._passed : end], end
        return [block for block in finished if self._is_in_doubt(block)]

    def is_strict(self, block: Block) -> bool:
        """Whether the client asked for a guarantee. A forced call is validated even if it did not."""
        return block.kind is not Kind.CALL or self._use.is_strict(self._tool(block))

    async def error_in(self, block: Block, choice: Choice) -> str | None:
        grammar_request, compiler = self._plan.grammar_request, self._plan.compiler
        assert grammar_request
        if block.kind is Kind.CALL:
            error = await compiler.arguments_error(self._tool(block), block.text, self._sender)
        else:
            assert grammar_request.format
            is_parsed = grammar_request.family == self._plan.family
            answer = block.text if is_parsed else await in_thread(self._answer_in, choice)
            error = await compiler.answer_error(grammar_request.format, answer, self._sender)
        if error:
            metrics.SCHEMA_ERRORS.labels("arguments" if block.kind is Kind.CALL else "answer").inc()
        return error

    def _answer_in(self, choice: Choice) -> str:
        """The answer alone, for a choice whose text is not parsed but may begin with reasoning."""
        plan = self._plan
        assert plan.grammar_request
        family = plan.grammar_request.family
        assert family.reasoning
        tail = family.reasoning.opener if plan.grammar_request.start is Start.OPEN else ""
        parser = Parser(family, plan.vocabulary, prompt_tail=tail, constrained=True)
        events = [event for token in choice.token_ids for event in parser.feed(token)]
        return "".join(event.text for event in (*events, *parser.finish(False)) if event.kind is Kind.CONTENT)

    @property
    def _use(self) -> ToolUse:
        assert self._plan.grammar_request and self._plan.grammar_request.use
        return self._plan.grammar_request.use

    def _tool(self, call: Block) -> Tool:
        return next(tool for tool in self._use.tools if tool.name == call.name)

    def _is_in_doubt(self, block: Block) -> bool:
        constraint = self._plan.constraint
        assert constraint
        if block.kind is Kind.CALL:
            return block.is_runnable and block.name in constraint.validated_tools
        return block.kind is Kind.CONTENT and constraint.validates_answer
