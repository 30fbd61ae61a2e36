"""Reads a custom tool's grammar, in llguidance's Lark or as a regular expression, into a `Language`.

llguidance says whether a grammar is valid, so this reader assumes that it is. No name of the client's goes
any further than here.
"""

import json
import re
from collections.abc import Iterator
from functools import cache, cached_property
from typing import NamedTuple

from llguidance import LLMatcher

from app.engine.grammar_matcher import LIMITS
from app.grammar.inputs.languages import (
    ANY_CHARACTER,
    EMPTY,
    EVERY_TEXT,
    Complement,
    Concatenation,
    Intersection,
    Language,
    Lexeme,
    Recursion,
    Repetition,
    Union,
    concatenation,
    union,
)
from app.grammar.inputs.rust_regexes import between_slashes, read_regex, read_text
from app.grammar.rules import BYTES, UNBOUNDED, Unenforceable
from app.prompt import InputGrammar

_TOKEN = re.compile(
    r"""(?P<skipped>(\#|//)[^\n]*|[ \t\r]+)
    |(?P<string>"(\\.|[^"\\\n])*"i?)
    |(?P<regex>/(\\.|[^/\\])+/[imslux]*)
    |(?P<name>!?[_?]?[a-z][_a-z0-9-]*|_?[A-Z][_A-Z0-9-]*)
    |(?P<number>0[xX][0-9a-fA-F]+|[+-]?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?)
    |(?P<json>%(json|regex|llguidance)\s*)
    |(?P<foreign><[^<>\s]+>|@[\w-]+)
    |(?P<mark>%(ignore|import|lark|if)|->|\.\.|::|[\s\S])""",
    re.VERBOSE,
)
_HEX_ESCAPE = re.compile(r"\\(x|.)")
_QUOTED_SOURCE = re.compile(r"\n *\d+ \| .*", re.DOTALL)
_MAX_MESSAGE_LENGTH = 300
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_ENDS_OF_SEQUENCE = {"", "\n", "|", "&", "->", "%if", ")", "]"}

_DECIMAL, _EXPONENT = r"(\d+\.\d*|\.\d+)", r"([eE][+-]?\d+)"
_FLOAT = rf"({_DECIMAL}{_EXPONENT}?|\d+{_EXPONENT})"
# Lark's `common` terminals, as llguidance defines them.
COMMON = {
    name: pattern.replace(r"\d", "[0-9]")
    for name, pattern in {
        "DIGIT": r"\d",
        "HEXDIGIT": "[0-9a-fA-F]",
        "INT": r"\d+",
        "SIGNED_INT": r"[+-]?\d+",
        "DECIMAL": _DECIMAL,
        "_EXP": _EXPONENT,
        "FLOAT": _FLOAT,
        "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
        "NUMBER": rf"\d+|{_FLOAT}",
        "SIGNED_NUMBER": rf"[+-]?(\d+|{_FLOAT})",
        "ESCAPED_STRING": r'"([^"\\]|\\.)*"',
        "LCASE_LETTER": "[a-z]",
        "UCASE_LETTER": "[A-Z]",
        "LETTER": "[a-zA-Z]",
        "WORD": "[a-zA-Z]+",
        "CNAME": "[a-zA-Z_][a-zA-Z0-9_]*",
        "WS_INLINE": r"[ \t]+",
        "WS": r"[ \t\f\r\n]+",
        "CR": r"\r",
        "LF": r"\n",
        "NEWLINE": r"(\r?\n)+",
        "SH_COMMENT": "#.*",
        "CPP_COMMENT": "//.*",
        "C_COMMENT": r"/\*([^*]|\*+[^*/])*\*+/",
        "SQL_COMMENT": "--.*",
    }.items()
}


class ReadGrammar(NamedTuple):
    """A grammar's language, which holds more texts than it should if anything is `relaxed`.

    `native` is the grammar as llguidance takes it. A free part is any text, in place of `%json` or the like.
    """

    language: Language
    relaxed: frozenset[str]
    native: str
    ignores_text: bool = False
    has_free_parts: bool = False


class _Token(NamedTuple):
    kind: str
    text: str


@cache
def read_input_grammar(grammar: InputGrammar) -> ReadGrammar:
    """Read a grammar. Raises `Unenforceable` if it is not valid."""
    if grammar.syntax == "regex":
        native = _checked(f"start: {between_slashes(grammar.definition)}")
        return ReadGrammar(Lexeme(read_regex(grammar.definition)), frozenset(), native)
    tokens = list(_tokens(grammar.definition))
    if any(token.kind == "foreign" for token in tokens):
        raise Unenforceable("it names a token or another grammar, and an input is only text")
    native = _checked(_native_text(tokens))
    reader = _Reader([token for token in tokens if token.kind != "skipped"])
    language = reader.start()
    return ReadGrammar(
        language, frozenset(reader.relaxed), native, bool(reader.ignored), reader.has_free_parts
    )


def _checked(text: str) -> str:
    try:
        native = LLMatcher.grammar_from_lark(text)
    except UnicodeError:
        raise Unenforceable("it holds half of a surrogate pair") from None
    if error := LLMatcher.validate_grammar(native, BYTES, limits=LIMITS):
        cause = " ".join(_QUOTED_SOURCE.sub("", error).split())
        if len(cause) > _MAX_MESSAGE_LENGTH:
            cause = f"{cause[: _MAX_MESSAGE_LENGTH // 2]}...{cause[-_MAX_MESSAGE_LENGTH // 2 :]}"
        raise Unenforceable(cause)
    return native


def _tokens(text: str) -> Iterator[_Token]:
    at = 0
    while found := _TOKEN.match(text, at):
        kind, at = str(found.lastgroup), found.end()
        if kind == "json":
            try:
                at = json.JSONDecoder().raw_decode(text, at)[1]
            except ValueError as error:
                raise Unenforceable(f"{found[0].strip()} is not followed by JSON: {error}") from None
        token = text[found.start() : at]
        if kind == "string":
            token = _HEX_ESCAPE.sub(lambda escape: r"\u00" if escape[1] == "x" else escape[0], token)
        yield _Token(kind, token)


def _native_text(tokens: list[_Token]) -> str:
    """The grammar, spelled so that llguidance 1.7 reads `a~2..3`, and a comment between two options.

    It is to read bytes and not a model's tokens, so `max_tokens` is lifted.
    """
    parts: list[str] = []
    last_two = "", ""
    for kind, text in tokens:
        while text == "\n" and parts and not parts[-1].strip(" \t\r"):
            parts.pop()
        if kind == "skipped":
            parts.append(text if text.isspace() else "")
            continue
        parts.append(str(UNBOUNDED) if last_two == ("max_tokens", "=") else " .." if text == ".." else text)
        last_two = last_two[1], text
    return "".join(parts)


class _Reader:
    """Reads the definitions that `start` needs. In a rule, each terminal is followed by what is ignored."""

    def __init__(self, tokens: list[_Token]) -> None:
        self.relaxed: set[str] = set()
        self.has_free_parts = False
        self._tokens = [*tokens, _Token("mark", "")]
        self._at = 0
        # Where each definition goes on after its name, and where each `%ignore` does.
        self._places: dict[str, int] = {}
        self.ignored: list[int] = []
        self._read: dict[str, Language] = {}
        self._find_definitions()

    def start(self) -> Language:
        """The language. llguidance ignores no text before the first terminal, or once nothing can follow."""
        language = self._named("start")
        return self._without_last_gap(language) if self.ignored and self._has_final_terminal() else language

    def _has_final_terminal(self) -> bool:
        """Whether `start` ends in a terminal that stands nowhere else, such as a semicolon."""
        texts = [token.text.lstrip("!?") or token.text for token in self._tokens]
        end = self._places["start"]
        while texts[end] not in ("\n", ""):
            end += 1
        end -= 1 + (texts[end - 1] == "?")
        kind, text = self._tokens[end]
        is_defined = kind == "name" and text.isupper()
        return (is_defined or kind == "string") and texts.count(text) + texts.count("start") == 2 + is_defined

    def _find_definitions(self) -> None:
        while self._next:
            kind, text = self._advance()
            if text == "%import":
                self._import()
            elif kind == "json":
                options = json.loads(text.removeprefix("%llguidance"))
                if not isinstance(options, dict) or options.get("allow_invalid_utf8"):
                    raise Unenforceable("%llguidance must be an object, without allow_invalid_utf8")
            elif text == "%ignore" or kind == "name":
                if kind == "name":
                    self._places[text.lstrip("!?")] = self._at
                else:
                    self.ignored.append(self._at)
                while self._takes_bar() or self._next not in ("\n", ""):
                    self._skip_one()

    def _import(self) -> None:
        self._advance()
        if self._takes("."):
            name = self._advance().text
            self._read[self._advance().text if self._takes("->") else name] = read_regex(COMMON[name])
            return
        while self._advance().text != ")":
            name = self._advance().text
            self._read[name] = read_regex(COMMON[name])

    @cached_property
    def _gap(self) -> Language:
        """What may stand after a terminal."""
        options = []
        for place in self.ignored:
            at, self._at = self._at, place
            options.append(Lexeme(self._options(in_rule=False)))
            self._at = at
        return Repetition(union(*options))

    def _terminal(self, body: Language) -> Language:
        """A terminal, where it stands in a rule."""
        return Concatenation((Lexeme(body), self._gap)) if self.ignored else Lexeme(body)

    def _without_last_gap(self, language: Language) -> Language:
        match language:
            case Concatenation((*parts, last)):
                return concatenation(*parts, EMPTY if last is self._gap else self._without_last_gap(last))
            case Repetition(body, min_count, 1):
                return Repetition(self._without_last_gap(body), min_count, 1)
        return language

    def _named(self, name: str) -> Language:
        if name not in self._read:
            at, self._at = self._at, self._places[name]
            itself = self._read[name] = Recursion(EMPTY)
            body = self._options(in_rule=False) if name.isupper() and self._takes(":") else self._rule()
            self._read[name] = itself.body = _as_loops(body, itself)
            self._at = at
        return self._read[name]

    def _rule(self) -> Language:
        """Read a rule from after its name."""
        if self._takes("::"):
            self.relaxed.add("rule_parameters")
            self._advance()
        attributes: dict[str, Language] = {}
        while self._advance().text != ":":
            if self._next not in (":", "]"):
                key = self._advance().text
                has_value = self._takes("=")
                attributes[key] = self._atom(in_rule=False) if key in ("stop", "suffix") else EMPTY
                while has_value and self._next not in (",", "]"):
                    self._advance()
        if "max_tokens" in attributes:
            self.relaxed.add("rule_max_tokens")
        if attributes.keys().isdisjoint(("stop", "suffix", "lazy", "max_tokens", "temperature")):
            return self._options(in_rule=True)
        body = concatenation(self._options(in_rule=False), attributes.get("suffix", EMPTY))
        if "suffix" in attributes or "lazy" in attributes:
            longer = concatenation(body, Repetition(ANY_CHARACTER, 1))
        elif attributes.get("stop", EMPTY) is not EMPTY:
            longer = concatenation(EVERY_TEXT, attributes["stop"], EVERY_TEXT)
        else:
            return self._terminal(body)
        return self._terminal(Intersection((body, Complement(longer))))

    def _options(self, *, in_rule: bool) -> Language:
        options: list[Language] = []
        while not options or self._takes_bar():
            terms = [self._sequence(in_rule=in_rule)]
            while self._takes("&"):
                terms.append(self._sequence(in_rule=in_rule))
            options.append(terms[0] if len(terms) == 1 else Intersection(tuple(terms)))
            if self._takes("->"):
                self._advance()
            if self._takes("%if"):
                self._skip_call()
        return union(*options)

    def _sequence(self, *, in_rule: bool) -> Language:
        parts = []
        while self._next not in _ENDS_OF_SEQUENCE:
            atom = self._atom(in_rule=in_rule)
            counts = self._counts()
            parts.append(Repetition(atom, *counts) if counts else atom)
        return concatenation(*parts)

    def _counts(self) -> tuple[int, int | None] | None:
        if self._next in _COUNTS:
            return _COUNTS[self._advance().text]
        if self._next == "~" and self._tokens[self._at + 1].kind == "number":
            self._advance()
            low = int(self._advance().text)
            return low, int(self._advance().text) if self._takes("..") else low
        if not self._takes("{"):
            return None
        low = 0 if self._next == "," else int(self._advance().text)
        high: int | None = low
        if self._takes(","):
            high = None if self._next == "}" else int(self._advance().text)
        self._advance()
        return low, high

    def _atom(self, *, in_rule: bool) -> Language:
        kind, text = self._advance()
        if text in ("(", "["):
            inner = self._options(in_rule=in_rule)
            self._advance()
            return inner if text == "(" else Repetition(inner, 0, 1)
        if text in self._places and not text.isupper():
            if self._takes("::"):
                self._skip_call()
            return self._named(text)
        if text in ('""', '""i'):
            return EMPTY
        body = self._terminal_atom(kind, text)
        return self._terminal(body) if in_rule else body

    def _terminal_atom(self, kind: str, text: str) -> Language:
        if text == "~":
            return Complement(self._atom(in_rule=False))
        if kind == "name":
            return self._named(text)
        if kind == "regex":
            return read_regex(*text[1:].rsplit("/", 1))
        if kind == "string" and self._takes(".."):
            low, high = (ord(json.loads(each)) for each in (text, self._advance().text))
            return read_regex(rf"[\x{{{low:x}}}-\x{{{high:x}}}]")
        if kind == "string":
            return read_text(json.loads(text.removesuffix("i")), ignore_case=text.endswith("i"))
        if text == "%lark":
            self._skip_one()
        self.relaxed.add("grammar_" + next(each for each in ("json", "regex", "lark") if each in text[:6]))
        self.has_free_parts = True
        return EVERY_TEXT

    @property
    def _next(self) -> str:
        return self._tokens[self._at].text

    def _advance(self) -> _Token:
        self._at += 1
        return self._tokens[self._at - 1]

    def _takes(self, text: str) -> bool:
        found = self._next == text
        self._at += found
        return found

    def _takes_bar(self) -> bool:
        """Take a `|`, which may be on a later line."""
        at = self._at
        while self._tokens[at].text == "\n":
            at += 1
        if self._tokens[at].text == "|":
            self._at = at + 1
        return self._at > at

    def _skip_one(self) -> None:
        """Skip a token, or a pair of brackets with all that is in them."""
        depth = int(self._next in ("(", "{"))
        if self._next not in ("\n", ""):
            self._advance()
        while depth:
            text = self._advance().text
            depth += (text in ("(", "{")) - (text in (")", "}"))

    def _skip_call(self) -> None:
        """Skip a parameter or a condition: a value, or a function and its arguments."""
        if self._advance().kind == "name" and self._next == "(":
            self._skip_one()


def _as_loops(body: Language, itself: Recursion) -> Language:
    """A rule's body, with recursion at either end turned into a repetition."""
    before, middle, after = [], [], []
    for option in body.options if isinstance(body, Union) else [body]:
        match option:
            case Concatenation((first, *parts)) if first is itself:
                after.append(concatenation(*parts))
            case Concatenation((*parts, last)) if last is itself:
                before.append(concatenation(*parts))
            case Concatenation((*parts, Repetition(last, 0, 1))) if last is itself:
                before.append(concatenation(*parts))
                middle.append(before[-1])
            case _:
                middle.append(option)
    if not before and not after:
        return body
    loops = [[Repetition(union(*options))] if options else [] for options in (before, after)]
    return concatenation(*loops[0], union(*middle), *loops[1])
