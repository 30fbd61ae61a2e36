"""In every family, a budget closes the reasoning at the first due token at which the parser is sure of it."""

import random
import re
from dataclasses import dataclass, field

import pytest

from app.engine.constraints import GRACE
from app.engine.forced_tokens import OPENING_TOKENS
from app.generation.served_model import ThinkingLimits
from parsers import CallSyntax, Family, Parser, Reasoning, Start
from parsers.families import BUILT_IN
from parsers.introspection import (
    ANSWER,
    GAP,
    REASONING,
    START,
    Ahead,
    Capture,
    Either,
    Rule,
    Run,
    text_states,
)
from tests.parsers.harness import SCALE, TOOLS, Tokenizer, message_boundary
from tests.support.invented import derived
from tests.support.worker import Worker

UNREGISTERED = Family(
    name="made_at_run_time",
    reasoning=Reasoning("<plan>", "</plan>", rules={REASONING: (Rule(("Answer", GAP, "=>"), ANSWER),)}),
    calls=CallSyntax(opener="@@call ", after_name=" with ", closer="@@end"),
)
DERIVED = [derived(name) for name in ("tagged", "other keys", "messages")]
FAMILIES = {
    (id(f.calls), repr(f.reasoning)): f for f in (*BUILT_IN, UNREGISTERED, *DERIVED) if f.reasoning
}.values()
CASES = 24 * SCALE
PROSE = [" so", " the tide", ".\n", "\n\n", " <", "Here", " {", '"', " ", "語"]
ENVELOPES = [
    '{"arguments": {"text": "a } \\" ]", "x": [1, {"y": null}]}, "name": "put"}',
    '{"name": <function-name>, "arguments": <args-json-object>}',
    '{"type": "function", "function": {"name": "put"}}',
    '{"arguments": {"name": "put"}}',
    "{'id': 7, 'name': 'put'}",
]


def spelled(marker, rng):
    match marker:
        case str():
            return marker
        case Run():
            fitting = [character for character in 'a7 \n"' if re.fullmatch(marker.characters, character)]
            return "".join(rng.choices(fitting, k=rng.randint(marker.required, min(marker.limit, 2))))
        case Capture() | Ahead():
            return spelled(marker.marker, rng)
        case Either():
            return spelled(rng.choice(marker.options), rng)
        case tuple():
            return "".join(spelled(part, rng) for part in marker)
    return ""


def thought(family, rng):
    """Prose, among the markers of the family's table and its calls, whole or broken off."""
    markup = [
        spelled(rule.marker, rng) for rule in text_states(family.reasoning, family.calls)[REASONING].rules
    ]
    if family.calls:
        call = family.write_calls([("put", {"text": "a"}, None)])
        markup += dict.fromkeys([call, message_boundary(family) + call, *family.calls.openers])
        markup += [opener + rng.choice(ENVELOPES) for opener in family.calls.openers]
    parts = ["So"]
    for _ in range(rng.randint(1, 3)):
        text = rng.choice(markup)
        parts += [
            *rng.choices(PROSE, k=rng.randrange(3)),
            text[: rng.choice([None, rng.randint(1, len(text))])],
        ]
    return "".join(parts) + "; and so on, and on, and on."


@dataclass
class Case:
    start: Start
    wishes: list
    opening: int
    budget: int
    output: list = field(default_factory=list)
    forced_at: int | None = None


def new_parser(family, tokenizer, tools, start):
    tail = family.reasoning.opener if start is Start.OPEN else ""
    return Parser(family, tokenizer.vocabulary, prompt_tail=tail, tools=tools)


def new_case(family, tokenizer, rng):
    start = rng.choice([Start.OPEN, Start.UNDECIDED])
    opener = (
        tokenizer.encode(family.reasoning.opener, rng.randint(1, 999)) if start is Start.UNDECIDED else []
    )
    parser = new_parser(family, tokenizer, None, start)
    parser.parse([*opener, tokenizer.piece(b"So")])
    opening = min(len(opener) + 1 - parser.reasoning_tokens, OPENING_TOKENS)
    wishes = tokenizer.encode(thought(family, rng), rng.randint(1, 999))
    return Case(start, opener + wishes, opening, budget=rng.randint(1, len(wishes)))


def run(worker, cases, ending):
    """Each model writes its wishes until a token is forced, and stops when none is any more."""
    running = dict(enumerate(cases))
    while running:
        for slot, token in zip(list(running), worker.forced(dict.fromkeys(running, ())), strict=True):
            case = running[slot]
            if token is not None and case.forced_at is None:
                case.forced_at = len(case.output)
            if token is None and case.forced_at is None and len(case.output) < len(case.wishes):
                token = case.wishes[len(case.output)]
            if token is None:
                del running[slot]
                continue
            case.output.append(token)
            worker.histories[slot].append(token)
            assert len(case.output) <= len(case.wishes) + len(ending)


def chances(parser, case):
    """Where the ending may begin: at the first due position at which the parser holds nothing back, or
    before it, in what the parser holds but then finds to be reasoning. None is for not at all."""
    machine, due = parser._machine, case.opening + case.budget - 1
    held, allowed = [], []
    for position, token in enumerate([*case.wishes, None]):
        if machine.reading_state not in (START, REASONING):
            return [*allowed, None]
        if machine.reading_state == START:
            held.clear()
        elif position >= due:
            held.append(position)
            if not machine._text and not machine._tentative:
                return held
            if position >= due + GRACE and not machine._tentative:
                allowed.append(position)
        if token is not None:
            counted = parser.reasoning_tokens
            parser.feed(token)
            if parser.reasoning_tokens > counted:
                allowed += held
    return [*held, None]


@pytest.mark.sampled(9)
@pytest.mark.parametrize("tools", [TOOLS, None], ids=["tools", "no tools"])
@pytest.mark.parametrize("markers", ["special", "text"])
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_the_budget_agrees_with_the_parser(family, markers, tools):
    rng, tokenizer = random.Random(f"{family.name} {markers} {SCALE}"), Tokenizer(markers)
    cases = [new_case(family, tokenizer, rng) for _ in range(CASES)]
    limits = ThinkingLimits(tokenizer.vocabulary, lambda text: tokenizer.encode(text, seed=1))
    limits.prepare(family)
    answer = tokenizer.encode("Done.")
    worker = Worker(tokenizer.vocabulary, slots=CASES, max_length=512)
    for slot, case in enumerate(cases):
        limit = limits.limit(family, case.start, has_tools=bool(tools), budget=case.budget, answer_at=None)
        case.output = case.wishes[: case.budget - 1]
        worker.add(slot, [0], case.output, thinking=limit)
    ending = [*limit.lead_in, *limit.closer]
    run(worker, cases, ending)

    for case in cases:
        shown = str(b"|".join(tokenizer.vocabulary.pieces[token] for token in case.wishes))
        assert case.forced_at in chances(new_parser(family, tokenizer, tools, case.start), case), shown
        if case.forced_at is not None:
            assert case.output[case.forced_at :] == ending, shown
            parsed = new_parser(family, tokenizer, tools, case.start).parse(case.output + answer)
            assert (parsed.content, parsed.calls) == ("Done.", []), shown
    assert any(case.forced_at is not None for case in cases)
