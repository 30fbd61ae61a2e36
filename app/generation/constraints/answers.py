"""The rules for an answer in the format that a request asks for."""

import ast
import json
import re
from typing import Any

from app.generation.constraints.automata import automaton
from app.generation.constraints.characters import RAW
from app.generation.constraints.pattern_rules import pattern_rule
from app.generation.constraints.patterns import parse
from app.generation.constraints.request import Format
from app.generation.constraints.rules import MOST_REPEATS, Rules, Symbol, TooLarge, Unenforceable, literal
from app.generation.constraints.schema import Document
from app.generation.constraints.values import Values

# For grammars and structural tags, which xgrammar reads before their cost is known.
LONGEST = 200_000

_COUNT = re.compile(r"(?<!\\u)\{\s*(\d+)|~\s*(\d+)")
_REGEX = re.compile(r'::= Regex\(("(?:[^"\\]|\\.)*")')
_LOG_PREFIX = re.compile(r"\[[\d:]+\] \S+:\d+: (Check failed: .*? is false: )?")


def answer_rule(rules: Rules, format: Format) -> Symbol:
    match format.kind, format.value:
        case "json_object", _:
            return Values(rules, Document({"type": "object"}, rules)).root()
        case "json_schema", schema:
            return Values(rules, Document(_decoded(schema), rules)).root()
        case "regex", str(pattern):
            if not rules.can_finish(rule := pattern_rule(rules, parse(pattern), RAW)):
                raise Unenforceable("it matches no text that a model can write")
            return rule
        case "choice", [_, *_] as choices if all(isinstance(choice, str) for choice in choices):
            return rules.choice(*([literal(choice)] for choice in choices))
        case "choice", _:
            raise Unenforceable("it is not a list of one or more strings")
        case "grammar", str(text):
            return rules.choice([rules.embed(_translated(text, is_tag=False))])
        case "structural_tag", tag:
            return rules.choice([rules.embed(_translated(json.dumps(_decoded(tag)), is_tag=True))])
    raise Unenforceable("it is not a string")


def _decoded(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise Unenforceable(f"it is not valid JSON: {error}") from None


def _translated(text: str, is_tag: bool) -> str:
    """The grammar as xgrammar prints it."""
    if len(text) > LONGEST:
        raise TooLarge(f"it has more than {LONGEST} characters")
    if not is_tag:
        _check_counts(text)
    try:
        printed = str(_from_tag(json.loads(text)) if is_tag else _from_grammar(text))
    except (RuntimeError, ValueError, TypeError, KeyError) as error:
        raise Unenforceable(_LOG_PREFIX.sub("", str(error)).strip()[:500].rstrip(".")) from None
    _check_counts(printed)
    # xgrammar reads these only in the engine, where one that is nested deeply enough overflows the stack.
    for found in _REGEX.finditer(printed):
        pattern = ast.literal_eval(
            re.sub(r"\\(.)", lambda pair: "?" if pair[1] == "?" else pair[0], found[1])
        )
        automaton(parse(pattern.removeprefix("(?i)")))
    return printed


def _check_counts(grammar: str) -> None:
    bare = re.sub(r'"(?:[^"\\\n]|\\.)*"', "", grammar)
    for found in _COUNT.finditer(bare):
        if float(found[1] or found[2]) > MOST_REPEATS:
            raise Unenforceable(f"it asks for more than {MOST_REPEATS} repetitions")


def _from_grammar(text: str) -> Any:
    import xgrammar

    is_ebnf = re.search(r"^\s*[\w.-]+(\[.*\])?\s*::=", text, re.MULTILINE)
    return xgrammar.Grammar.from_ebnf(text) if is_ebnf else xgrammar.Grammar.from_lark(text)


def _from_tag(tag: Any) -> Any:
    import xgrammar

    if "structures" not in tag:
        return xgrammar.Grammar.from_structural_tag({**tag, "type": "structural_tag"})
    items = [xgrammar.StructuralTagItem(**structure) for structure in tag["structures"]]
    return xgrammar.Grammar.from_structural_tag(items, tag["triggers"])
