"""Repairs before a call's arguments, and after them.

Heads. There are too many ways to damage a head for a marker each. So a damaged head is read piece by piece,
as a tentative call, in two states that pass over the family's own tags, words and signs in any order.
`_BEFORE_NAME` waits for the name of a declared tool, and `AFTER_NAME` for the start of its arguments.
Anything else makes it all text again. That is how prose that quotes a tag stays prose.

After a well-formed head, other text may be the arguments, written raw. The call then stays tentative in
`RAW_TEXT`, and proves itself if its closer comes with nothing but markup after it.

Endings. Markup that is left over after the arguments, between calls or after the last one is dropped. Other
text after the arguments is held in `_LEFTOVER`. If the call's closer follows, the text stood inside the call,
which is then broken. If none does, the closer was left out, and the text may be prose.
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
    ANY_XML_CLOSER,
    BACKTICKS,
    NEAR_VALUE_CLOSER,
    PLAIN_KEY,
    MarkupPieces,
    TableEditor,
    one_of,
    redirected,
    repair,
)
from parsers.machine.repairs.object_arguments import FOREIGN_OBJECT, envelope_style
from parsers.machine.repairs.tagged_arguments import KEY_AS_TAG, damaged_parameter_head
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

_BEFORE_NAME = "before name"  # In a damaged head.
AFTER_NAME = "after name"  # In a head, whole or damaged, whose arguments have not begun.
RAW_TEXT = "raw text"  # In text that follows a well-formed head in place of arguments.
_LEFTOVER = "leftover"  # In text that follows the arguments in place of the closer.
_AFTER_CALLS = "after calls"  # Until there is text.

# A tentative call that ends in its head is text.
_REJECT = Rule((), ANSWER, (Do.END_CALL,))
# The family's own markup proves a call, even one that began with a bare name.
_PROVE_BY_MARKUP = (Do.TRUST, Do.PROVE_CALL)
# What may stand in a damaged head of any family.
_HEAD_WORDS = {"=", ":", '"', "'", "?", "name"}
_FENCE_LANGUAGE = (Run("[A-Za-z_]", 16), Ahead(Either(Run(r"\s", 1), "{")))
_JSON_OBJECT = ("{", GAP, Either(QUOTE, "}"))
_STRAY_SIGN = Run(r"[\]})>,;]", 1)
# What looks like some model's special token: `<|end|>`, `<end|>`, `[/CALLS]`.
_CONTROL_TAG = Either(
    ("<", Run(r"\w", 32, required=False), Run("[|｜]", 2), Run(r"[\w▁|｜]", 48, required=False), ">"),
    ("[/", Run("[A-Z_]", 32), "]"),
)


def repair_heads(table: TableEditor, markup: MarkupPieces) -> None:
    """Add the rules for calls whose head is damaged, or that stand alone with no markers at all."""
    if isinstance(markup.syntax.arguments, Tagged | Elements):
        for state in (ANSWER, CONTENT, BETWEEN):
            table.set_rules(state, *map(_tentative_until_arguments, table.rules(state)))
    anywhere = [*_begun_by_a_name_on_its_line(markup), _begun_by_a_tag(markup)]
    table.append(CONTENT, *anywhere)
    table.append(ANSWER, *anywhere, *_begun_by_no_tag(markup))
    # A list of envelopes goes on.
    next_envelope = (maybe(",", GAP), BODY, envelope_start(markup.syntax, envelope_style(markup)))
    table.append(BETWEEN, repair(next_envelope, ENVELOPE, Do.BEGIN_CALL, only=If.DECLARED))
    table.states[_BEFORE_NAME] = State(Text.GAP, _rules_before_name(markup), _REJECT)
    table.states[AFTER_NAME] = State(Text.GAP, _rules_after_name(markup), _REJECT)
    table.states[RAW_TEXT] = State(Text.VALUE, _rules_in_raw_text(markup))


def _tentative_until_arguments(rule: Rule) -> Rule:
    """Change a rule for a well-formed head so that it proves no call yet, since prose may quote a head."""
    if Do.NAME_CALL not in rule.do or rule.is_repair:
        return rule
    return replace(rule, to=AFTER_NAME, do=(Do.BEGIN_CALL, Do.NOTE_NAME, Do.END_HEAD))


def _begun_by_a_name_on_its_line(markup: MarkupPieces) -> list[Rule]:
    """The rule that ends a name at a newline, where only arguments would and raw text follows instead."""
    syntax = markup.syntax
    if syntax.after_name.strip() or not (opener := spellings(syntax, "opener")):
        return []
    head = (opener, BODY, maybe("\n"), loose(syntax.before_name), NAME, Ahead("\n"))
    return [repair(head, AFTER_NAME, Do.BEGIN_CALL, Do.NOTE_NAME, Do.END_HEAD, only=If.DECLARED)]


def _begun_by_a_tag(markup: MarkupPieces) -> Rule:
    """The rule by which any of a call's tags, or a near miss of its opener, begins a damaged head."""
    tag = Either(
        one_of(markup.call_tags | _start_of_name_tag(markup)), markup.misnamed_wrapper(()), markup.near_opener
    )
    # A parameter's tag begins no call itself, or the value after it could be taken for a name.
    stray = one_of([*markup.parameter_tags - markup.call_tags, *markup.quotes])
    return repair((maybe(stray, GAP), tag, BODY), _BEFORE_NAME, Do.BEGIN_CALL, only=If.DECLARED)


def _begun_by_no_tag(markup: MarkupPieces) -> list[Rule]:
    """The rules for a call that begins an answer without an opener. It must end as only a call would."""
    syntax = markup.syntax
    code_fence = ("``", BACKTICKS, maybe(_FENCE_LANGUAGE), BODY)
    bare_envelope = (maybe("[", GAP), BODY, envelope_start(syntax, envelope_style(markup)))
    rules = [
        repair(code_fence, _BEFORE_NAME, Do.BEGIN_CALL, only=If.WHOLE),
        repair(bare_envelope, ENVELOPE, Do.BEGIN_CALL, only=If.WHOLE),
    ]
    if has_envelope(syntax):
        return rules
    if syntax.before_name[:1].isalpha() and syntax.closer:
        # The head begins with a word, as Gemma's `call:` does.
        rules.append(repair((BODY, Ahead(syntax.before_name)), _BEFORE_NAME, Do.BEGIN_CALL, only=If.CLOSED))
    return [*rules, repair((BODY, NAME), AFTER_NAME, Do.BEGIN_CALL, Do.NOTE_NAME, only=If.BARE_NAME)]


def _rules_before_name(markup: MarkupPieces) -> tuple[Rule, ...]:
    style = envelope_style(markup)
    return (
        # An envelope follows, with or without its brace.
        repair(envelope_start(markup.syntax, style), ENVELOPE),
        repair(Ahead(name_and_follower(style)), ENVELOPE),
        repair(NAME, AFTER_NAME, Do.NOTE_NAME, only=If.DECLARED),
        *_skip_head_pieces(markup, _BEFORE_NAME),
        repair("[", _BEFORE_NAME, Do.SKIP),
    )


def _rules_after_name(markup: MarkupPieces) -> tuple[Rule, ...]:
    syntax = markup.syntax
    # As in `tide {"name": "tide", "arguments":`.
    name_member = (name_key(Json()), QUOTE, NAME, QUOTE)
    arguments_key = (QUOTE, Either("arguments", "args", "parameters"), QUOTE, GAP, ":")
    envelope_with_name_again = ("{", GAP, name_member, GAP, ",", GAP, arguments_key)
    rules = [
        repair(envelope_with_name_again, AFTER_NAME, Do.SKIP, only=If.SAME_NAME),
        *_begin_own_arguments(markup),
        # The arguments are JSON, whatever the family's notation is.
        repair(Ahead(_JSON_OBJECT), FOREIGN_OBJECT, Do.PROVE_CALL, Do.GUESS, Do.READ_OBJECT),
    ]
    if not has_envelope(syntax):
        rules += [_skip_closer_before_arguments(markup), *_end_without_arguments(markup)]
    rules += [repair(NAME, AFTER_NAME, Do.SKIP, only=If.SAME_NAME), *_skip_head_pieces(markup, AFTER_NAME)]
    if "{index}" in syntax.after_name or "{number}" in syntax.after_name:
        rules.append(repair(DIGITS, AFTER_NAME, Do.SKIP))
    return (*rules, repair(Ahead(ANY_CHARACTER), RAW_TEXT, Do.READ_RAW, when=When.AFTER_HEAD))


def _skip_head_pieces(markup: MarkupPieces, state: str) -> list[Rule]:
    """The rules that pass over one tag, or one word or sign. Only a tag is evidence of a call."""
    words = _HEAD_WORDS | _start_of_name_tag(markup)
    if not has_envelope(markup.syntax):
        words |= markup.head_words - {"{"}
    tag = Either(
        one_of([*markup.tags, *markup.quotes]), markup.misnamed_wrapper(maybe("/")), markup.near_opener
    )
    return [repair(tag, state, Do.SKIP, Do.TRUST), repair(one_of(words), state, Do.SKIP)]


def _begin_own_arguments(markup: MarkupPieces) -> list[Rule]:
    """The rules that prove a call where arguments in the family's own notation begin."""
    style = markup.syntax.arguments
    start = Ahead(_start_of_arguments(markup))
    if isinstance(style, Tagged):
        return [
            Rule(start, PARAMETERS, _PROVE_BY_MARKUP),
            *(
                repair(Ahead(head), PARAMETERS, *_PROVE_BY_MARKUP, only=If.MISSING_KEY)
                for head in (KEY_AS_TAG, damaged_parameter_head(markup, style))
            ),
        ]
    if isinstance(style, Elements):
        return [
            # First, since an opener looks like an element.
            repair(one_of(markup.openers), AFTER_NAME, Do.SKIP),
            Rule(start, ARGUMENTS, (*_PROVE_BY_MARKUP, Do.READ_ARGUMENTS)),
        ]
    if has_envelope(markup.syntax):
        return []
    return [repair(start, ARGUMENTS, Do.PROVE_CALL, Do.GUESS, Do.READ_ARGUMENTS)]


def _skip_closer_before_arguments(markup: MarkupPieces) -> Rule:
    """The rule that drops a closer if arguments follow, unless they are of a call that has lost its name."""
    marker = (one_of(markup.closers), Ahead((markup.stray_tags, GAP, _start_of_arguments(markup))))
    if isinstance(markup.syntax.arguments, Tagged | Elements):
        return repair(marker, AFTER_NAME, Do.SKIP, only=If.MISSING_KEY)
    return repair(marker, AFTER_NAME, Do.SKIP)


def _end_without_arguments(markup: MarkupPieces) -> list[Rule]:
    """The rules for a call that ends after its name: at `/>`, a closer, a near miss or another call."""
    return [
        repair("/>", CLOSING, *_PROVE_BY_MARKUP),
        Rule(Ahead(markup.any_closer), CLOSING, _PROVE_BY_MARKUP),
        repair(Ahead((markup.near_closer, markup.call_is_over)), CLOSING, *_PROVE_BY_MARKUP),
        repair(Ahead(markup.next_call), CLOSING, Do.PROVE_CALL, only=If.OTHER_NAME),
    ]


def _rules_in_raw_text(markup: MarkupPieces) -> tuple[Rule, ...]:
    last_closer = (markup.any_closer, markup.call_is_over)
    other_markup = Either(markup.any_closer, one_of(markup.openers | _start_of_name_tag(markup)))
    return (
        repair(Ahead(last_closer), CLOSING, Do.PROVE_CALL, Do.END_ARGUMENTS),
        repair(Ahead(other_markup), ANSWER, Do.REJECT_CALL),
    )


def _start_of_name_tag(markup: MarkupPieces) -> set[str]:
    """The start of the tag that holds the name, such as `<function`, if the syntax has such a tag."""
    return {markup.tag_start(markup.syntax.before_name)} - {""}


def _start_of_arguments(markup: MarkupPieces) -> Marker:
    match style := markup.syntax.arguments:
        case Tagged():
            return parameter_head(style)
        case Elements():
            return (style.prefix + "<", Capture("key", PLAIN_KEY), ">")
        case Keywords():
            return ("(", GAP, Either(")", (Run(r"\w", 256), GAP, COLON)))
        case BareKeys():
            return ("{", GAP, Either(QUOTE, "}", style.quote, (PLAIN_KEY, GAP, COLON)))
    return _JSON_OBJECT


def repair_endings(table: TableEditor, markup: MarkupPieces) -> None:
    """Add the rules for what is left over after a call's arguments, between calls and after the last one."""
    closer = Either(markup.any_closer, markup.misnamed_wrapper("/"), markup.near_closer)
    long_head_words = one_of(word for word in markup.head_words if len(word) > 2)
    fragment: Marker = Either(ANY_XML_CLOSER, NEAR_VALUE_CLOSER, _CONTROL_TAG, _STRAY_SIGN, long_head_words)
    if "```" in markup.syntax.after_arguments:
        fragment = Either(fragment, "```")
    # Before text this may be that text's start, so it is markup only before more markup or the end.
    tag_or_fragment = Either(one_of([*markup.tags, *markup.quotes]), fragment)

    # A call that must stand alone may still have markup, or the end of its code fence, after it.
    any_markup = Either(markup.any_tag, closer, BACKTICKS, _STRAY_SIGN)
    table.prepend(CLOSING, repair(any_markup, CLOSING, when=When.ALONE))
    if markup.syntax.closer:
        closer_follows = Ahead((GAP, Either(closer, ANY_XML_CLOSER, END)))
        table.append(CLOSING, repair((Either(tag_or_fragment, BACKTICKS), closer_follows), CLOSING))

    # From the last call, the way back to the answer leads through a state that drops markup.
    between = redirected(table.rules(BETWEEN), ANSWER, _AFTER_CALLS)
    table.states[BETWEEN] = State(Text.GAP, between, Rule((), _AFTER_CALLS))
    dropped = (
        (maybe(tag_or_fragment, GAP), closer),
        (tag_or_fragment, Ahead(markup.output_is_over)),
        (fragment, Ahead((GAP, tag_or_fragment))),
    )
    table.states[_AFTER_CALLS] = State(
        Text.GAP, tuple(Rule(marker, _AFTER_CALLS) for marker in dropped), Rule((), ANSWER)
    )
    _hold_leftover(table, markup)


def _hold_leftover(table: TableEditor, markup: MarkupPieces) -> None:
    """End a call without its closer only before what the later states know as markup. Hold other text."""
    syntax = markup.syntax
    needs_closer = not closer_is_optional(syntax)

    def end_before_markup_of(state: str) -> list[Rule]:
        rules = filter(_is_certainly_markup, table.rules(state))
        return [_end_call_before(rule, BETWEEN, is_repair=needs_closer) for rule in rules]

    # A bracket that ends a list of calls may instead be one that the arguments still lack, as in `], "days"`.
    more_arguments = Ahead((Run(r"[\]})]", 16), GAP, ",", GAP, Run(r"[\w\"'{\[]", 1)))
    before_answer = end_before_markup_of(ANSWER)
    exits = [
        repair(more_arguments, _LEFTOVER, when=When.GUESSED),
        *end_before_markup_of(BETWEEN),
        *(rule for rule in before_answer if not rule.is_repair),
        # What would be dropped after the call is dropped within it too.
        *(replace(rule, to=CLOSING, is_repair=True) for rule in table.rules(_AFTER_CALLS)),
        *(rule for rule in before_answer if rule.is_repair),
    ]
    if not needs_closer and not has_envelope(syntax):
        # The next call has lost its opener.
        next_name = Rule((NAME, GAP, Either(markup.any_tag, "{")), BETWEEN, only=If.BARE_NAME)
        exits.append(_end_call_before(next_name, BETWEEN, is_repair=False))
    table.states[CLOSING] = State(
        Text.GAP, (*table.rules(CLOSING), *exits), Rule((), _LEFTOVER, is_repair=needs_closer)
    )

    closer_after_all = Rule(Ahead(markup.any_closer), CLOSING, (Do.GIVE_UP,))
    as_in_content = [_end_call_before(rule, CONTENT, is_repair=False) for rule in table.rules(CONTENT)]
    table.states[_LEFTOVER] = State(Text.LEFTOVER, (closer_after_all, *as_in_content))


def _is_certainly_markup(rule: Rule) -> bool:
    """Whether the rule's marker is markup wherever it stands, as a code fence or a bare name is not."""
    return rule.only not in (If.WHOLE, If.BARE_NAME) and rule.when is None


def _end_call_before(rule: Rule, to: str, *, is_repair: bool) -> Rule:
    """A rule that ends the call where `rule` would match, and leaves the marker to be read again."""
    return Rule(
        rule.marker, to, (Do.LEAVE_MARKER, Do.END_CALL), rule.only, is_repair=is_repair or rule.is_repair
    )
