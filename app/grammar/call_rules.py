"""The rules for tool calls, in a family's own syntax."""

import json
import re
from functools import cached_property, partial
from typing import Any

from app.errors import ApiError
from app.grammar.argument_rules import arguments_rule
from app.grammar.grammar_request import ToolUse, refusal
from app.grammar.inputs import InputRules
from app.grammar.rules import MarkupRules, Symbol, Symbols, TooLarge, Unenforceable, literal
from app.grammar.schema_graph import Document
from app.grammar.schema_validation import validator_of
from app.prompt import InputGrammar, Tool
from parsers import CallSyntax, Family, Outcome, Parser
from parsers.introspection import has_envelope
from parsers.syntax import PLACEHOLDER
from parsers.vocabulary import SINGLE_BYTES

_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_WORD = re.compile(r"[A-Za-z_][\w-]{0,127}")
_NUMBER = "/0|[1-9][0-9]{0,3}/"
_PLACEHOLDERS = {"{index}": _NUMBER, "{number}": _NUMBER, "{id}": "/[A-Za-z0-9_]{1,32}/"}
# The terminals of JSON, as `ValueRules` has them: a key, and a comma or colon with its space.
_JSON_TERMINAL = re.compile(r'("\w+"|[,:] )')


class CallRules:
    """Makes the rules for the calls that a request allows.

    Strict tools keep to their schemas. With `all_schemas` so do the others, if theirs are valid.
    """

    def __init__(self, markup: MarkupRules, family: Family, use: ToolUse, *, all_schemas: bool) -> None:
        assert family.calls
        # The tools whose arguments have to be validated.
        self.to_validate: set[str] = set()
        self._markup = markup
        self._rules = markup.rules
        self._family = family
        self._syntax: CallSyntax = family.calls
        self._use = use
        self._all_schemas = all_schemas
        # An answer in JSON may begin as an envelope does. The lexer follows both only if their terminals end
        # at the same places, so there the quotes belong to the name.
        self._quote = ""
        if has_envelope(family.calls) and family.calls.before_name[-1:] == family.calls.after_name[:1] == '"':
            self._quote = '"'

    def rule(self) -> Symbol:
        """The rule for one call or several, with the markup around them."""
        syntax, spell, rules = self._syntax, self._spell, self._rules
        named = [self._named(tool) for tool in self._use.tools if self._use.name in (None, tool.name)]
        head = syntax.opener + syntax.before_name.removesuffix(self._quote)
        call = [*self._head(head), rules.choice(*named), *spell(syntax.after_arguments)]
        # A named function is called once, as at OpenAI.
        several = self._use.parallel and self._use.name is None
        more = [rules.repeat([*spell(syntax.closer), self._separator(), *call])] if several else []
        return rules.choice([*spell(syntax.section_opener), *call, *more, self._ending()])

    def _head(self, text: str, name: str = "") -> list[Symbol]:
        """Spell a part of a call's head, with a terminal for each of its placeholders."""
        symbols = []
        for part in PLACEHOLDER.split(text):
            if part == "{name}":
                symbols.append(literal(name))
            elif part in _PLACEHOLDERS:
                symbols.append(self._rules.terminal(_PLACEHOLDERS[part]))
            else:
                symbols += self._spell(part)
        return symbols

    def _spell(self, text: str) -> list[Symbol]:
        if not self._quote:
            return self._markup.spell(text)
        symbols = []
        for part in _JSON_TERMINAL.split(text):
            symbols += [literal(part)] if _JSON_TERMINAL.fullmatch(part) else self._markup.spell(part)
        return symbols

    def _separator(self) -> Symbol:
        separator = self._syntax.separator
        return self._rules.choice(*map(self._markup.spell, (separator, separator.strip() or "\n")))

    def _ending(self) -> Symbol:
        syntax = self._syntax
        others = [text.replace("\n", "") for text in syntax.also.get("section_closer", ())]
        endings = [syntax.closer + text for text in (syntax.section_closer, *others)]
        if "" in syntax.also.get("closer", ()):
            # Such a closer may be a stop token, as gpt-oss's is, and those come only where the rules end.
            endings.append("")
        return self._rules.choice(*map(self._markup.spell, endings))

    def _named(self, tool: Tool) -> Symbols:
        """The symbols of one tool's call, from its name to the end of its arguments."""
        name = tool.name
        try:
            if not self._can_spell(name, "key"):
                raise Unenforceable("this model's calls can't spell its name")
            after_name = self._head(self._syntax.after_name.removeprefix(self._quote), name)
            return [literal(self._quote + name + self._quote), *after_name, self._arguments(tool)]
        except TooLarge:
            raise
        except Unenforceable as error:
            raise ApiError(f"The tool {name[:80]!r} can't be enforced: {error}.", param="tools") from None

    def _arguments(self, tool: Tool) -> Symbol:
        if tool.grammar:
            return self._input(tool, tool.grammar)
        is_strict = self._use.is_strict(tool)
        if not is_strict and not self._all_schemas:
            return self._any_object
        try:
            document = Document(parameters_of(tool), self._rules)
            rule = self._rule_for(document)
            if document.relaxed:
                validator_of(document)
        except Unenforceable as error:
            if is_strict or isinstance(error, TooLarge):
                raise
            return self._any_object
        if document.relaxed or (document.needs_validation and is_strict):
            self.to_validate.add(tool.name)
        return rule

    def _input(self, tool: Tool, grammar: InputGrammar) -> Symbol:
        """The rule for the arguments of a custom tool that has a grammar."""
        try:
            document, inputs = Document(tool.parameters, self._rules), InputRules(self._rules, grammar)
            rule = self._rule_for(document, inputs)
        except (Unenforceable, RecursionError) as error:
            if self._all_schemas and isinstance(error, TooLarge):
                raise  # There may be room without them.
            raise refusal("grammar", grammar.param, error) from None
        self._rules.relaxed |= inputs.relaxed
        if inputs.relaxed or document.needs_validation:
            self.to_validate.add(tool.name)
        return rule

    @cached_property
    def _any_object(self) -> Symbol:
        return self._rule_for(Document({"type": "object"}, self._rules))

    def _rule_for(self, document: Document, inputs: InputRules | None = None) -> Symbol:
        return arguments_rule(self._markup, self._syntax, document, partial(self._can_spell, "tool"), inputs)

    def _can_spell(self, name: str, key: str) -> bool:
        """Whether the parser reads this name and key back. Syntaxes have no escapes for unusual ones."""
        if _WORD.fullmatch(name) and _WORD.fullmatch(key):
            return True
        self._rules.spend(symbols=50, characters=len(literal(name + key)))
        text = self._family.write_calls([(name, {key: "value"}, None)])
        parser = Parser(self._family, SINGLE_BYTES, tools={name: {}}, constrained=True)
        calls = parser.parse(text.encode()).calls
        if any(call.outcome is not Outcome.WHOLE for call in calls):
            return False
        return [(call.name, json.loads(call.arguments)) for call in calls] == [(name, {key: "value"})]


def parameters_of(tool: Tool) -> Any:
    """The schema of a tool's arguments. A function that declares no parameters takes none."""
    schema = tool.parameters or _NO_ARGUMENTS
    if isinstance(schema, dict) and schema.get("properties") == {}:
        return _NO_ARGUMENTS | schema
    return schema
