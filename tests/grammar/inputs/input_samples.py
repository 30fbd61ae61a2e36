"""Grammars of custom tools, and texts in and near their languages by the word of llguidance itself."""

import json
import random
from functools import cache

from llguidance import LLMatcher

from app.api.fields.tool_fields import CUSTOM_TOOL_PARAMETERS
from app.grammar import ToolUse
from app.grammar.rules import BYTES
from app.prompt import InputGrammar, Tool
from parsers import Outcome
from tests.grammar.models import Constrained

EDITS = r"""
start: "=== edit" NL file+ "=== done" NL?
file: "new " /.+/ NL ("+" /.*/ NL)+ -> created
    | "change " /.+/ NL (("+" | "-" | " ") /.*/ NL)*
%import common.LF -> NL
"""
# Nests in itself, ignores spaces and comments, and has strings with escapes of their own.
LISTS = r"""
?start: "[" [value ("," value)*] "]" ";"?
value: "(" value* ")" | ESCAPED_STRING | SIGNED_NUMBER | "nil"i | value "<" CNAME
%import common (ESCAPED_STRING, SIGNED_NUMBER, CNAME, WS, SH_COMMENT)
%ignore WS
%ignore SH_COMMENT
"""
BLOCKS = r"""
start: (LINE | "\n" | "<" | "<=" | "\\" start "\"" | "=" /[^\x01]*/ "\u0001")*
LINE: /[ab][^\n"]*/ & ~"ab"
"""
GRAMMARS = {
    "edits": InputGrammar("lark", EDITS),
    "lists": InputGrammar("lark", LISTS),
    "words": InputGrammar("lark", 'start: "mv" WORD WORD INT? "."\n%import common (WORD, INT)\n%ignore " "'),
    "lines": InputGrammar("lark", r"start: line{1,3}" "\n" r'line: /[^\n]*/ "\n"'),
    # Its terminals end where an escape or a closer begins, and the text may end after any of them.
    "blocks": InputGrammar("lark", BLOCKS),
    "anything": InputGrammar("regex", r"(?s).*"),
    "escapes": InputGrammar("regex", r"""^(["'\\/]|\x01|\x7f|\t|\r?\n|é|🌊|\p{Han}|[^\S\n]){2,6}$"""),
    "operators": InputGrammar("lark", r'start: "<" TEXT' "\n" r'TEXT: /.{0,9}/s & ~/.*(a"|\n\n|é).*/s'),
}
PIECES = [
    *"abnuAZ019 \t\r\n\"'\\/<>()[]{},;.#+-=_\x00\x01\x1f\x7fé潮🌊\u2028",
    *(
        "\n",
        "\n",
        "\\n",
        "\\u0041",
        "</",
        "<b>",
        "</b>",
        "*/",
        "nil",
        "=== done",
        "new ",
        "change ",
        "=== edit",
        "mv",
        "]",
        '"',
    ),
]


def custom(grammar, name="run"):
    return Tool(name, parameters=CUSTOM_TOOL_PARAMETERS, grammar=grammar)


def forced(grammar, family="hermes", **more):
    """A model that must call one custom tool. A string is a grammar in Lark."""
    grammar = InputGrammar("lark", grammar) if isinstance(grammar, str) else grammar
    return Constrained(family, ToolUse([custom(grammar)], name="run"), **more)


def call_of(constrained, text):
    return constrained.family.write_calls([("run", {"input": text}, None)])


def admits(constrained, output):
    """As `Constrained.accepts`, but quicker, since it computes no masks."""
    tokens = [*constrained.model.encode(output), constrained.model.eos]
    return constrained.matcher().count_valid(tokens) == len(tokens)


def admitted(constrained, texts):
    return [text for text in texts if admits(constrained, call_of(constrained, text))]


def input_of(parsed):
    (call,) = parsed.calls
    assert call.outcome is Outcome.WHOLE
    arguments = json.loads(call.arguments)
    assert list(arguments) == ["input"]
    return arguments["input"]


@cache
def _native(grammar):
    text = grammar.definition
    if grammar.syntax == "regex":
        text = "start: /" + text.replace("/", r"\x2f") + "/"
    matcher = LLMatcher(BYTES, text, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def _takes(matcher, text):
    data = list(text.encode())
    return not matcher.is_stopped() and matcher.validate_tokens(data) == len(data)


def is_valid(grammar, text):
    matcher = _native(grammar).deep_copy()
    return (not text or (_takes(matcher, text) and matcher.consume_tokens(list(text.encode())))) and (
        matcher.is_accepting()
    )


@cache
def samples(grammar, count, seed=0):
    """Texts that llguidance has let a random writer finish, and each of them with one change."""
    rng, texts = random.Random(seed), []
    for _ in range(count):
        matcher, text = _native(grammar).deep_copy(), ""
        while len(text) < 120 and not (matcher.is_accepting() and rng.random() < 0.4):
            piece = next((p for p in rng.sample(PIECES, len(PIECES)) if _takes(matcher, p)), None)
            piece = piece or next((chr(code) for code in range(128) if _takes(matcher, chr(code))), None)
            if piece is None:
                break
            matcher.consume_tokens(list(piece.encode()))
            text += piece
        at = rng.randint(0, len(text))
        texts += [text, text[:at] + rng.choice(["", rng.choice(PIECES)]) + text[at + rng.randint(0, 1) :]]
    return list(dict.fromkeys(texts))
