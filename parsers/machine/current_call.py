"""The call that the machine is reading, and the declared tools against which it is read.

`CurrentCall` does the rules' actions and decides the call's outcome. `Tools` has its name and its schema.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from parsers.arguments.base_reader import ArgumentReader, ArgumentsWriter
from parsers.arguments.literal import LiteralReader
from parsers.arguments.object_reader import ObjectReader, RawTextReader, SchemaTypedReader
from parsers.arguments.tagged_values import QUOTED, BareValueReader, ElementReader
from parsers.machine.lexer import Program
from parsers.machine.table import Do, Rule
from parsers.machine.table_builder import closer_is_optional, has_envelope
from parsers.parser_events import Outcome
from parsers.schema import Schema
from parsers.syntax import BareKeys, Elements, Json, Keywords, Tagged

_STRING = frozenset({"string"})
_JSON = frozenset({"integer", "number", "boolean", "null", "object", "array", QUOTED})
# OpenAI's models learned their tools in this namespace, and others learned from their transcripts.
_NAMESPACE = "functions."
# The index of an id, or the slash of a self-closing tag.
_SUFFIX = re.compile(r"(:[0-9]*|\s*/)\Z")


class Tools(Mapping[str, Any]):
    """The tools that a request declares: each one's schema, by name.

    A schema is read when its tool is first called, unless `index` has done so. Parsers that are given the
    same `Tools` read each schema once among them.
    """

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        self._parameters = parameters
        self._schemas: dict[str, Schema] = {}

    def __getitem__(self, name: str) -> Any:
        return self._parameters[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._parameters)

    def __len__(self) -> int:
        return len(self._parameters)

    def __contains__(self, name: object) -> bool:
        return name in self._parameters

    def index(self, name: str, checkpoint: Callable[[], None]) -> None:
        """Do now all the reading that grows with the size of a tool's schema. `checkpoint` may raise."""
        self._schemas[name] = Schema.of(self._parameters[name], checkpoint)

    def has_name_starting_with(self, text: str) -> bool:
        return any(name.startswith(text) for name in self._parameters)

    def resolve_name(self, written: str, before_name: str = "") -> str:
        """The declared tool that `written` names, perhaps with markup at its edges. Or else `written`."""
        if written in self:
            return written
        name = _SUFFIX.sub("", written)
        for prefix in (before_name.strip(), before_name.partition("<")[0], _NAMESPACE, "="):
            if name not in self:
                name = name.removeprefix(prefix)
        if name in self:
            return name
        return written

    def schema(self, name: str) -> Schema:
        if name not in self._schemas:
            self._schemas[name] = Schema.of(self._parameters.get(name))
        return self._schemas[name]


class CurrentCall:
    """One call's name, id and arguments so far, and the reader of the value that is open."""

    def __init__(self, program: Program, tools: Tools, start: int) -> None:
        assert program.syntax and program.audit
        self._audit = program.audit
        self._syntax = syntax = program.syntax
        self._style = syntax.arguments
        self._tools = tools
        self._plain_text = program.scanner.plain_text
        self._has_object = False
        self._object_is_closed = False  # The model has closed an object of arguments.
        self._arguments_ended = False
        self._lacks_ending = bool(syntax.after_arguments.strip()) and not has_envelope(syntax)
        self.arguments = ArgumentsWriter()
        self.mistakes = self.arguments.mistakes
        self.name: str | None = None
        self.id: str | None = None
        self.reader: ArgumentReader | None = None
        # Where the part of the body that no event covers yet begins.
        self.cursor = start

    @property
    def schema(self) -> Schema:
        return self._tools.schema(self.name or "")

    @property
    def is_declared(self) -> bool:
        return self.name is not None and self.name in self._tools

    @property
    def reads_raw_text(self) -> bool:
        reader = self.reader
        return isinstance(reader, RawTextReader) or (isinstance(reader, ObjectReader) and reader.is_raw)

    def set_name(self, written: str, call_id: str | None) -> None:
        """Name the call after the declared tool that `written` means. Any other spelling is a mistake."""
        self.name = self._tools.resolve_name(written.strip(), self._syntax.before_name)
        if self.name == written.strip():
            self.id = call_id or self.id
        else:
            self.mistakes.note()

    def act(self, action: Do, rule: Rule, found: re.Match[str] | None) -> None:
        """Do one of a rule's actions. `found` is the rule's marker, and None where the rule has none."""
        if action is Do.READ_ARGUMENTS:
            self._read_arguments()
        elif action is Do.END_VALUE:
            self._end_value(self._plain_text(found[0]) if found and rule.is_repair else None)
        elif action is Do.END_ARGUMENTS:
            self._end_arguments(is_guess=rule.is_repair)
        elif action is Do.GUESS:
            self.mistakes.guess_structure()
        elif action is Do.NOTE_ENDING:
            self._note_ending()
        elif found and isinstance(self.reader, ObjectReader):
            self._act_in_object(self.reader, action, found)
        elif found:
            self._act_on_marker(action, found)

    def read_raw_text(self, start: str) -> None:
        """Read what follows as raw text in place of arguments. It begins with `start`."""
        self.reader = RawTextReader(self.arguments)
        self.reader.write(self._plain_text(start))

    def claim(self, leftover: str, *, is_last: bool, truncated: bool) -> bool:
        """Take text that follows the arguments, unless it is prose. Taking it breaks the call."""
        text = self._plain_text(leftover)
        # A closer that may be left out is a stop token, so it does follow the last text.
        is_enclosed = is_last and not truncated and self._syntax.closer and closer_is_optional(self._syntax)
        if not is_enclosed and self._audit.is_prose(text, self.mistakes, truncated=truncated):
            return False
        self.mistakes.give_up()
        self.arguments.raw_texts.append(text)
        return True

    def stop(self) -> None:
        """Note that the model has ended its output in the call."""
        syntax = self._syntax
        ends_with_output = closer_is_optional(syntax) and not syntax.section_closer
        self.mistakes.note(not ends_with_output)
        is_ended_text = self.reads_raw_text and ends_with_output and not syntax.after_arguments
        if self.reader and self.reader.may_go_on and not is_ended_text:
            self.mistakes.give_up()
        if not self._arguments_ended:
            self._end_arguments(is_guess=True)

    def end(self) -> Outcome:
        """Audit the call, and close its arguments if it may be run."""
        self._end_arguments(is_guess=False)
        if self._lacks_ending:
            self._misplace_ending()
        value = self._audit.confirmed(self.arguments, self.schema)
        if self.mistakes.found and not self.is_declared:
            value = None  # The name may be part of the damage, and there is no schema to check it by.
        if value is None:
            self.arguments.leave_open()
            return Outcome.BROKEN
        self.arguments.close_as(value)
        return Outcome.REPAIRED if self.mistakes.found else Outcome.WHOLE

    def cut(self) -> Outcome:
        """End the call where a limit ended the output. It is cut unless its arguments were complete."""
        if not self.reader and (self._object_is_closed or self._arguments_ended):
            self._lacks_ending = False
            return self.end()
        if self.reader:
            self.reader.cut()
        self.arguments.leave_open()
        return Outcome.CUT

    def _act_in_object(self, reader: ObjectReader, action: Do, found: re.Match[str]) -> None:
        fields = found.groupdict()
        if reader.is_raw:
            reader.write(self._plain_text(found[0]))
        elif action is Do.TOGGLE_STRING:
            reader.toggle_string()
        elif action is Do.OPEN_OBJECT:
            reader.write("{" + found[0])
        elif action is Do.OPEN_STRING:
            reader.write(":")
            reader.toggle_string()
            reader.literal.supply_opening_quote()
            reader.write(self._plain_text(fields["text"]))
        elif action is Do.END_STRING:
            self._end_string(reader, fields.get("brackets") or "", fields.get("comma") or "")

    def _end_string(self, reader: ObjectReader, brackets: str, comma: str) -> None:
        """End a string that lacks its closing quote, at the right place among the `brackets` after it."""
        # The last of the brackets close what is open. Any others are the string's own, as in `a[0]`.
        closing = reader.literal.depth - 1
        if not comma:
            after = self._syntax.after_arguments + self._syntax.section_closer
            closing = reader.literal.depth + after.count("}") + after.count("]")
        own = max(len(brackets) - closing, 0)
        reader.write(brackets[:own])
        reader.literal.end_string()
        reader.write(brackets[own:] + comma)

    def _act_on_marker(self, action: Do, found: re.Match[str]) -> None:
        plain_text = self._plain_text
        match action, self.reader:
            case Do.SET_ID, _:
                self.id = found["id"]
            case Do.READ_JSON_VALUE, _:
                self.mistakes.move_key(key := plain_text(found["key"]))
                self.arguments.add(key)
                self.reader = LiteralReader(self.arguments.out, self.mistakes)
            case Do.READ_BARE_VALUE, _:
                self._read_bare_value(found["key"], found.groupdict().get("type"))
            case Do.READ_OBJECT, _:
                self._read_object(ObjectReader(self.arguments, value_starts=None))
            case Do.OPEN_ELEMENT, ElementReader() as reader:
                reader.open_element(found["key"].strip(), plain_text(found[0]))
            case Do.CLOSE_ELEMENT, ElementReader() as reader:
                reader.close_element(found["key"].strip(), plain_text(found[0]))

    def _read_arguments(self) -> None:
        style, out = self._style, self.arguments.out
        if isinstance(style, Elements):
            self.reader = ElementReader(self.arguments, self.schema, style.item)
            return
        python = isinstance(style, Keywords) or (isinstance(style, Json) and style.python)
        literal = LiteralReader(
            out, self.mistakes, python=python, bare_keys=isinstance(style, Keywords | BareKeys)
        )
        if isinstance(style, Keywords | BareKeys) and style.by_schema:
            literal = SchemaTypedReader(out, self.mistakes, self.schema, python=python)
        value_starts: str | None = ""
        if self._syntax.has_outer_object:
            # In an outer object, a string is a value. So is anything that the name has yet to follow.
            value_starts = "\"'" if self.name else None
        self._read_object(ObjectReader(self.arguments, literal, value_starts=value_starts))

    def _read_object(self, reader: ObjectReader) -> None:
        if self._has_object:
            self.mistakes.give_up()  # It may add to the first one, or replace it.
        self.reader, self._has_object = reader, True

    def _read_bare_value(self, key: str, stated_type: str | None) -> None:
        style, out = self._style, self.arguments.out
        assert isinstance(style, Tagged)
        key = key.strip()
        for character, entity in reversed(style.entities):
            key = key.replace(entity, character)
        self.arguments.add(key)
        if style.quotes_strings:
            self.reader = BareValueReader(out, self.mistakes, _JSON, lambda _: False)
        elif stated_type is None:
            schema = self.schema.member(key)
            self.reader = BareValueReader(out, self.mistakes, schema.types, schema.lists)
        else:
            types = _STRING if stated_type == style.types.get("string") else _JSON
            self.reader = BareValueReader(out, self.mistakes, types, lambda _: False)

    def _end_value(self, marker: str | None) -> None:
        """Close the open reader. `marker` is what ends a bare value, if that is not simply its closer."""
        reader, self.reader = self.reader, None
        if reader is None:
            return
        self._object_is_closed = reader.done and isinstance(reader, ObjectReader)
        reader.close()
        if isinstance(reader, BareValueReader) and isinstance(self._style, Tagged) and marker is not None:
            is_closed = marker.strip() == self._style.closer
            if not is_closed and (text := reader.string) is not None:
                self.mistakes.guess_end(text, marker)

    def _end_arguments(self, *, is_guess: bool) -> None:
        self.mistakes.note(is_guess)
        if is_guess and not isinstance(self._style, Tagged | Elements):
            self.mistakes.guess_structure()
        self._end_value("")
        self._arguments_ended = True

    def _note_ending(self) -> None:
        if not self._lacks_ending:
            self._misplace_ending()
        self._lacks_ending = False

    def _misplace_ending(self) -> None:
        """Note that `after_arguments` is missing or doubled. If it is a brace, another may be at fault."""
        self.mistakes.note()
        if self._syntax.has_outer_object:
            self.mistakes.guess_structure()
