"""Runs grammars inside the engine, in place of vLLM's xgrammar backend. The engine imports it at start-up.

vLLM's backend either lets special tokens pass as text or can't match them at all, and it lets one slow
grammar hold up every step.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from time import thread_time
from typing import Any

import vllm.envs
import vllm.v1.structured_output
import xgrammar
from vllm.logger import init_logger
from vllm.v1.structured_output.backend_types import StructuredOutputBackend
from vllm.v1.structured_output.backend_xgrammar import XgrammarGrammar

from app.engine.grammar import SEAL, Grammar
from parsers import Vocabulary

logger = init_logger("vllm.prefrontal")

# Seconds of CPU that a request's masks may take at a stretch, and on average for each token.
BURST = 2.0
PER_TOKEN = 0.02


def compiler_for(
    vocabulary: Vocabulary, size: int, markers: tuple[int, ...], seals_special: bool
) -> xgrammar.GrammarCompiler:
    """A compiler that gives tokens the bytes that the parser will read. `size` is the width of the logits."""
    sealed = {*markers, *(vocabulary.special if seals_special else ())}
    pieces = [SEAL if token in sealed else piece for token, piece in enumerate(vocabulary.pieces[:size])]
    # Each matcher is given its request's stop tokens.
    tokens = xgrammar.TokenizerInfo(pieces, vocab_size=size, stop_token_ids=[])
    return xgrammar.GrammarCompiler(tokens, cache_limit_bytes=vllm.envs.VLLM_XGRAMMAR_CACHE_MB << 20)


@dataclass
class MeteredGrammar(XgrammarGrammar):
    """Rejects the next token once it has overspent its time, which fails this request alone."""

    credit: float = BURST

    def fill_bitmask(self, bitmask: Any, idx: int) -> None:
        started = thread_time()
        super().fill_bitmask(bitmask, idx)
        self.credit = min(self.credit + PER_TOKEN, BURST) - (thread_time() - started)

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        if self.credit < 0:
            logger.warning("The grammar of request %s is too slow to follow.", request_id)
            return False
        started = thread_time()
        accepted = super().accept_tokens(request_id, tokens)
        self.credit -= thread_time() - started
        return accepted


class Backend(StructuredOutputBackend):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._compiler = lru_cache(maxsize=8)(self._new_compiler)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary.from_tokenizer(self.tokenizer)

    def _new_compiler(self, markers: tuple[int, ...], seals_special: bool) -> xgrammar.GrammarCompiler:
        return compiler_for(self._vocabulary, self.vocab_size, markers, seals_special)

    def compile_grammar(
        self, request_type: Any, grammar_spec: str, stop_token_ids: set[int] | None = None
    ) -> MeteredGrammar:
        """Runs in a thread of its own, where an exception fails only the request."""
        grammar = Grammar.loads(grammar_spec)
        compiled = self._compiler(grammar.markers, grammar.seals_special).compile_grammar(grammar.rules)
        stops = sorted(stop_token_ids or {self.tokenizer.eos_token_id})
        matcher = xgrammar.GrammarMatcher(compiled, override_stop_tokens=stops)
        return MeteredGrammar(self.vocab_size, matcher, compiled)

    def destroy(self) -> None:
        self._compiler.cache_clear()


vllm.v1.structured_output.XgrammarBackend = Backend
