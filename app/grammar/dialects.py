"""Reads EBNF, Lark and structural tags with xgrammar, whose dialects they are. Only for use in the sandbox:
xgrammar has no limits on its time, memory or stack.
"""

import json
import re
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from app.grammar.rules import Unenforceable

_EBNF_ROOT = re.compile(r"(?<![\w.-])root\s*(\[[^\[\]]*\]\s*)?::=")
_LARK_START = re.compile(r"^[ \t]*[?!]?start\b[^:\n]*:(?!:=)", re.MULTILINE)
_LOG_PREFIX = re.compile(r"\[[\d:]+\] \S+:\d+: (Check failed: .*? is false: )?")
_SERIAL_VERSION = "v18"


class ExpressionKind(IntEnum):
    """xgrammar's `GrammarExprType`."""

    BYTES = 0
    CLASS = 1
    CLASS_STAR = 2
    EMPTY = 3
    RULE = 4
    SEQUENCE = 5
    CHOICES = 6
    DISPATCH = 7
    REPEAT = 8
    TOKEN = 9
    EXCLUDE_TOKEN = 10
    TOKEN_DISPATCH = 11
    REGEX = 12
    SUBSTRING = 13


class Expression(NamedTuple):
    kind: ExpressionKind
    data: list[int]


class ParsedRule(NamedTuple):
    """A limit of -1 is none."""

    body: int
    max_tokens: int
    max_chars: int
    is_lazy: bool


@dataclass(frozen=True)
class ParsedGrammar:
    """Rules and expressions refer to each other by their places in these lists."""

    rules: list[ParsedRule]
    expressions: list[Expression]
    root: int


def read_grammar(text: str) -> ParsedGrammar:
    if _EBNF_ROOT.search(text) or ("::=" in text and not _LARK_START.search(text)):
        return _read("from_ebnf", text, "root")
    return _read("from_lark", text, None, [], [])


def read_tag(format: Any) -> ParsedGrammar:
    return _read(
        "from_structural_tag", json.dumps({"type": "structural_tag", "format": format}, ensure_ascii=False)
    )


def _read(method: str, *arguments: Any) -> ParsedGrammar:
    try:
        grammar = json.loads(getattr(native_grammar(), method)(*arguments).serialize_json())
    except (RuntimeError, ValueError, TypeError) as error:
        raise Unenforceable(_LOG_PREFIX.sub("", str(error)).strip()[:500].rstrip(".")) from None
    assert grammar["__VERSION__"] == _SERIAL_VERSION
    data = grammar["grammar_expr_data"]
    # Each expression is its kind, the length of its data, and its data.
    expressions = [
        Expression(ExpressionKind(data[at]), data[at + 2 : at + 2 + data[at + 1]])
        for at in grammar["grammar_expr_indptr"]
    ]
    rules = [ParsedRule(fields[1], fields[4], fields[5], fields[7]) for fields in grammar["rules"]]
    return ParsedGrammar(rules, expressions, grammar["root_rule_id"])


@cache
def native_grammar() -> Any:
    """xgrammar's C++ class. Its Python package would import PyTorch, which takes 5 s and 500 MB."""
    import tvm_ffi

    package = find_spec("xgrammar")
    assert package and package.origin
    library = tvm_ffi.load_module(Path(package.origin).with_name("libxgrammar_bindings.so"))
    return tvm_ffi.register_object("xgrammar.tvm_ffi_binding.Grammar")(
        type("Grammar", (tvm_ffi.Object,), {"library": library})
    )
