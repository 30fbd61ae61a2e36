"""Tool calls in a family's own syntax."""

import json
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from app.errors import Refusal
from app.generation.constraints.arguments import arguments_rule
from app.generation.constraints.markup import Markup
from app.generation.constraints.pattern_rules import regex_rule
from app.generation.constraints.request import ToolUse
from app.generation.constraints.rules import Symbol, Symbols, TooLarge, Unenforceable, literal
from parsers import CallSyntax, Family, Parser, Vocabulary

_ANY_OBJECT = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_WORD = re.compile(r"[A-Za-z_][\w-]{0,127}")
_BYTES = Vocabulary([bytes([byte]) for byte in range(256)])


class Calls:
    """Strict tools keep to their schemas. With `all_schemas` so do the others, where that can be done."""

    def __init__(self, markup: Markup, family: Family, use: ToolUse, all_schemas: bool) -> None:
        assert family.calls
        self._markup = markup
        self._rules = markup.rules
        self._family = family
        self._syntax: CallSyntax = family.calls
        self._use = use
        self._all_schemas = all_schemas
        self._free: Symbol | None = None

    def rule(self) -> Symbol:
        """One call or several, with the markup around them."""
        syntax, spell, rules = self._syntax, self._markup.spell, self._rules
        functions = [tool["function"] for tool in self._use.tools]
        named = [
            self._named(function) for function in functions if self._use.name in (None, function["name"])
        ]
        call = [
            *spell(syntax.opener + syntax.before_name),
            rules.choice(*named),
            *spell(syntax.after_arguments),
        ]
        # A named function is called once, as at OpenAI.
        several = self._use.parallel and self._use.name is None
        more = [rules.repeat([*spell(syntax.closer), self._separator(), *call])] if several else []
        return rules.choice([*spell(syntax.section_opener), *call, *more, self._ending()])

    def _separator(self) -> Symbol:
        separator = self._syntax.separator
        return self._rules.choice(*map(self._markup.spell, (separator, separator.strip() or "\n")))

    def _ending(self) -> Symbol:
        syntax = self._syntax
        others = [text.replace("\n", "") for text in syntax.also.get("section_closer", ())]
        endings = [syntax.closer + text for text in (syntax.section_closer, *others)]
        # Such a closer may be a stop token, as gpt-oss's is, and those are allowed only where the rules end.
        endings += [""] * ("" in syntax.also.get("closer", ()))
        return self._rules.choice(*map(self._markup.spell, endings))

    def _named(self, function: Mapping[str, Any]) -> Symbols:
        name, number = function["name"], regex_rule(self._rules, "0|[1-9][0-9]{0,3}")
        try:
            self._check(name)
            arguments = self._arguments(function)
        except TooLarge:
            raise
        except Unenforceable as error:
            raise Refusal(f"The tool {name[:80]!r} can't be enforced: {error}.", param="tools") from None
        first, *counted = map(self._markup.spell, re.split("{index}|{number}", self._syntax.after_name))
        return [literal(name), *first, *(symbol for text in counted for symbol in (number, *text)), arguments]

    def _arguments(self, function: Mapping[str, Any]) -> Symbol:
        make = partial(arguments_rule, self._markup, self._syntax, check_key=partial(self._check, "tool"))
        if function.get("strict") or self._all_schemas:
            try:
                return make(_parameters(function))
            except Unenforceable as error:
                if function.get("strict") or isinstance(error, TooLarge):
                    raise
        self._free = self._free or make(_ANY_OBJECT)
        return self._free

    def _check(self, name: str, key: str = "key") -> None:
        """Syntaxes have no escapes for names and keys, so an unusual one is tried on the parser."""
        if _WORD.fullmatch(name) and _WORD.fullmatch(key):
            return
        self._rules.spend(symbols=50)
        text = self._family.write_calls([(name, {key: "value"}, None)])
        calls = Parser(self._family, _BYTES, tools={name: {}}).parse(text.encode()).calls
        if [(call.name, json.loads(call.arguments)) for call in calls] != [(name, {key: "value"})]:
            raise Unenforceable(f"this model's calls can't spell {(name if key == 'key' else key)[:80]!r}")


def _parameters(function: Mapping[str, Any]) -> Any:
    """A function that declares no parameters takes none."""
    schema = function.get("parameters") or _NO_ARGUMENTS
    return _NO_ARGUMENTS | schema if isinstance(schema, dict) and schema.get("properties") == {} else schema
