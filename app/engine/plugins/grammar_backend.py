"""Runs grammars inside the engine, as a backend beside vLLM's own.

vLLM's llguidance backend can't tell a marker's token from its text, knows only one stop token, logs a
client's grammar, and lets one slow grammar hold up every step.
"""

import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from time import thread_time
from typing import Any

from vllm.v1.structured_output.backend_types import StructuredOutputBackend, StructuredOutputGrammar

from app.engine import patches
from app.engine.grammar import BACKEND, GAVE_UP, Grammar
from app.engine.grammar_matcher import Matcher, Tokens
from parsers import Vocabulary

# Seconds of CPU that a request's masks may take at a stretch, and on average for each token.
BURST = 0.5
PER_TOKEN = 0.02
# A compile can't be interrupted, but it frees the GIL. With this many threads none waits for another.
_COMPILING_THREADS = 32
_STACK_BYTES = 2**24


class MeteredGrammar(StructuredOutputGrammar):
    """Rejects the next token once it has overspent its time, which fails this request alone."""

    def __init__(self, matcher: Matcher) -> None:
        self._matcher = matcher
        self._credit = BURST

    @property
    def has_given_up(self) -> bool:
        return self._credit < 0 or bool(self._matcher.error)

    def fill_bitmask(self, bitmask: Any, batch_index: int) -> None:
        started = thread_time()
        row, mask = bitmask.numpy()[batch_index], self._matcher.mask()
        # The logits may be wider or narrower than the vocabulary.
        row[: len(mask)] = mask[: len(row)]
        row[len(mask) :] = 0
        self._credit = min(self._credit + PER_TOKEN, BURST) - (thread_time() - started)

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        if self._matcher.has_ended:
            return True
        if self._credit < 0:
            return False
        started = thread_time()
        accepted = self._matcher.advance(tokens)
        self._credit -= thread_time() - started
        return accepted

    def catch_up(self, output: Iterable[int]) -> None:
        """Take the output of a resumed sequence. It paid for these tokens as it wrote them."""
        for token in output:  # llguidance's limits are for one call.
            if not self._matcher.has_ended and not self._matcher.advance([token]):
                raise ValueError("The grammar could not be followed to where the reply had come.")

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        return tokens[: self._matcher.count_valid(tokens)]

    def rollback(self, num_tokens: int) -> None:
        self._matcher.rollback(num_tokens)

    def is_terminated(self) -> bool:
        return self._matcher.has_ended

    def reset(self) -> None:
        self._matcher.reset()


class Backend(StructuredOutputBackend):
    def __init__(self, config: Any, tokenizer: Any) -> None:
        super().__init__(config, tokenizer, config.model_config.get_vocab_size())
        self._tokens = Tokens(Vocabulary.from_tokenizer(tokenizer))

    def compile_grammar(
        self, request_type: Any, grammar_spec: str, stop_token_ids: set[int] | None = None
    ) -> MeteredGrammar:
        """Runs in a thread of its own. A front-end has tried the grammar in its sandbox."""
        stops = stop_token_ids or {self.tokenizer.eos_token_id}
        return MeteredGrammar(Matcher(self._tokens, Grammar.loads(grammar_spec), stops))

    def destroy(self) -> None:
        """It holds nothing but memory."""


def install(manager: Any) -> None:
    """Runs before the engine's first step, since building the backend would pause every stream."""
    if manager.vllm_config.model_config.runner_type == "pooling":
        return
    manager.backends[BACKEND] = Backend(manager.vllm_config, manager.tokenizer)
    # llguidance compiles by recursion, and a thread's stack may be small by default.
    threading.stack_size(_STACK_BYTES)
    manager.executor = ThreadPoolExecutor(_COMPILING_THREADS)
    accept_tokens = manager.accept_tokens

    def accept_or_explain(request: Any, tokens: list[int]) -> bool:
        if accept_tokens(request, tokens):
            return True
        if getattr(request.structured_output_request.grammar, "has_given_up", False):
            request.stop_reason = GAVE_UP
        return False

    manager.accept_tokens = accept_or_explain
    patches.on_compiled_grammar(manager, _catch_up)


def _catch_up(request: Any, grammar: Any) -> None:
    if request.num_output_tokens:
        grammar.catch_up(request.output_token_ids)
