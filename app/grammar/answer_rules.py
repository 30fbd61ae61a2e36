"""The rules for an answer in the format that a request asks for."""

import json
from typing import Any

from app.grammar.grammar_request import Format
from app.grammar.regexes import translate
from app.grammar.rules import MarkupRules, Symbol, TooLarge, Unenforceable, one_of
from app.grammar.schema_graph import Document
from app.grammar.schema_validation import validator_of
from app.grammar.value_rules import CompactValueRules, ValueRules
from app.grammar.xgrammar_dialects import FIRST_PLACEHOLDER, read_grammar, read_tag, translated

# For the text of a grammar or a structural tag.
MAX_GRAMMAR_LENGTH = 200_000


class AnswerRules:
    """Adds the rules for one format. `rule` then matches an answer in it.

    `id_only` are the tokens that match only by id.
    """

    def __init__(self, markup: MarkupRules, format: Format, id_only: frozenset[int]) -> None:
        # The schemas that the rules can't vouch for, by the rule that captures each one's values.
        self.to_validate: dict[Symbol, Any] = {}
        self._markup = markup
        self._rules = markup.rules
        self._format = format
        self._id_only = id_only
        self.rule = self._rule()
        if not self._rules.can_finish(self.rule):
            raise Unenforceable("it matches no text that a model can write")

    def _rule(self) -> Symbol:
        match self._format.kind, self._format.value:
            case "json_object", _:
                return self._json(Document({"type": "object"}, self._rules))
            case "json_schema", schema:
                return self._validated_json(Document(decoded(schema), self._rules))
            case "regex", str(text):
                pattern = translate(text, search=False)
                if pattern.unsupported:
                    raise Unenforceable(f"the regular expression has {pattern.unsupported}")
                return self._rules.checked(f"/{pattern.regex}/u")
            case "choice", [_, *_] as choices if all(isinstance(choice, str) for choice in choices):
                return self._rules.terminal(one_of(choices))
            case "choice", _:
                raise Unenforceable("it is not a list of one or more strings")
            case "grammar", str(text):
                check_length(text)
                return translated(read_grammar(text), self._markup, self._id_only, schema_rules=[])
            case "structural_tag", tag:
                return self._tag(decoded(tag))
        raise Unenforceable("it is not a string")

    def _json(self, document: Document) -> Symbol:
        values = CompactValueRules(document) if self._format.compact else ValueRules(document)
        return self._rules.choice([values.root()])

    def _validated_json(self, document: Document) -> Symbol:
        """The rule for a schema's values. If it admits more than the schema, it goes into `to_validate`."""
        rule = self._json(document)
        if document.relaxed:
            # This reads the subschemas of the relaxed keywords, and refuses those that are invalid.
            validator_of(document)
        if document.needs_validation:
            rule = self._rules.captured(rule)
            self.to_validate[rule] = document.root.source
        return rule

    def _tag(self, tag: Any) -> Symbol:
        check_length(json.dumps(tag))
        if not isinstance(tag, dict):
            raise Unenforceable("it is not an object")
        schema_rules: list[Symbol] = []
        format = _triggered_tags(tag) if "structures" in tag else tag.get("format")
        format = self._with_placeholders(format, schema_rules)
        return translated(read_tag(format), self._markup, self._id_only, schema_rules)

    def _with_placeholders(self, part: Any, schema_rules: list[Symbol]) -> Any:
        """A part of a structural tag, with a placeholder token for each JSON schema in it.

        xgrammar sees only the token, and our own rule for the schema is added to `schema_rules`. So a schema
        means in a tag what it does elsewhere.
        """
        if isinstance(part, list):
            return [self._with_placeholders(item, schema_rules) for item in part]
        if not isinstance(part, dict):
            return part
        if "json_schema" not in part:
            return {key: self._with_placeholders(value, schema_rules) for key, value in part.items()}
        is_plain = part.get("style", "json") == "json" and not (part.get("any_order") or part.get("excludes"))
        if part.get("type", "json_schema") != "json_schema" or not is_plain:
            # xgrammar converts it, and does not say which keywords it passes over.
            self._rules.relaxed.add("tag_json_schema")
            return part
        schema_rules.append(self._validated_json(Document(part["json_schema"], self._rules)))
        return {"type": "token", "token": FIRST_PLACEHOLDER + len(schema_rules) - 1}


def _triggered_tags(tag: dict[str, Any]) -> dict[str, Any]:
    """Convert a structural tag of the older form to the newer."""
    try:
        tags = [
            {
                "type": "tag",
                "begin": structure["begin"],
                "content": {"type": "json_schema", "json_schema": decoded(structure["schema"])},
                "end": structure["end"],
            }
            for structure in tag["structures"]
        ]
        return {"type": "triggered_tags", "triggers": tag["triggers"], "tags": tags}
    except (KeyError, TypeError):
        raise Unenforceable("it needs triggers, and a begin, a schema and an end in each structure") from None


def decoded(value: Any) -> Any:
    """A schema or a tag as an object, since it may come as JSON in a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise Unenforceable(f"it is not valid JSON: {error}") from None


def check_length(text: str) -> None:
    """Raise `TooLarge` if a grammar's text is past its limit."""
    if len(text) > MAX_GRAMMAR_LENGTH:
        raise TooLarge(f"it has more than {MAX_GRAMMAR_LENGTH} characters")
