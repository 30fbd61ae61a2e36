"""Throws damaged schemas, patterns, grammars and tags at the compiler, and follows those that it takes.

    python -m tests.grammar.fuzz CASES [FIRST_SEED]

A case may be refused, but may raise nothing else. If it is taken, what the engine would then do with it is
done in the sandbox, under its caps, and may neither crash nor take long over one mask.
"""

import asyncio
import json
import random
import sys
from collections import Counter
from time import process_time

import numpy as np

from app.engine.grammar_matcher import Matcher
from app.errors import ApiError
from app.grammar import Format, ToolUse
from app.grammar.compiler import LIMITS
from app.grammar.grammar_builder import GrammarBuilder
from app.prompt import Tool
from app.sandbox import Overrun, Sandbox
from parsers import Start, get_family
from tests.grammar.generated import random_expression, random_format, random_pattern, random_schema
from tests.grammar.models import MODELS

FAMILIES = ("hermes", "qwen_xml", "gemma4", "pythonic", "minimax_m3")
LONGEST_STEP = 0.5
SPLINTERS = [
    *'()[]{}|*+?"\\^$.,:<>~&%/#\n\0é\ud800',
    "{9999}",
    "{0,9999}",
    "(?=",
    "(?i)",
    r"\1",
    r"\p{L}",
    "[lazy]",
]


class Walker(GrammarBuilder):
    def walk(self, grammar, seed):
        """Writes at random for a while. Returns the CPU time of the slowest step."""
        rng, matcher, slowest = random.Random(seed), Matcher(self.tokens, grammar, stops=()), 0
        deadline = process_time() + 1
        for _ in range(100):
            started = process_time()
            allowed = np.flatnonzero(np.unpackbits(matcher.mask().view(np.uint8), bitorder="little"))
            goes_on = len(allowed) and matcher.advance([int(rng.choice(allowed))])
            slowest = max(slowest, process_time() - started)
            if not goes_on or process_time() > deadline:
                break
        return slowest


def damaged(rng, text):
    for _ in range(rng.choice([0, 0, 1, 2])):
        start = rng.randint(0, len(text))
        end = min(start + rng.randint(0, 12), len(text))
        times = rng.choice([0, 2, 40, 3000])
        piece = rng.choice([rng.choice(SPLINTERS), text[start:end] * times])
        text = text[:start] + piece + text[end:]
    return text


def costly_pattern(rng):
    pattern = random_pattern(rng, 3)
    for _ in range(rng.choice([0, 0, 1, 3, 30, 400])):
        pattern = rng.choice(["(%s)*", "(%s){2,9}", "(.*%s.{9})", "(%s|a)+", "(%s){0,300}"]) % pattern
    return damaged(rng, pattern)


def chain(rng):
    """Rules that each name the next, once or twice."""
    count, link = (
        rng.choice([5, 40, 900, 5000]),
        rng.choice(["{0} {0}", '"a" {0}', '{0} | {0} "b"', "{0}*", "{0}?"]),
    )
    lines = [f"x{at} ::= {link.format(f'x{at + 1}')}" for at in range(count)]
    return "\n".join(["root ::= x0", *lines, f"x{count} ::= {random_expression(rng, 1)}", 'x ::= "c"'])


def case(seed):
    """The arguments of `GrammarBuilder.build`."""
    rng, use, format = random.Random(seed), None, None
    schema = random_schema(rng, 3, junk=rng.choice([0, 0.1])) | {"$defs": {"d": random_schema(rng, 1, 0)}}
    text = {"type": "string", "pattern": costly_pattern(rng), "maxLength": rng.choice([5, 300, 9000])}
    ebnf = f"root ::= {random_expression(rng, 4)}\nx ::= {random_expression(rng, 2)}"
    if rng.random() < 0.25:
        parameters = {
            "properties": {"p": rng.choice([schema, text])},
            "required": ["p"],
            "$defs": schema["$defs"],
        }
        use = ToolUse([Tool("t", parameters=parameters, strict=True)], "required")
    else:
        format = rng.choice(
            [
                Format("json_schema", damaged(rng, json.dumps(schema))),
                Format("json_schema", text),
                Format("regex", costly_pattern(rng)),
                Format("grammar", damaged(rng, ebnf)),
                Format("grammar", chain(rng)),
                Format(
                    "grammar",
                    damaged(
                        rng,
                        ebnf.replace("root", "start")
                        .replace(" ::=", ":")
                        .replace("[", "/[")
                        .replace("]", "]/"),
                    ),
                ),
                Format("grammar", f'start: /{costly_pattern(rng)}/i | "(" start ")"'),
                Format("structural_tag", damaged(rng, json.dumps({"format": random_format(rng, 3)}))),
            ]
        )
    return rng.randrange(len(FAMILIES)), Start.CLOSED, use, format


async def outcome(sandbox, seed):
    try:
        constraint = await sandbox.call("build", *case(seed))
    except ApiError:
        return "refused"
    except Overrun:
        return "refused at a cap"
    except RuntimeError as fault:
        return f"FAULT in seed {seed}: {fault}"
    try:
        slowest = await sandbox.call("walk", constraint.grammar, seed)
    except Overrun:
        return f"FAULT in seed {seed}: the engine would have crashed or stalled"
    if slowest > LONGEST_STEP:
        return f"FAULT in seed {seed}: a step took {slowest:.1f} s"
    return "served"


def fuzz(seeds):
    sandbox = Sandbox(Walker, list(map(get_family, FAMILIES)), MODELS["special"].vocabulary, limits=LIMITS)
    try:
        return Counter(asyncio.run(outcome(sandbox, seed)) for seed in seeds)
    finally:
        sandbox.close()


if __name__ == "__main__":
    # The sandbox must be able to import `Walker`, which it can't from `__main__`.
    from tests.grammar import fuzz as importable

    count, first = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0
    for name, times in importable.fuzz(range(first, first + count)).items():
        print(times, name)
