"""Reads the parser's markers, which say what may be met, for what a grammar should let a model write."""

from app.grammar.markup import MarkupRules
from app.grammar.rules import Rules, Symbol, Symbols, literal
from parsers.introspection import END, GAP, Ahead, Capture, Either, Marker, Run


def newlines(rules: Rules) -> Symbol:
    newline = literal("\n")
    return rules.choice([], [newline], [newline, newline])


def marker_symbols(markup: MarkupRules, marker: Marker) -> Symbols | None:
    """None for a marker that needs a free word, since an earlier rule might match that word instead."""
    match marker:
        case str():
            return markup.spell(marker)
        case Run() if not marker.required:
            return [newlines(markup.rules)] if marker == GAP else []
        case Run() | Ahead():
            return None
        case Capture():
            return marker_symbols(markup, marker.marker)
        case Either():
            options = [marker_symbols(markup, option) for option in marker.options]
            return [markup.rules.choice(*(option for option in options if option is not None))]
        case tuple():
            parts = [marker_symbols(markup, part) for part in marker]
            return None if None in parts else [symbol for part in parts for symbol in part or ()]
    return []


def ends_output(marker: Marker) -> bool:
    return marker is END or (isinstance(marker, tuple) and any(map(ends_output, marker)))


def leads(marker: Marker) -> list[str]:
    """Fixed texts, one of which begins every match of the marker."""
    return [text for text, _ in _leads(marker, [("", True)])]


def _leads(marker: Marker, so_far: list[tuple[str, bool]]) -> list[tuple[str, bool]]:
    """Each text comes with whether it can still grow."""
    match marker:
        case str():
            return [(text + marker, True) if grows else (text, False) for text, grows in so_far]
        case Capture() | Ahead():
            return _leads(marker.marker, so_far)
        case Either():
            return list(dict.fromkeys(lead for option in marker.options for lead in _leads(option, so_far)))
        case tuple():
            for part in marker:
                so_far = _leads(part, so_far)
            return so_far
    # Whitespace before the first text is no part of the lead.
    return [(text, grows and not text and marker == GAP) for text, grows in so_far]
