"""Runs grammars inside the engine, as a backend beside vLLM's own.

vLLM's llguidance backend can't tell a marker's token from its text, knows only one stop token, logs a
client's grammar, and lets one slow grammar hold up every step.

A step waits for all its masks, so their time is bounded in three ways:

- A request fails if one of its sequences overspends, or if all of them together do so in one step.
- `Pacer` lets slow sequences take turns, so that a step has only a few of them.
- A request's choices share one compiled grammar. Nothing is kept from one request for another.
"""

import threading
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import thread_time
from typing import Any
from weakref import WeakValueDictionary

from vllm.config import VllmConfig
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request
from vllm.v1.structured_output.backend_types import StructuredOutputBackend, StructuredOutputGrammar

from app.engine.constraints import BACKEND, GAVE_UP, Grammar, SentGrammar
from app.engine.grammar_matcher import Matcher, MatcherVocabulary
from parsers import Vocabulary

# Seconds of CPU that a sequence's masks may take in a burst, and on average for each token.
BURST_SECONDS = 0.5
SECONDS_PER_TOKEN = 0.02
# In one step a request's choices may take `BURST_SECONDS` among them, and this much for each mask.
PER_MASK_IN_A_STEP = 0.003
# What `Pacer` plans for in one step: for a request's masks, and for all masks of more than `SLOW_MASK`.
PLANNED_PER_STEP = 0.04
SLOW_MASK = 0.003
# Below this a sequence is never made to wait. Nearly all masks of JSON are.
_FAST_MASK = 0.0005
# The part of a sequence's expected time that outlasts a step with quicker masks.
_DECAY = 0.8
# A compile can't be interrupted, but it frees the GIL. With this many threads none waits for another.
_COMPILING_THREADS = 32
_STACK_BYTES = 2**24


class Pacer:
    """Makes sequences with slow masks skip steps, by turns. They lose little, as masks set their pace."""

    def __init__(self) -> None:
        self.step = 0
        # Whether a running sequence may be slow. While none is, a step costs nothing more.
        self.is_needed = False

    def requests_to_skip(self, running: Iterable[Request]) -> list[Request]:
        """Begin a step, and give those of the scheduler's requests that it is to leave out."""
        self.step += 1
        if not self.is_needed:
            return []
        slow = [(grammar, each) for each in running if (grammar := _grammar_of(each)) and grammar.is_paced]
        self.is_needed = bool(slow)
        planned = defaultdict[object, float](float)
        skipped = []
        for grammar, request in sorted(slow, key=lambda pair: pair[0].last_step):
            accounts = [grammar.shared, self] if grammar.expected > SLOW_MASK else [grammar.shared]
            if any(planned[account] >= PLANNED_PER_STEP for account in accounts):
                skipped.append(request)
                continue
            for account in accounts:
                planned[account] += grammar.expected
        return skipped


class SharedGrammar:
    """What the choices of one request have in common: the compiled grammar, and their time in this step."""

    def __init__(self, compile_matcher: Callable[[], Matcher], pacer: Pacer) -> None:
        self.pacer = pacer
        self.has_given_up = False
        self.first_mask_seconds = 0.0
        self._compile = compile_matcher
        self._lock = threading.Lock()
        self._first: Matcher | None = None
        self.lexers = 0
        self._step = -1
        self._credit = BURST_SECONDS

    def new_matcher(self, full_lexer: int = 0) -> tuple[Matcher, int]:
        """A matcher at the grammar's start, and the number of its lexer, which is later than `full_lexer`."""
        with self._lock:
            if self._first is None or self.lexers == full_lexer:
                self._first = self._compile()
                self.lexers += 1
                started = thread_time()
                self._first.mask()  # llguidance keeps it, so that it takes no time in a step.
                self.first_mask_seconds = thread_time() - started
            return self._first.copy(), self.lexers

    def spend(self, seconds: float) -> None:
        """Count a mask's time towards the request's limit for one step."""
        if self._step != self.pacer.step:
            self._step, self._credit = self.pacer.step, BURST_SECONDS
        self._credit += PER_MASK_IN_A_STEP - seconds
        if self._credit < 0:
            self.has_given_up = True


class MeteredGrammar(StructuredOutputGrammar):
    """One sequence's place in its grammar, with a limit on the time of its masks.

    Once that is overspent it rejects the next token, which fails this request alone, and tells
    `on_giving_up` the request's id.
    """

    def __init__(self, shared: SharedGrammar, on_giving_up: Callable[[str], None]) -> None:
        self.shared = shared
        self._on_giving_up = on_giving_up
        self._matcher, self._lexer = shared.new_matcher()
        self._taken = array("i")
        self._credit = BURST_SECONDS
        # The last step in which it had a mask, and the seconds that it is expected to take in its next.
        self.last_step = -1
        self.expected = shared.first_mask_seconds
        self._spent_in_step = 0.0

    @property
    def has_given_up(self) -> bool:
        return self.shared.has_given_up or bool(self._matcher.error)

    @property
    def is_paced(self) -> bool:
        return self.expected > _FAST_MASK and not self.shared.has_given_up

    def fill_bitmask(self, bitmask: Any, batch_index: int) -> None:
        row = bitmask.numpy()[batch_index]
        if self.shared.has_given_up:
            row[:] = -1  # Whichever token is drawn will be rejected.
            return
        started = thread_time()
        mask = self._matcher.mask()
        if self._renew_if_full():
            mask = self._matcher.mask()
        # The logits may be wider or narrower than the vocabulary.
        row[: len(mask)] = mask[: len(row)]
        row[len(mask) :] = 0
        seconds = thread_time() - started
        self._credit = min(self._credit + SECONDS_PER_TOKEN, BURST_SECONDS)
        self._spend(seconds)
        self.shared.spend(seconds)
        if seconds > SLOW_MASK and self._matcher.error:  # The other choices are about to find the same.
            self.shared.has_given_up = True

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        if self._matcher.has_ended:
            return True
        accepted = False
        if not self.shared.has_given_up:
            started = thread_time()
            accepted = self._advance(tokens)
            self._spend(thread_time() - started)
        if not accepted and self.has_given_up:
            self._on_giving_up(request_id)
        return accepted

    def _advance(self, tokens: list[int]) -> bool:
        accepted = self._matcher.advance(tokens) or (self._renew_if_full() and self._matcher.advance(tokens))
        if accepted:
            self._taken.extend(tokens)
        return accepted

    def _renew_if_full(self) -> bool:
        """Move to a new lexer if this one is full. Nearly all its states were only tried, for some mask."""
        # Once one choice has moved, all follow, so that the old lexer is freed.
        if self._lexer == self.shared.lexers and not self._matcher.is_full:
            return False
        self._matcher, self._lexer = self.shared.new_matcher(self._lexer)
        if not all(self._matcher.advance([token]) for token in self._taken):
            self.shared.has_given_up = True
        return not self.shared.has_given_up

    def _spend(self, seconds: float) -> None:
        self._credit -= seconds
        if self._credit < 0:
            self.shared.has_given_up = True
        pacer = self.shared.pacer
        if self.last_step != pacer.step:
            self.last_step, self._spent_in_step = pacer.step, 0.0
            self.expected *= _DECAY
        self._spent_in_step += seconds
        self.expected = max(self.expected, self._spent_in_step)
        if self.expected > _FAST_MASK:
            pacer.is_needed = True

    def catch_up(self, output: Iterable[int]) -> None:
        """Advance over the output of a resumed sequence. Its time was counted when it was written."""
        for token in output:  # llguidance's limits are for one call.
            if not self._matcher.has_ended and not self._advance([token]):
                raise ValueError("The grammar could not be followed to where the reply had come.")

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        return tokens[: self._matcher.count_valid(tokens)]

    def rollback(self, num_tokens: int) -> None:
        del self._taken[len(self._taken) - num_tokens :]
        self._matcher.rollback(num_tokens)

    def is_terminated(self) -> bool:
        return self._matcher.has_ended

    def reset(self) -> None:
        del self._taken[:]
        self._matcher.reset()


class Backend(StructuredOutputBackend):
    """The structured-output backend under the name `BACKEND`."""

    def __init__(
        self, config: VllmConfig, tokenizer: Any, pacer: Pacer, on_giving_up: Callable[[str], None]
    ) -> None:
        super().__init__(config, tokenizer, config.model_config.get_vocab_size())
        self.vocabulary = Vocabulary.from_tokenizer(tokenizer)
        self._tokens = MatcherVocabulary(self.vocabulary)
        self._pacer = pacer
        self._on_giving_up = on_giving_up
        # By the grammar and the id of its request.
        self._shared = WeakValueDictionary[tuple[Grammar, str], SharedGrammar]()
        self._lock = threading.Lock()

    def compile_grammar(
        self, request_type: object, grammar_spec: str, stop_token_ids: set[int] | None = None
    ) -> MeteredGrammar:
        """Make a sequence's grammar, in a thread of its own. A front-end has tried it in its sandbox."""
        sent = SentGrammar.loads(grammar_spec)
        stops = stop_token_ids or {self.tokenizer.eos_token_id}
        new = SharedGrammar(partial(Matcher, self._tokens, sent.grammar, stops), self._pacer)
        with self._lock:
            shared = self._shared.setdefault((sent.grammar, sent.generation_id), new)
        grammar = MeteredGrammar(shared, self._on_giving_up)
        grammar.catch_up(sent.output)
        return grammar

    def destroy(self) -> None:
        """It holds nothing but memory."""


def install(scheduler: Scheduler) -> Pacer:
    """Add the backend before the engine's first step, since building it would pause every stream.

    Returns the pacer, which says which requests skip a step.
    """
    pacer, config, manager = Pacer(), scheduler.vllm_config, scheduler.structured_output_manager
    if config.model_config.runner_type == "pooling":
        return pacer

    def note_giving_up(request_id: str) -> None:
        scheduler.requests[request_id].stop_reason = GAVE_UP

    manager.backends[BACKEND] = Backend(config, manager.tokenizer, pacer, note_giving_up)
    # llguidance compiles by recursion, and a thread's stack may be small by default.
    threading.stack_size(_STACK_BYTES)
    manager.executor = ThreadPoolExecutor(_COMPILING_THREADS)
    return pacer


def _grammar_of(request: Request) -> MeteredGrammar | None:
    structured = request.structured_output_request
    return structured.grammar if structured and isinstance(structured.grammar, MeteredGrammar) else None
