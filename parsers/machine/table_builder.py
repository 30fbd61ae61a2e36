"""Builds a family's table of states and rules from its `Reasoning` and its `CallSyntax`.

An output passes through the states of table.py, and through those below for each call:

    START -> REASONING -> ANSWER -> CONTENT
    any but START -> ENVELOPE, PARAMETERS or ARGUMENTS -> CLOSING -> BETWEEN -> the next call, or ANSWER

A call's *head* is what follows its opener, up to its arguments. An *envelope* is a JSON object that holds
both the name and the arguments. The parser, grammars and thinking budgets all follow this table. Only the
parser adds the rules of `repairs` to it.
"""

import re
from dataclasses import replace

from parsers.family import Family, Reasoning
from parsers.machine.markers import (
    BODY,
    COLON,
    DIGITS,
    END,
    GAP,
    ID,
    KEY,
    LABEL,
    NAME,
    QUOTE,
    WORD,
    Ahead,
    Capture,
    Either,
    Marker,
    Run,
    literals,
    loose,
    maybe,
)
from parsers.machine.table import ANSWER, CONTENT, REASONING, START, Do, If, Rule, State, Table, Text
from parsers.syntax import PLACEHOLDER, BareKeys, CallSyntax, Elements, Json, Keywords, Tagged

# The states inside and between calls. A syntax has only those that its notation needs.
ENVELOPE = "envelope"  # Among the members of a JSON object that holds a name and arguments.
PARAMETERS = "parameters"  # Among tagged parameters.
ARGUMENTS = "arguments"  # In arguments that one reader takes whole.
VALUE = "value"  # In the value of a tagged parameter, or of an envelope's member.
STRING = "string"  # In a string whose quotes are markers.
CLOSING = "closing"  # After the arguments and before the call's closer.
BETWEEN = "between"  # After a call, where another one or the section's closer may follow.

_FUNCTION_TYPE = (QUOTE, "type", QUOTE, GAP, ":", GAP, QUOTE, "function", QUOTE)
_PLACEHOLDERS: dict[str, Marker] = {"{index}": DIGITS, "{number}": DIGITS, "{id}": ID, "{name}": WORD}
_QUOTED = Run("[^\"'\\\\\\n\\ud800-\\udfff]", 256)


def table_of(family: Family, *, calls: bool) -> Table:
    """The family's table. Without `calls`, the markup of calls is text."""
    if calls and family.calls:
        return {**text_states(family.reasoning, family.calls), **_call_states(family.calls)}
    return text_states(family.reasoning, None)


def marker_texts(family: Family) -> set[str]:
    """The fixed texts that the family's markers are made of."""
    rules = [rule for state in table_of(family, calls=True).values() for rule in state.rules]
    return {text for rule in rules for text in literals(rule.marker)}


def text_states(reasoning: Reasoning | None, syntax: CallSyntax | None) -> Table:
    """The states outside calls: before, inside and after the reasoning."""
    openings = _opening_rules(syntax) if syntax else {}
    content = State(Text.CONTENT, openings.get(CONTENT, ()))
    table = {ANSWER: State(Text.GAP, openings.get(ANSWER, ()), Rule((), CONTENT)), CONTENT: content}
    if reasoning is None:
        return table
    table[START] = State(Text.GAP, (Rule(reasoning.opener, REASONING),), Rule((), ANSWER))
    table[REASONING] = State(Text.REASONING, (Rule(reasoning.closer, ANSWER), *openings.get(REASONING, ())))
    for name, rules in reasoning.rules.items():
        state = table.get(name, content)
        table[name] = replace(state, rules=(*rules, *state.rules))
    return table


def _opening_rules(syntax: CallSyntax) -> dict[str, tuple[Rule, ...]]:
    """The rules that begin a call, by state. Each takes an opener together with the head after it."""
    section, opener = spellings(syntax, "section_opener"), spellings(syntax, "opener")
    whole = section or opener
    if section and opener:
        whole = (section, GAP, opener)
    if syntax.unmarked:
        marked: tuple[Rule, ...] = ()
        if syntax.announcers:
            marked = (_begin_call(syntax, (Either(*syntax.announcers), GAP, whole)),)
        leading = _begin_call(syntax, whole, _plain_head(syntax), If.DECLARED)
        return {ANSWER: (*marked, leading), CONTENT: marked, REASONING: marked}
    marked = (_begin_call(syntax, whole),)
    if not whole:  # The head is that of a message, so it stands only where one begins.
        return {ANSWER: marked}
    if isinstance(syntax.arguments, Tagged) and not syntax.after_name.strip():
        # Nothing marks the end of the name, so at the end of the output only a declared one is whole.
        marked += (_begin_call(syntax, whole, (NAME, Ahead((GAP, END))), If.DECLARED),)
    leading_repairs, later_repairs = _unwrapped_call_rules(syntax)
    return {ANSWER: marked + leading_repairs, CONTENT: marked + later_repairs, REASONING: marked}


def _unwrapped_call_rules(syntax: CallSyntax) -> tuple[tuple[Rule, ...], tuple[Rule, ...]]:
    """The rules for a call that lacks its outermost wrapper: at the start of an answer, and within one."""
    opener = spellings(syntax, "opener")
    if opener and spellings(syntax, "section_opener"):
        leading = later = _begin_call(syntax, opener, only=If.DECLARED)
    elif isinstance(syntax.arguments, Json) and syntax.arguments.envelope and syntax.closer:
        # Prose may well show such an object, so there it takes the closer to make it a call.
        leading = _begin_call(syntax, (), _plain_head(syntax), If.DECLARED)
        later = _begin_call(syntax, (), ("{", Ahead((GAP, name_and_follower(syntax.arguments)))), If.CLOSED)
    elif isinstance(syntax.arguments, Tagged | Elements) and syntax.before_name.strip():
        follows = Ahead((GAP, Either(_after_head(syntax), END)))
        leading = later = _begin_call(syntax, (), (syntax.head or _name_marker(syntax), follows), If.DECLARED)
    else:
        return (), ()
    return (replace(leading, is_repair=True),), (replace(later, is_repair=True),)


def _begin_call(
    syntax: CallSyntax, opener: Marker, head: Marker | None = None, only: If | None = None
) -> Rule:
    """The rule that begins a call at `opener` and then `head`, or the syntax's usual head."""
    marker = (opener, BODY, head or head_of(syntax))
    if has_envelope(syntax):
        return Rule(marker, ENVELOPE, (Do.BEGIN_CALL,), only)
    if isinstance(syntax.arguments, Tagged):
        return Rule(marker, PARAMETERS, (Do.BEGIN_CALL, Do.NAME_CALL), only)
    return Rule(marker, ARGUMENTS, (Do.BEGIN_CALL, Do.NAME_CALL, Do.READ_ARGUMENTS), only)


def head_of(syntax: CallSyntax) -> Marker:
    """The marker for a call's head. For an envelope, that is only its opening brace."""
    if has_envelope(syntax):
        return (GAP, "{", maybe("{"), Ahead((GAP, QUOTE)))
    if syntax.head and syntax.opener:
        return syntax.head
    return (GAP, syntax.head or _name_marker(syntax))


def _name_marker(syntax: CallSyntax) -> Marker:
    """The marker for `before_name NAME after_name`."""
    before = _with_placeholders(syntax.before_name)
    if before and syntax.before_name[-1].isspace():
        before = (before, GAP)
    if not syntax.after_name.strip():
        return (before, NAME, Ahead((GAP, _after_head(syntax))))
    # Other spellings are for a call without arguments.
    ending = Ahead((GAP, _any_of(spellings(syntax, "after_arguments"), spellings(syntax, "closer"))))
    shorter = [(loose(text), ending) for text in syntax.also.get("after_name", ())]
    after = (GAP, Either(_with_placeholders(syntax.after_name), *shorter))
    follower = syntax.after_name[0]
    if before and follower in '">\n':
        # A name that is closed off on both sides may hold spaces.
        return (before, Capture("name", LABEL), after)
    if follower in "/:@$":
        return (before, Capture("name", Run(WORD.characters.replace(follower, ""), WORD.limit)), after)
    return (before, NAME, after)


def _with_placeholders(text: str) -> Marker:
    """The marker for a text of the head, which takes whatever stands for its placeholders."""
    first, *rest = PLACEHOLDER.split(text)
    if not rest:
        return loose(first)
    parts = [loose(first)]
    for placeholder, following in zip(rest[::2], rest[1::2], strict=True):
        parts += [GAP, _PLACEHOLDERS[placeholder], GAP, loose(following)]
    return tuple(parts)


def _after_head(syntax: CallSyntax) -> Marker:
    """The marker for the start of the arguments, or for the end of a call without any."""
    match style := syntax.arguments:
        case Keywords():
            return "("
        case Tagged():
            first = style.head or loose(style.before_key)
        case Elements():
            first = style.prefix + "<"
        case _:
            first = "{"
    endings = (spellings(syntax, "after_arguments"), spellings(syntax, "closer"))
    return Either(first, *(ending for ending in endings if ending))


def _plain_head(syntax: CallSyntax) -> Marker | None:
    """The head of an envelope with no opener before it. None where the usual head will do."""
    if not (isinstance(style := syntax.arguments, Json) and style.envelope):
        return None
    return envelope_start(syntax, style)


def envelope_start(syntax: CallSyntax, style: Json) -> Marker:
    """The marker for the brace of an object that begins as a call does. Other JSON is not held back."""
    beginnings = [name_and_follower(style), arguments_key(style), _FUNCTION_TYPE]
    if first_key := re.match(r'\s*{\s*("\w+")', syntax.before_name.replace(f'"{style.name_key}"', "")):
        beginnings.append(first_key[1])
    return (GAP, "{", Ahead((GAP, Either(*beginnings))))


def _call_states(syntax: CallSyntax) -> Table:
    """The states inside and between calls."""
    if isinstance(syntax.arguments, Json) and syntax.arguments.envelope:
        inside = envelope_states(syntax, syntax.arguments)
    elif isinstance(syntax.arguments, Tagged):
        inside = _tagged_states(syntax, syntax.arguments)
    elif isinstance(syntax.arguments, Elements):
        inside = _element_states(syntax, syntax.arguments)
    else:
        inside = _object_states(syntax)
    return {**inside, CLOSING: _closing_state(syntax), BETWEEN: _between_state(syntax)}


def _object_states(syntax: CallSyntax) -> Table:
    """The states for arguments that are one object: JSON, keywords or bare keys."""
    rules = interrupting_rules(syntax, "after_arguments", "opener", "section_closer")
    done = Rule((), CLOSING, (Do.END_ARGUMENTS,))
    if not isinstance(style := syntax.arguments, BareKeys):
        return {ARGUMENTS: State(Text.VALUE, rules, done)}
    return {
        ARGUMENTS: State(Text.VALUE, (Rule(style.quote, STRING, (Do.TOGGLE_STRING,)), *rules), done),
        STRING: State(Text.VALUE, (Rule(style.quote, ARGUMENTS, (Do.TOGGLE_STRING,)),), done),
    }


def interrupting_rules(syntax: CallSyntax, *fields: str) -> tuple[Rule, ...]:
    """The rules by which the syntax's markers, outside strings, end arguments that the model left open."""
    markers = spellings(syntax, "opener")
    if syntax.closer:
        markers = _spellings_of_any(syntax, "closer", *fields)
    return _present(Rule(Ahead(markers), CLOSING, (Do.END_ARGUMENTS,)))


def envelope_states(syntax: CallSyntax, style: Json) -> Table:
    """The states among the members of an envelope, and in their values."""

    def key(name: Marker) -> Marker:
        return (QUOTE, name, QUOTE, GAP, ":", GAP)

    members = (
        Rule(",", ENVELOPE),
        Rule("}", CLOSING, (Do.END_ARGUMENTS,)),
        Rule(
            (name_key(style), QUOTE, Capture("name", _QUOTED), QUOTE), ENVELOPE, (Do.NAME_CALL,), If.UNNAMED
        ),
        Rule(arguments_key(style), VALUE, (Do.READ_ARGUMENTS,)),
        Rule(_FUNCTION_TYPE, ENVELOPE),
        *(Rule((key(name), Either((QUOTE, _QUOTED, QUOTE), WORD)), ENVELOPE) for name in style.ignored_keys),
        Rule((key("function"), "{"), ENVELOPE, only=If.UNNAMED),
        Rule((key(Capture("key", "id")), QUOTE, ID, QUOTE), ENVELOPE, (Do.SET_ID,), If.FOREIGN_KEY),
        Rule(
            (key(Either("args", "input", "params")), Ahead("{")), VALUE, (Do.READ_ARGUMENTS,), is_repair=True
        ),
        # Any other member is an argument that the model wrote outside its object.
        Rule(key(Capture("key", _QUOTED)), VALUE, (Do.READ_JSON_VALUE,), is_repair=True),
    )
    return {
        ENVELOPE: State(Text.GAP, members, Rule((), CLOSING, (Do.END_ARGUMENTS,), is_repair=True)),
        VALUE: State(Text.VALUE, interrupting_rules(syntax, "opener"), Rule((), ENVELOPE, (Do.END_VALUE,))),
    }


def _tagged_states(syntax: CallSyntax, style: Tagged) -> Table:
    """The states among tagged parameters, and in their values."""
    head = parameter_head(style)
    padding: Marker = maybe(style.padding) if style.padding else ()
    before_value, after_value = padding, padding
    if style.wrapper:
        before_value, after_value = (padding, maybe(style.wrapper[0])), (maybe(style.wrapper[1]), padding)
    ending = _spellings_of_any(syntax, "after_arguments", "closer")
    among = (
        Rule((head, before_value), VALUE, (Do.READ_BARE_VALUE,)),
        Rule(Ahead(ending), CLOSING, (Do.END_ARGUMENTS,)),
        Rule(Ahead(("{", GAP, Either(QUOTE, "}"))), ARGUMENTS, (Do.READ_ARGUMENTS,), is_repair=True),
    )
    closed = (after_value, style.closer, Ahead((GAP, Either(head, ending, END))))
    within = [
        Rule(closed, PARAMETERS, (Do.END_VALUE,)),
        Rule((padding, Ahead(_certain_end(syntax))), PARAMETERS, (Do.END_VALUE,), is_repair=True),
    ]
    if style.padding:
        # A line that begins a parameter which the call still lacks shows that a closer was forgotten.
        actions = (Do.END_VALUE, Do.READ_BARE_VALUE)
        within.append(Rule((style.padding, head, padding), VALUE, actions, If.MISSING_KEY, is_repair=True))
    return {
        PARAMETERS: State(Text.GAP, among, Rule((), CLOSING, (Do.END_ARGUMENTS,), is_repair=True)),
        VALUE: State(Text.VALUE, tuple(within)),
        **_object_states(syntax),
    }


def parameter_head(style: Tagged) -> Marker:
    """The marker for all of a tagged parameter that stands before its value."""
    if style.head:
        return style.head
    before, _, after = style.after_key.partition("{type}")
    key: Marker = KEY
    if before and re.match(LABEL.characters, before):
        # What follows the key could be part of one, so a key is a plain word.
        key = (GAP, Capture("key", Run(r"[\w.\-$]", WORD.limit)), GAP)
    if style.types:
        return (loose(style.before_key), key, _spaced(before), GAP, Capture("type", WORD), after)
    return (loose(style.before_key), key, _spaced(before), maybe(before.removeprefix(before.rstrip())))


def _certain_end(syntax: CallSyntax) -> Marker:
    """The marker for a call's end, with enough after it to end a value whose own closer is missing."""
    next_call = (spellings(syntax, "opener"), GAP, loose(syntax.before_name.partition("{")[0]) or WORD)
    following = Either(END, next_call, spellings(syntax, "section_closer") or END)
    closed = (spellings(syntax, "closer"), GAP, following)
    last = spellings(syntax, "after_arguments")
    if last:
        return (last, GAP, Either(closed, END))
    return closed


def _spaced(text: str) -> Marker:
    """The marker for `text` with any whitespace between adjacent tags, which models put there unasked."""
    return loose(text.replace("><", ">\n<"))


def _element_states(syntax: CallSyntax, style: Elements) -> Table:
    rules = _present(
        Rule(Ahead(_spellings_of_any(syntax, "closer", "section_closer")), CLOSING, (Do.END_ARGUMENTS,)),
        Rule((style.prefix + "</", KEY, ">"), ARGUMENTS, (Do.CLOSE_ELEMENT,)),
        Rule((style.prefix + "<", KEY, ">"), ARGUMENTS, (Do.OPEN_ELEMENT,)),
    )
    return {ARGUMENTS: State(Text.VALUE, rules)}


def _closing_state(syntax: CallSyntax) -> State:
    """The state after a call's arguments, which waits for its closer."""
    rules = [Rule(spellings(syntax, "closer"), BETWEEN, (Do.END_CALL,))]
    if not has_envelope(syntax):
        rules.append(Rule(spellings(syntax, "after_arguments"), CLOSING, (Do.NOTE_ENDING,)))
    if "}}" in syntax.after_arguments:
        rules.append(Rule("}", CLOSING))
    else:
        rules.append(Rule("}", CLOSING, (Do.GUESS,), is_repair=True))
    if syntax.closer:
        rules.append(Rule("]", CLOSING, (Do.GUESS,), is_repair=True))
        rules.append(Rule(Either(",", ";"), CLOSING, is_repair=True))
    unclosed = Rule((), BETWEEN, (Do.END_CALL,), is_repair=not closer_is_optional(syntax))
    return State(Text.GAP, _present(*rules), unclosed)


def _between_state(syntax: CallSyntax) -> State:
    """The state after a call, which waits for the next one or for the section's closer."""
    opener, separator = spellings(syntax, "opener"), spellings(syntax, "separator")
    if separator:
        opener = (maybe(separator, GAP), opener)
    # A call with neither an opener nor a section around it has to name a declared tool, as the first did.
    only = If.DECLARED if syntax.unmarked and not syntax.section_opener else None
    rules = [_begin_call(syntax, opener, only=only)]
    if section_closer := spellings(syntax, "section_closer"):
        rules.append(Rule((maybe(separator, GAP), section_closer), ANSWER))
    rules.append(Rule(spellings(syntax, "closer"), BETWEEN))
    return State(Text.GAP, _present(*rules), Rule((), ANSWER))


def has_envelope(syntax: CallSyntax) -> bool:
    return isinstance(syntax.arguments, Json) and syntax.arguments.envelope


def closer_is_optional(syntax: CallSyntax) -> bool:
    return "" in syntax.texts("closer")


def spellings(syntax: CallSyntax, field: str) -> Marker:
    """The marker for any way to write one of the syntax's texts. A blank text gives the empty marker."""
    return _any_of(*(loose(text) for text in sorted(syntax.texts(field), key=len, reverse=True)))


def name_key(style: Json) -> Marker:
    return (QUOTE, Either(*dict.fromkeys((style.name_key, "name"))), QUOTE, GAP, COLON, GAP)


def arguments_key(style: Json) -> Marker:
    keys = dict.fromkeys((style.arguments_key, "arguments", "parameters"))
    return (QUOTE, Either(*keys), QUOTE, GAP, COLON)


def name_and_follower(style: Json) -> Marker:
    """The marker for an envelope's name, with enough after it to show that the object is a call."""
    return (name_key(style), QUOTE, WORD, QUOTE, GAP, Either("}", (",", GAP, arguments_key(style))))


def _spellings_of_any(syntax: CallSyntax, *fields: str) -> Marker:
    return _any_of(*(spellings(syntax, field) for field in fields))


def _any_of(*markers: Marker) -> Marker:
    """Any of the markers that aren't empty. With none of those, the empty marker."""
    if options := [marker for marker in markers if marker]:
        return Either(*options)
    return ()


def _present(*rules: Rule) -> tuple[Rule, ...]:
    """The rules, without those for texts that the syntax lacks."""
    return tuple(rule for rule in rules if rule.marker not in ((), Ahead(())))
