"""From what a request asks for to the grammar of its whole output."""

import hashlib
import threading
from collections import OrderedDict
from contextlib import suppress
from dataclasses import replace
from functools import cache

from app.engine.grammar import Grammar
from app.errors import Refusal
from app.generation.constraints.answers import answer_rule
from app.generation.constraints.calls import Calls
from app.generation.constraints.frame import Frame
from app.generation.constraints.markup import Markup
from app.generation.constraints.request import Format, ToolUse
from app.generation.constraints.rules import Rules, Symbol, TooLarge, Unenforceable
from parsers import Family, Start, Vocabulary, get_family

_NOUNS = {"json_object": "format", "json_schema": "schema", "structural_tag": "structural tag"}
# Clients send the same schemas and tools with request after request.
_KEPT = 64
_recent: OrderedDict[object, Grammar] = OrderedDict()
_lock = threading.Lock()


def family_for(family: Family, use: ToolUse | None) -> Family:
    """The family that reads the output. A model with no call syntax makes a forced call in Hermes JSON."""
    return _with_calls(family) if use and use.forced and not family.has_calls else family


@cache
def _with_calls(family: Family) -> Family:
    return replace(family, calls=get_family("hermes").calls)


def build_grammar(
    family: Family, vocabulary: Vocabulary, start: Start, use: ToolUse | None, format: Format | None
) -> Grammar:
    """Takes tenths of a second for the largest schemas, so it belongs in a thread."""
    try:
        key = family, vocabulary, start, hashlib.sha256(repr((use, format)).encode()).digest()
    except RecursionError:
        raise Refusal("A schema is nested too deeply.", param=format.param if format else "tools") from None
    with _lock:
        if key in _recent:
            _recent.move_to_end(key)
            return _recent[key]
    grammar = _new_grammar(family, vocabulary, start, use, format)
    with _lock:
        _recent[key] = grammar
        if len(_recent) > _KEPT:
            _recent.popitem(last=False)
    return grammar


def _new_grammar(
    family: Family, vocabulary: Vocabulary, start: Start, use: ToolUse | None, format: Format | None
) -> Grammar:
    family = family_for(family, use)
    use = use if use and use.offered and family.has_calls else None
    try:
        if use and use.forced:
            # A schema helps a forced call even where it is not strict, but is no reason to refuse one.
            with suppress(TooLarge, RecursionError):
                return _build(family, vocabulary, start, use, format, all_schemas=True)
        return _build(family, vocabulary, start, use, format, all_schemas=False)
    except TooLarge:
        raise Refusal("The tools are too large to compile into a grammar.", param="tools") from None
    except RecursionError:
        raise Refusal("A tool's parameters are nested too deeply.", param="tools") from None


def _build(
    family: Family,
    vocabulary: Vocabulary,
    start: Start,
    use: ToolUse | None,
    format: Format | None,
    all_schemas: bool,
) -> Grammar:
    rules = Rules()
    markup = Markup(rules, family, vocabulary)
    answer = _answer(rules, format) if format else None
    calls = Calls(markup, family, use, all_schemas).rule() if use else None
    forced = bool(use and use.forced)
    names = [tool["function"]["name"] for tool in use.tools] if use else []
    prose = not forced and not format
    frame = Frame(markup, family, answer=None if forced else answer, calls=calls, prose=prose, names=names)
    text = rules.write(frame.root(start))
    if format and format.kind == "structural_tag" and not use:
        # Such a tag spells a model's markers as text, so only those of the reasoning are sealed.
        texts = (family.reasoning.opener + family.reasoning.closer) if family.reasoning else ""
        return Grammar(text, tuple(sorted(set(markup.tokens_in(texts)))), seals_special=False)
    return Grammar(text, markup.tokens)


def _answer(rules: Rules, format: Format) -> Symbol:
    try:
        return answer_rule(rules, format)
    except (Unenforceable, RecursionError) as error:
        cause = error if isinstance(error, Unenforceable) else "it is nested too deeply"
        noun = _NOUNS.get(format.kind, format.kind)
        raise Refusal(
            f"The {noun} in {format.param} can't be enforced: {cause}.", param=format.param
        ) from None
