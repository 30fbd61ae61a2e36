"""Builds the grammar of a request's whole output, and checks values against it. This runs in the sandbox."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from time import process_time

import numpy as np

from app.engine.constraints import Grammar, Restrictions, banned_after
from app.engine.grammar_matcher import Matcher, MatcherVocabulary, mask_of
from app.errors import ApiError
from app.grammar.answer_rules import AnswerRules, decoded
from app.grammar.call_rules import CallRules, parameters_of
from app.grammar.grammar_request import Constraint, Format, GrammarRequest, ToolUse, cause_of, refusal
from app.grammar.inputs import input_error
from app.grammar.output_rules import OutputRules
from app.grammar.rules import MarkupRules, Rules, TooLarge, Unenforceable
from app.grammar.schema_validation import schema_error
from app.grammar.xgrammar_dialects import native_grammar
from app.prompt import Tool
from parsers import Family, Start, Vocabulary
from parsers.introspection import marker_tokens

# The search for a dead end gives up after this many outputs, or where more tokens than this may follow.
MAX_SEARCH_STATES = 200
# The engine will compile the grammar again, and nothing can interrupt it there.
_MAX_COMPILE_SECONDS = 1.0
_NOUNS = {"json_object": "format", "json_schema": "schema", "structural_tag": "structural tag"}


class GrammarBuilder:
    """The sandbox's worker. It is made once, and each call of a method runs in a fork of it."""

    def __init__(self, families: Sequence[Family], vocabulary: Vocabulary) -> None:
        self.tokens = MatcherVocabulary(vocabulary)
        self._families = families
        self._markers = {family: marker_tokens(family, vocabulary) for family in families}
        native_grammar()

    def build(
        self, family: int, start: Start, use: ToolUse | None, format: Format | None, mid_answer: bool = False
    ) -> Constraint:
        """Build a request's grammar, or raise a 400. `family` is an index into the `families`."""
        if not (use and use.offered and self._families[family].has_calls):
            use = None
        request = GrammarRequest(self._families[family], start, use, format, mid_answer)
        try:
            if use and use.forced:
                # A schema helps a forced call even where it is not strict, but is no reason to refuse one.
                with suppress(TooLarge, RecursionError):
                    return self._build(request, all_schemas=True)
            return self._build(request, all_schemas=False)
        except (Unenforceable, RecursionError) as error:
            if format and not use:
                raise _refusal(format, error) from None
            raise ApiError(
                f"The list of tools can't be enforced: {cause_of(error)}.", param="tools"
            ) from None

    def is_blocked(self, grammar: Grammar, restrictions: Restrictions) -> bool:
        """Whether the restrictions leave the grammar no output.

        This searches the outputs that remain. It is true only if there are few, and each of them runs into a
        dead end.
        """
        matcher = Matcher(self.tokens, grammar, restrictions.stops)
        pieces = self.tokens.vocabulary.pieces
        usable = np.full(self.tokens.words, -1, np.int32)
        if restrictions.allowed is not None:
            usable = mask_of(restrictions.allowed, self.tokens.words)
        # Different tokens that spell one text lead to one state, unless a bad word has begun in them.
        context = max(map(len, restrictions.bad_words), default=1) - 1
        waiting: list[list[int]] = [[]]
        seen: set[object] = set()
        while waiting:
            path = waiting.pop()
            if len(path) >= restrictions.max_tokens or len(seen) > MAX_SEARCH_STATES:
                return False
            matcher.advance(path)
            banned = banned_after(path, restrictions.bad_words)
            mask = matcher.mask() & usable & ~mask_of(banned, self.tokens.words)
            following = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()
            if len(following) > MAX_SEARCH_STATES or not restrictions.stops.isdisjoint(following):
                return False
            matcher.rollback(len(path))
            for longer in ([*path, token] for token in following):
                state = b"".join(pieces[token] for token in longer), *longer[max(len(longer) - context, 0) :]
                if state not in seen:
                    seen.add(state)
                    waiting.append(longer)
        return True

    def answer_error(self, format: Format, text: str) -> str | None:
        """Why a finished answer doesn't fit its format's schema, or None if it does."""
        if format.kind == "json_schema":
            return schema_error(decoded(format.value), text)
        # The values within a structural tag are found by matching the answer once more.
        rules = Rules()
        answer = AnswerRules(MarkupRules(rules, self.tokens, ()), format, frozenset())
        matcher = Matcher(
            self.tokens, Grammar(rules.write(rules.choice([answer.rule])), special_by_id=False), ()
        )
        errors = (schema_error(answer.to_validate[rule], value) for rule, value in matcher.captures_in(text))
        return next(filter(None, errors), None)

    def arguments_error(self, tool: Tool, text: str) -> str | None:
        """Why a call's arguments don't fit the tool's schema or its grammar, or None if they do."""
        if tool.grammar:
            return input_error(tool.grammar, text)
        return schema_error(parameters_of(tool), text)

    def _build(self, request: GrammarRequest, *, all_schemas: bool) -> Constraint:
        family, use, format = request.family, request.use, request.format
        rules = Rules()
        markup = MarkupRules(rules, self.tokens, self._markers[family])
        grammar = Grammar("", self._markers[family], param=format.param if format else "tools")
        if format and format.kind == "structural_tag" and not use:
            # Such a tag spells a model's markers as text, so only those of the reasoning are id-only.
            texts = (family.reasoning.opener + family.reasoning.closer) if family.reasoning else ""
            markers = tuple(sorted(set(markup.tokens_in(texts))))
            markup = MarkupRules(rules, self.tokens, markers)
            grammar = Grammar("", markers, special_by_id=False, param=format.param)

        answer = _answer(markup, format, self.tokens.id_only_tokens(grammar)) if format else None
        if use and use.forced:
            answer = None
            rules.relaxed.clear()
        calls = CallRules(markup, family, use, all_schemas=all_schemas) if use else None
        output = OutputRules(
            markup,
            family,
            answer=answer.rule if answer else None,
            calls=calls.rule() if calls else None,
            prose=not format and not (use and use.forced),
            names=[tool.name for tool in use.tools] if use else [],
        )
        root = output.root(request.start, mid_answer=request.mid_answer)
        grammar = replace(grammar, rules=rules.write(root))
        self._check_compiles(grammar)
        return Constraint(
            grammar,
            relaxed=tuple(sorted(rules.relaxed)),
            validates_answer=bool(answer and answer.to_validate),
            validated_tools=frozenset(calls.to_validate if calls else ()),
        )

    def _check_compiles(self, grammar: Grammar) -> None:
        """Compile the grammar as the engine will, but here, where a crash costs nothing."""
        started = process_time()
        matcher = Matcher(self.tokens, grammar, stops=())
        matcher.mask()
        if matcher.error or process_time() - started > _MAX_COMPILE_SECONDS:
            raise TooLarge("it is too complex to compile into a grammar")


def _answer(markup: MarkupRules, format: Format, id_only: frozenset[int]) -> AnswerRules:
    try:
        return AnswerRules(markup, format, id_only)
    except (Unenforceable, RecursionError) as error:
        raise _refusal(format, error) from None


def _refusal(format: Format, error: Exception) -> ApiError:
    return refusal(_NOUNS.get(format.kind, format.kind), format.param, error)
