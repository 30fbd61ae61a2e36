"""The front-end finds, from an output alone, just the positions at which the real plug-in forced a token."""

import random
from dataclasses import dataclass, field

import pytest

from app.engine.constraints import GRACE, ThinkingLimit
from app.engine.forced_tokens import OPENING_TOKENS, ForcedTokens
from app.generation.served_model import ThinkingLimits
from parsers import Start, get_family
from tests.engine.plugins.logits.conftest import one_thread  # noqa: F401
from tests.engine.plugins.logits.test_budgets_against_parser import FAMILIES, thought
from tests.parsers.harness import PAD, SCALE, Tokenizer
from tests.support.worker import MAX_DRAFTS, Worker

CASES = 24 * SCALE
PROMPT = [0]


@dataclass
class Case:
    """A model that writes its wishes, one for each position, except where a token is forced."""

    limit: ThinkingLimit
    wishes: list
    has_grammar: bool
    output: list = field(default_factory=list)
    forced: list = field(default_factory=list)


def new_case(family, tokenizer, limits, rng):
    def encoded(text):
        return tokenizer.encode(text, rng.randint(1, 999))

    start, wishes = rng.choice([Start.OPEN, Start.UNDECIDED]), []
    if start is Start.UNDECIDED:
        wishes = encoded("\n") * rng.choice([0, 0, 2, OPENING_TOKENS]) + encoded(family.reasoning.opener)
    opening, has_tools = len(wishes), rng.random() < 0.7
    sample = limits.limit(family, start, has_tools=has_tools, budget=1, answer_at=None)
    ending = [*sample.lead_in, *sample.closer]
    wishes += encoded(thought(family, rng))[: rng.randrange(30)]
    budget = rng.choice([0, 1, rng.randint(0, 30), max(len(wishes) - opening + rng.randint(-1, 3), 0)])
    # Near its budget, the model may begin the very ending by itself, or a head that stays undecided.
    openers = family.calls.openers if family.calls else ()
    stalling = encoded(rng.choice(openers or [""])) + encoded(" ") * (GRACE + 3)
    wishes += rng.choice([[], ending, ending[1:], ending[: rng.randint(1, len(ending))], stalling])
    wishes += encoded(" so on") * 4
    limit = limits.limit(family, start, has_tools=has_tools, budget=budget, answer_at=None)
    # The token limit may fall anywhere.
    return Case(limit, wishes[: rng.choice([None, None, rng.randint(1, len(wishes))])], rng.random() < 0.3)


def run(worker, cases, rng, others):
    """Generate with right and wrong drafts, preemptions, and masks that leave only the tokens of `others`."""
    ending, running = [*cases[0].limit.lead_in, *cases[0].limit.closer], dict(enumerate(cases))
    while running:
        drafts = {}
        for slot, case in running.items():
            if not case.output or rng.random() < 0.1:
                grammar = object() if case.has_grammar else None
                worker.add(slot, PROMPT, case.output, thinking=case.limit, structured_outputs=grammar)
            worker.histories[slot] = PROMPT + case.output
            ahead = case.wishes[len(case.output) : -1][: rng.randint(0, MAX_DRAFTS)]
            drafts[slot] = [rng.choice([token, token, token, *ending[:2]]) for token in ahead]
        masked = [rng.choice(ending)] if rng.random() < 0.2 else []
        rows = iter(worker.forced(drafts, masked=masked))
        for slot, drafted in drafts.items():
            case, own_rows = running[slot], [next(rows) for _ in range(len(drafted) + 1)]
            for token, draft in zip(own_rows, [*drafted, None], strict=True):
                if token is not None:
                    case.forced.append(len(case.output))
                elif (token := case.wishes[len(case.output)]) in masked:
                    token = rng.choice(others)
                case.output.append(token)
                if token != draft:
                    break
            if len(case.output) == len(case.wishes):
                del running[slot]


def positions_in(output, limit, vocabulary):
    forced = ForcedTokens(limit.for_workers(), vocabulary)
    for token in output:
        forced.read(token)
    return forced.positions


@pytest.mark.sampled(9)
@pytest.mark.parametrize("markers", ["special", "text"])
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_the_positions_are_those_that_the_plug_in_forced(family, markers):
    rng, tokenizer = random.Random(f"{family.name} {markers} {SCALE}"), Tokenizer(markers)
    limits = ThinkingLimits(tokenizer.vocabulary, lambda text: tokenizer.encode(text, seed=1))
    cases = [new_case(family, tokenizer, limits, rng) for _ in range(CASES)]
    others = [tokenizer.piece(b"Z"), *tokenizer.encode(PAD)]
    run(Worker(tokenizer.vocabulary, slots=CASES, max_length=512), cases, rng, others)
    for case in cases:
        shown = str(b"|".join(tokenizer.vocabulary.pieces[token] for token in case.output))
        assert positions_in(case.output, case.limit, tokenizer.vocabulary) == case.forced, shown
    assert any(case.forced for case in cases)


@pytest.mark.parametrize(
    ("budget", "written", "positions"),
    [
        (3, "ab\n</think>c", range(2, 11)),
        (3, "ab\n</t", range(2, 6)),  # The token limit cuts the closer.
        (0, "</think>c", range(8)),
        (3, "a</think>c", []),  # The model had begun the closer itself.
        (3, "a</x\n</think>c", range(4, 13)),
        (9, "ab\n</think>c", []),
    ],
)
def test_a_closer_of_several_tokens(budget, written, positions):
    tokenizer = Tokenizer("text")

    def spelled(text):
        return [tokenizer.piece(bytes([byte])) for byte in text.encode()]

    limits = ThinkingLimits(tokenizer.vocabulary, spelled)
    limit = limits.limit(get_family("hermes"), Start.OPEN, has_tools=False, budget=budget, answer_at=None)
    assert positions_in(spelled(written), limit, tokenizer.vocabulary) == list(positions)
