"""The states inside and between calls, made from a family's call syntax."""

from parsers.engine.call_heads import (
    ARGUMENTS,
    ARGUMENTS_KEY,
    ENVELOPE,
    FUNCTION_TYPE,
    NAME_KEY,
    PARAMETERS,
    begin,
    has_envelope,
    spellings,
)
from parsers.engine.markers import (
    END,
    GAP,
    ID,
    KEY,
    QUOTE,
    WORD,
    Ahead,
    Capture,
    Either,
    Marker,
    Run,
    loose,
    maybe,
)
from parsers.engine.table import ANSWER, Do, If, Rule, State, Table, Text
from parsers.syntax import BareKeys, CallSyntax, Elements, Tagged

VALUE = "value"
STRING = "string"
CLOSING = "closing"  # After the arguments and before the call's closer.
BETWEEN = "between"

_QUOTED = Run("[^\"'\\\\\\n\\ud800-\\udfff]", 256)


def closer_is_optional(syntax: CallSyntax) -> bool:
    return "" in (syntax.closer, *syntax.also.get("closer", ()))


def call_states(syntax: CallSyntax) -> Table:
    if has_envelope(syntax):
        inside = _envelope(syntax)
    elif isinstance(syntax.arguments, Tagged):
        inside = _tagged(syntax, syntax.arguments)
    elif isinstance(syntax.arguments, Elements):
        inside = _elements(syntax, syntax.arguments)
    else:
        inside = _object(syntax)
    return {**inside, CLOSING: _closing(syntax), BETWEEN: _between(syntax)}


def _any_of(syntax: CallSyntax, *fields: str) -> Marker:
    options = [marker for field in fields if (marker := spellings(syntax, field))]
    return Either(*options) if options else ()


def _rules(*rules: Rule) -> tuple[Rule, ...]:
    """Leaves out the rules for texts that the syntax doesn't have."""
    return tuple(rule for rule in rules if rule.marker not in ((), Ahead(())))


def _closing(syntax: CallSyntax) -> State:
    closer = spellings(syntax, "closer")
    rules = _rules(
        Rule(closer, BETWEEN, (Do.END_CALL,)),
        Rule(() if has_envelope(syntax) else spellings(syntax, "after_arguments"), CLOSING),
        Rule("}", CLOSING, mends=True),
        Rule(Either("]", ",", ";") if syntax.closer else (), CLOSING, mends=True),
    )
    return State(Text.GAP, rules, Rule((), BETWEEN, (Do.END_CALL,), mends=not closer_is_optional(syntax)))


def _between(syntax: CallSyntax) -> State:
    opener, separator = spellings(syntax, "opener"), spellings(syntax, "separator")
    # A call with neither an opener nor a section around it has to name a declared tool, as the first did.
    only = If.DECLARED if syntax.unmarked and not syntax.section_opener else None
    following = begin(syntax, (maybe(separator, GAP), opener) if separator else opener, only=only)
    section_closer = spellings(syntax, "section_closer")
    rules = _rules(
        following,
        Rule((maybe(separator, GAP), section_closer) if section_closer else (), ANSWER),
        Rule(spellings(syntax, "closer"), BETWEEN),
    )
    return State(Text.GAP, rules, Rule((), ANSWER))


def _interruption(syntax: CallSyntax, *fields: str) -> Rule:
    """A marker of the syntax outside a string ends arguments that the model left open."""
    markers = _any_of(syntax, "closer", *fields) if syntax.closer else ()
    if not syntax.closer and syntax.opener:
        markers = spellings(syntax, "opener")
    return Rule(Ahead(markers), CLOSING, (Do.END_ARGUMENTS,))


def _object(syntax: CallSyntax) -> Table:
    rules = _rules(_interruption(syntax, "after_arguments", "opener", "section_closer"))
    done = Rule((), CLOSING, (Do.END_ARGUMENTS,))
    if not isinstance(style := syntax.arguments, BareKeys):
        return {ARGUMENTS: State(Text.VALUE, rules, done)}
    return {
        ARGUMENTS: State(Text.VALUE, (Rule(style.quote, STRING, (Do.TOGGLE_STRING,)), *rules), done),
        STRING: State(Text.VALUE, (Rule(style.quote, ARGUMENTS, (Do.TOGGLE_STRING,)),), done),
    }


def _envelope(syntax: CallSyntax) -> Table:
    def key(name: Marker) -> Marker:
        return (QUOTE, name, QUOTE, GAP, ":", GAP)

    members = (
        Rule(",", ENVELOPE),
        Rule("}", CLOSING, (Do.END_ARGUMENTS,)),
        Rule((NAME_KEY, QUOTE, Capture("name", _QUOTED), QUOTE), ENVELOPE, (Do.NAME_CALL,), If.UNNAMED),
        Rule(ARGUMENTS_KEY, VALUE, (Do.READ_ARGUMENTS,)),
        Rule(FUNCTION_TYPE, ENVELOPE),
        Rule((key("function"), "{"), ENVELOPE, only=If.UNNAMED),
        Rule((key(Capture("key", "id")), QUOTE, ID, QUOTE), ENVELOPE, (Do.SET_ID,), If.FOREIGN_KEY),
        Rule((key(Either("args", "input", "params")), Ahead("{")), VALUE, (Do.READ_ARGUMENTS,), mends=True),
        # Any other member is an argument that slipped out of its object.
        Rule(key(Capture("key", _QUOTED)), VALUE, (Do.READ_JSON_VALUE,), mends=True),
    )
    return {
        ENVELOPE: State(Text.GAP, members, Rule((), CLOSING, (Do.END_ARGUMENTS,), mends=True)),
        VALUE: State(
            Text.VALUE, _rules(_interruption(syntax, "opener")), Rule((), ENVELOPE, (Do.END_VALUE,))
        ),
    }


def _tagged(syntax: CallSyntax, style: Tagged) -> Table:
    before, _, after = style.after_key.partition("{type}")
    stated_type = (Capture("type", WORD), after) if style.types else ()
    head = style.head or (loose(style.before_key), KEY, _spaced(before), stated_type)
    padding = maybe(style.padding) if style.padding else ()
    ending = _any_of(syntax, "after_arguments", "closer")
    among = (
        Rule((head, padding), VALUE, (Do.READ_BARE_VALUE,)),
        Rule(Ahead(ending), CLOSING, (Do.END_ARGUMENTS,)),
        Rule(Ahead(("{", GAP, Either(QUOTE, "}"))), ARGUMENTS, (Do.READ_ARGUMENTS,), mends=True),
    )
    closed = (padding, style.closer, Ahead((GAP, Either(head, ending, END))))
    within = [
        Rule(closed, PARAMETERS, (Do.END_VALUE,)),
        Rule((padding, Ahead(_certain_end(syntax))), PARAMETERS, (Do.END_VALUE,), mends=True),
    ]
    if style.padding:
        # A line that begins a parameter which the call still lacks shows that a closer was forgotten.
        actions = (Do.END_VALUE, Do.READ_BARE_VALUE)
        within.append(Rule((style.padding, head, padding), VALUE, actions, If.MISSING_KEY, mends=True))
    return {
        PARAMETERS: State(Text.GAP, among, Rule((), CLOSING, (Do.END_ARGUMENTS,), mends=True)),
        VALUE: State(Text.VALUE, tuple(within)),
        **_object(syntax),
    }


def _certain_end(syntax: CallSyntax) -> Marker:
    """The end of a call, and enough after it to end a value whose own closer is missing."""
    next_call = (spellings(syntax, "opener"), GAP, loose(syntax.before_name) or WORD)
    following = Either(END, next_call, spellings(syntax, "section_closer") or END)
    closed = (spellings(syntax, "closer"), GAP, following)
    last = spellings(syntax, "after_arguments")
    return (last, GAP, Either(closed, END)) if last else closed


def _spaced(text: str) -> Marker:
    """Models put whitespace between adjacent tags, whether or not the template does."""
    return loose(text.replace("><", ">\n<"))


def _elements(syntax: CallSyntax, style: Elements) -> Table:
    rules = _rules(
        Rule(Ahead(_any_of(syntax, "closer", "section_closer")), CLOSING, (Do.END_ARGUMENTS,)),
        Rule((style.prefix + "</", KEY, ">"), ARGUMENTS, (Do.CLOSE_ELEMENT,)),
        Rule((style.prefix + "<", KEY, ">"), ARGUMENTS, (Do.OPEN_ELEMENT,)),
    )
    return {ARGUMENTS: State(Text.VALUE, rules)}
