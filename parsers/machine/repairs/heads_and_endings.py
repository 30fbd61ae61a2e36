"""Repairs before and after a call's arguments.

There are too many ways to damage a head for a marker each. So a damaged head is read piece by piece, on
trial, in two states that pass over the family's own tags, words and signs in any order. `HEAD` waits for the
name of a declared tool, and `NAMED` for the start of its arguments. Anything else makes it all text again.
That is how prose that quotes a tag stays prose.

After a well-formed head, other text may be the arguments, written raw. The call then stays on trial in `RAW`,
and passes if its closer comes with nothing but markup after it.

Markup is dropped there. Other text after the arguments is held in `LEFTOVER`. If the call's closer follows,
the text stood inside the call, which is then broken. If none does, the closer was left out, and the text may
be prose.
"""

from dataclasses import replace

from parsers.machine.markers import (
    BODY,
    COLON,
    DIGITS,
    END,
    GAP,
    NAME,
    QUOTE,
    Ahead,
    Capture,
    Either,
    Marker,
    Run,
    loose,
    maybe,
)
from parsers.machine.repairs.markup_pieces import (
    ANY_CHARACTER,
    FENCE,
    JUNK_CLOSER,
    NEAR_VALUE_CLOSER,
    MarkupPieces,
    TableEditor,
    one_of,
    redirected,
    repair,
)
from parsers.machine.repairs.object_arguments import OBJECT, envelope_style
from parsers.machine.repairs.tagged_arguments import OWN_TAG, damaged_parameter
from parsers.machine.table import ANSWER, CONTENT, Do, If, Rule, State, Text, When
from parsers.machine.table_builder import (
    ARGUMENTS,
    BETWEEN,
    CLOSING,
    ENVELOPE,
    PARAMETERS,
    closer_is_optional,
    envelope_start,
    has_envelope,
    name_and_follower,
    name_key,
    parameter_head,
    spellings,
)
from parsers.syntax import BareKeys, Elements, Json, Keywords, Tagged

HEAD = "head"
NAMED = "named"
RAW = "raw"

_NO_CALL = Rule((), ANSWER, (Do.END_CALL,))
_PROVE = (Do.TRUST, Do.PROVE_CALL)
_SIGNS = {"=", ":", '"', "'", "?", "name"}
_ARGUMENTS = Either("arguments", "args", "parameters")
_LANGUAGE = (Run("[A-Za-z_]", 16), Ahead(Either(Run(r"\s", 1), "{")))
_JSON_OBJECT = ("{", GAP, Either(QUOTE, "}"))


def repair_heads(table: TableEditor, markup: MarkupPieces) -> None:
    if isinstance(markup.syntax.arguments, Tagged | Elements):
        for name in (ANSWER, CONTENT, BETWEEN):
            table.set_rules(name, *map(_waiting_for_arguments, table.states[name].rules))
    tagged = [*_name_on_a_line(markup), *_begun_by_a_tag(markup)]
    table.append(CONTENT, *tagged)
    table.append(ANSWER, *tagged, *_begun_by_no_tag(markup))
    # A list of JSON objects goes on.
    start = envelope_start(markup.syntax, envelope_style(markup))
    table.append(BETWEEN, repair((maybe(",", GAP), BODY, start), ENVELOPE, Do.BEGIN_CALL, only=If.DECLARED))
    table.states[HEAD] = State(Text.GAP, _before_name(markup), _NO_CALL)
    table.states[NAMED] = State(Text.GAP, _after_name(markup), _NO_CALL)
    table.states[RAW] = State(Text.VALUE, _in_raw_text(markup))


def _waiting_for_arguments(rule: Rule) -> Rule:
    """Prose may quote a head, so a call stays on trial until its arguments begin."""
    if Do.NAME_CALL not in rule.do or rule.mends:
        return rule
    return replace(rule, to=NAMED, do=(Do.BEGIN_CALL, Do.NOTE_NAME, Do.END_HEAD))


def _name_on_a_line(markup: MarkupPieces) -> list[Rule]:
    """Where only the arguments mark the end of a name, a newline does so before raw text."""
    syntax = markup.syntax
    if syntax.after_name.strip() or not (opener := spellings(syntax, "opener")):
        return []
    head = (opener, BODY, maybe("\n"), loose(syntax.before_name), NAME, Ahead("\n"))
    return [repair(head, NAMED, Do.BEGIN_CALL, Do.NOTE_NAME, Do.END_HEAD, only=If.DECLARED)]


def _in_raw_text(markup: MarkupPieces) -> tuple[Rule, ...]:
    closed = Ahead((markup.ending, markup.is_over))
    return (
        repair(closed, CLOSING, Do.PROVE_CALL, Do.END_ARGUMENTS),
        repair(Ahead(Either(markup.ending, one_of(markup.openers | _leads(markup)))), ANSWER, Do.REJECT_CALL),
    )


def _leads(markup: MarkupPieces) -> set[str]:
    return {markup.lead(markup.syntax.before_name)} - {""}


def _begun_by_a_tag(markup: MarkupPieces) -> list[Rule]:
    tag = Either(one_of(markup.call_tags | _leads(markup)), markup.misnamed(()), markup.near_opener)
    # A parameter's tag begins no call itself, or the value after it could be taken for a name.
    stray = one_of([*markup.parameter_tags - markup.call_tags, *markup.quote])
    return [repair((maybe(stray, GAP), tag, BODY), HEAD, Do.BEGIN_CALL, only=If.DECLARED)]


def _begun_by_no_tag(markup: MarkupPieces) -> list[Rule]:
    syntax = markup.syntax
    start = envelope_start(syntax, envelope_style(markup))
    rules = [
        repair(("``", FENCE, maybe(_LANGUAGE), BODY), HEAD, Do.BEGIN_CALL, only=If.WHOLE),
        repair((maybe("[", GAP), BODY, start), ENVELOPE, Do.BEGIN_CALL, only=If.WHOLE),
    ]
    if has_envelope(syntax):
        return rules
    if syntax.before_name[:1].isalpha() and syntax.closer:
        rules.append(repair((BODY, Ahead(syntax.before_name)), HEAD, Do.BEGIN_CALL, only=If.CLOSED))
    return [*rules, repair((BODY, NAME), NAMED, Do.BEGIN_CALL, Do.NOTE_NAME, only=If.BARE_NAME)]


def _skipped(markup: MarkupPieces, state: str) -> list[Rule]:
    words = _SIGNS | _leads(markup)
    if not has_envelope(markup.syntax):
        words |= markup.head_pieces - {"{"}
    tag = Either(one_of([*markup.tags, *markup.quote]), markup.misnamed(maybe("/")), markup.near_opener)
    return [repair(tag, state, Do.SKIP, Do.TRUST), repair(one_of(words), state, Do.SKIP)]


def _before_name(markup: MarkupPieces) -> tuple[Rule, ...]:
    style = envelope_style(markup)
    tag, word = _skipped(markup, HEAD)
    return (
        repair(envelope_start(markup.syntax, style), ENVELOPE),
        repair(Ahead(name_and_follower(style)), ENVELOPE),
        repair(NAME, NAMED, Do.NOTE_NAME, only=If.DECLARED),
        tag,
        word,
        repair("[", HEAD, Do.SKIP),
    )


def _after_name(markup: MarkupPieces) -> tuple[Rule, ...]:
    syntax = markup.syntax
    own, foreign = _first_arguments(markup)
    # The name stands before an envelope that has it too.
    envelope = (
        "{",
        GAP,
        name_key(Json()),
        QUOTE,
        NAME,
        QUOTE,
        GAP,
        ",",
        GAP,
        QUOTE,
        _ARGUMENTS,
        QUOTE,
        GAP,
        ":",
    )
    rules = [repair(envelope, NAMED, Do.SKIP, only=If.SAME_NAME), *own, *foreign]
    if not has_envelope(syntax):
        rules += [
            _early_closer(markup),
            repair("/>", CLOSING, *_PROVE),
            Rule(Ahead(markup.ending), CLOSING, _PROVE),
            repair(Ahead((markup.near_closer, markup.is_over)), CLOSING, *_PROVE),
            repair(Ahead(markup.next_call), CLOSING, Do.PROVE_CALL, only=If.OTHER_NAME),
        ]
    rules += [repair(NAME, NAMED, Do.SKIP, only=If.SAME_NAME), *_skipped(markup, NAMED)]
    if "{index}" in syntax.after_name or "{number}" in syntax.after_name:
        rules.append(repair(DIGITS, NAMED, Do.SKIP))
    return (*rules, repair(Ahead(ANY_CHARACTER), RAW, Do.READ_RAW, when=When.AFTER_HEAD))


def _early_closer(markup: MarkupPieces) -> Rule:
    """A closer is stray if arguments follow it, unless they are those of a call that has lost its name."""
    marker = (one_of(markup.closers), Ahead((markup.strays, GAP, _start_of_arguments(markup))))
    if isinstance(markup.syntax.arguments, Tagged | Elements):
        return repair(marker, NAMED, Do.SKIP, only=If.MISSING_KEY)
    return repair(marker, NAMED, Do.SKIP)


def _start_of_arguments(markup: MarkupPieces) -> Marker:
    match style := markup.syntax.arguments:
        case Tagged():
            return parameter_head(style)
        case Elements():
            return (style.prefix + "<", Capture("key", Run(r"[\w.\-]", 256)), ">")
        case Keywords():
            return ("(", GAP, Either(")", (Run(r"\w", 256), GAP, COLON)))
        case BareKeys():
            return ("{", GAP, Either(QUOTE, "}", style.quote, (Run(r"[\w.\-]", 256), GAP, COLON)))
    return _JSON_OBJECT


def _first_arguments(markup: MarkupPieces) -> tuple[list[Rule], list[Rule]]:
    """The rules for arguments in the family's own notation, and for those in another."""
    style = markup.syntax.arguments
    start = Ahead(_start_of_arguments(markup))
    as_json = repair(Ahead(_JSON_OBJECT), OBJECT, Do.PROVE_CALL, Do.GUESS, Do.READ_OBJECT)
    if isinstance(style, Tagged):
        damaged = damaged_parameter(markup, style)
        return [
            Rule(start, PARAMETERS, _PROVE),
            *(repair(Ahead(head), PARAMETERS, *_PROVE, only=If.MISSING_KEY) for head in (OWN_TAG, damaged)),
        ], [as_json]
    if isinstance(style, Elements):
        return [
            repair(one_of(markup.openers), NAMED, Do.SKIP),
            Rule(start, ARGUMENTS, (Do.TRUST, Do.PROVE_CALL, Do.READ_ARGUMENTS)),
        ], [as_json]
    if isinstance(style, Json) and style.envelope:
        return [], [as_json]
    return [repair(start, ARGUMENTS, Do.PROVE_CALL, Do.GUESS, Do.READ_ARGUMENTS)], [as_json]


AFTER = "after"  # After calls, until there is text.
LEFTOVER = "leftover"

_BRACKET = Run(r"[\]})>,;]", 1)
# What is shaped like some model's special token: `<|end|>`, `<end|>`, `[/CALLS]`.
_CONTROL_TAG = Either(
    ("<", Run(r"\w", 32, required=False), Run("[|｜]", 2), Run(r"[\w▁|｜]", 48, required=False), ">"),
    ("[/", Run("[A-Z_]", 32), "]"),
)


def repair_endings(table: TableEditor, markup: MarkupPieces) -> None:
    closer = Either(markup.ending, markup.misnamed("/"), markup.near_closer)
    # Before text these may be its start, so they are markup only before more markup or the end.
    loose_ends: Marker = Either(
        JUNK_CLOSER,
        NEAR_VALUE_CLOSER,
        _CONTROL_TAG,
        _BRACKET,
        one_of(piece for piece in markup.head_pieces if len(piece) > 2),
    )
    if "```" in markup.syntax.after_arguments:
        loose_ends = Either(loose_ends, "```")
    doubtful = Either(one_of([*markup.tags, *markup.quote]), loose_ends)
    before_closer = (Either(doubtful, FENCE), Ahead((GAP, Either(closer, JUNK_CLOSER, END))))

    table.prepend(CLOSING, repair(Either(markup.tag, closer, FENCE, _BRACKET), CLOSING, when=When.ALONE))
    if markup.syntax.closer:
        table.append(CLOSING, repair(before_closer, CLOSING))
    between = table.states[BETWEEN]
    table.states[BETWEEN] = State(Text.GAP, redirected(between.rules, ANSWER, AFTER), Rule((), AFTER))
    stray = (maybe(doubtful, GAP), closer)
    table.states[AFTER] = State(
        Text.GAP,
        (
            Rule(stray, AFTER),
            Rule((doubtful, Ahead(markup.rest_is_markup)), AFTER),
            Rule((loose_ends, Ahead((GAP, doubtful))), AFTER),
        ),
        Rule((), ANSWER),
    )
    _hold_leftover(table, markup)


def _hold_leftover(table: TableEditor, markup: MarkupPieces) -> None:
    """A call ends without its closer only before what the states after it know as markup."""
    syntax = markup.syntax
    lacks_closer = not closer_is_optional(syntax)

    def exits_by(state: str) -> list[Rule]:
        rules = filter(_is_markup, table.states[state].rules)
        return [_ending_before(rule, BETWEEN, lacks_closer=lacks_closer) for rule in rules]

    # A bracket that ends a list of calls may instead be one that the arguments still lack.
    more_arguments = Ahead((Run(r"[\]})]", 16), GAP, ",", GAP, Run(r"[\w\"'{\[]", 1)))
    strays = [replace(rule, to=CLOSING, mends=True) for rule in table.states[AFTER].rules]
    exits = [
        repair(more_arguments, LEFTOVER, when=When.GUESSED),
        *exits_by(BETWEEN),
        *(rule for rule in exits_by(ANSWER) if not rule.mends),
        *strays,
        *(rule for rule in exits_by(ANSWER) if rule.mends),
    ]
    if not lacks_closer and not has_envelope(syntax):
        # The next call has lost its opener.
        next_name = Rule((NAME, GAP, Either(markup.tag, "{")), BETWEEN, only=If.BARE_NAME)
        exits.append(_ending_before(next_name, BETWEEN, lacks_closer=False))
    table.states[CLOSING] = State(
        Text.GAP, (*table.states[CLOSING].rules, *exits), Rule((), LEFTOVER, mends=lacks_closer)
    )
    rules = [_ending_before(rule, CONTENT, lacks_closer=False) for rule in table.states[CONTENT].rules]
    closed = Rule(Ahead(markup.ending), CLOSING, (Do.GIVE_UP,))
    table.states[LEFTOVER] = State(Text.LEFTOVER, (closed, *rules))


def _is_markup(rule: Rule) -> bool:
    return rule.only not in (If.WHOLE, If.BARE_NAME) and rule.when is None


def _ending_before(rule: Rule, to: str, *, lacks_closer: bool) -> Rule:
    """A rule that ends the call where `rule` would match, and leaves the marker to be read again."""
    return Rule(rule.marker, to, (Do.LEAVE_MARKER, Do.END_CALL), rule.only, mends=lacks_closer or rule.mends)
