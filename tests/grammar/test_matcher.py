import random

import pytest

from app.engine.constraints import Restrictions
from app.engine.grammar_matcher import Matcher
from app.grammar import Format, ToolUse
from parsers import Start
from tests.grammar.models import Constrained, schema_format
from tests.grammar.test_calls import TOOLS

GRAMMARS = {
    "calls": lambda: Constrained("qwen_xml", ToolUse(TOOLS), start=Start.UNDECIDED),
    "tokens": lambda: Constrained(
        format=Format("grammar", 'root ::= ("(" root ")" | ExcludeToken(40, 41))*')
    ),
    # After either letter the lexer is in one state, and only the parser knows what may follow the quote.
    "aliases": lambda: Constrained(
        format=Format("grammar", 'root ::= "a" s "x" | "b" s "y" | Token(0)\ns ::= "\'"')
    ),
}


@pytest.mark.parametrize("name", GRAMMARS)
def test_drafts_that_are_rolled_back_leave_no_trace_and_a_new_matcher_can_catch_up(name):
    constrained = GRAMMARS[name]()
    model = constrained.model
    for rng in map(random.Random, range(12)):
        matcher, written = constrained.matcher(), []
        while not matcher.has_ended and len(written) < 40:
            draft = []
            while len(draft) < 3 and not matcher.has_ended:
                draft.append(model.choose(model.allowed(matcher), 1, rng))
                assert matcher.advance(draft[-1:])
            model.allowed(matcher)
            matcher.rollback(len(draft))
            assert matcher.count_valid(draft) == len(draft)

            restored = constrained.matcher()
            assert restored.advance(written)
            allowed = model.allowed(restored)
            assert (model.allowed(matcher) == allowed).all()
            written.append(model.choose(allowed, 1, rng))
            assert matcher.advance(written[-1:])


def test_tokens_are_taken_all_or_none():
    constrained = Constrained(format=Format("choice", ["abc"]))
    matcher, eos = constrained.matcher(), constrained.model.eos
    for wrong in (ord("x"), eos, -1, 10**6, 0xFF):
        assert matcher.count_valid([*b"ab", wrong]) == 2
        assert not matcher.advance([*b"ab", wrong])
    assert matcher.advance([*b"abc", eos])
    matcher.reset()
    assert matcher.count_valid([*b"abc", eos, eos]) == 4


def test_a_stop_token_is_allowed_only_where_the_grammar_may_end():
    constrained = Constrained(format=Format("regex", "a.+"))
    matcher = Matcher(constrained.builder.tokens, constrained.constraint.grammar, [ord("!")])
    for token, may_stop in zip(b"abc", (False, False, True), strict=True):
        assert constrained.model.allowed(matcher)[ord("!")] == may_stop
        assert matcher.advance([token])


@pytest.mark.parametrize(
    ("allowed", "bad_words", "stop", "max_tokens", "is_blocked"),
    [
        (b"x", [], None, 9, True),
        (b"tru", [], None, 9, True),
        (b"tru", [], None, 3, False),
        (b"true", [], None, 9, False),
        (None, [b"e"], None, 9, True),
        (None, [b"ue"], None, 9, False),
        (None, [b"ue", b"fa"], None, 9, True),
        (None, [], ord("e"), 9, True),
        (None, [], ord("t"), 9, False),
    ],
)
def test_bans_that_leave_no_output_are_found(allowed, bad_words, stop, max_tokens, is_blocked):
    boolean = Constrained(format=schema_format({"type": "boolean"}))
    eos = boolean.model.eos
    restrictions = Restrictions(
        allowed and [*allowed, eos], list(map(list, bad_words)), frozenset({eos, stop or eos}), max_tokens
    )
    assert boolean.builder.is_blocked(boolean.constraint.grammar, restrictions) == is_blocked
