"""Makes the limit on thinking that the engine enforces, from the family that will parse the output."""

from collections.abc import Callable
from dataclasses import replace

from app.engine.thinking_limit import ReasoningFormat, ThinkingLimit
from parsers import Family, Start, Vocabulary
from parsers.introspection import reasoning_automaton


class ThinkingLimits:
    def __init__(self, vocabulary: Vocabulary, encode: Callable[[str], list[int]]) -> None:
        self._vocabulary = vocabulary
        self._encode = encode
        self._unlimited: dict[tuple[Family, bool], ThinkingLimit] = {}

    def prepare(self, family: Family) -> None:
        """Do now what the family's first limited requests would otherwise wait for."""
        if family.reasoning:
            for has_tools in (False, True):
                self._without_numbers(family, has_tools=has_tools)

    def limit(
        self, family: Family, start: Start, *, has_tools: bool, budget: int | None, answer_at: int | None
    ) -> ThinkingLimit | None:
        """`answer_at` is the position in the output by which the answer must have begun."""
        if family.reasoning is None or start is Start.CLOSED or (budget is None and answer_at is None):
            return None
        limit = self._without_numbers(family, has_tools=has_tools)
        close_by = None if answer_at is None else answer_at - len(limit.closer)
        return replace(limit, starts_open=start is Start.OPEN, budget=budget, close_by=close_by)

    def _without_numbers(self, family: Family, *, has_tools: bool) -> ThinkingLimit:
        if (family, has_tools) not in self._unlimited:
            assert family.reasoning
            opener, closer = self._encode(family.reasoning.opener), self._encode(family.reasoning.closer)
            # Cut off in the middle of a line, SmolLM3 invents a user's turn. After a newline it answers.
            lead_in = self._encode("\n")[-1:]
            automaton = reasoning_automaton(family, self._vocabulary, calls=has_tools)
            packed = ReasoningFormat(automaton, lead_in, closer).pack()
            self._unlimited[family, has_tools] = ThinkingLimit(packed, opener, lead_in, closer)
        return self._unlimited[family, has_tools]
