"""The call's own tags among nested elements. `ElementReader` repairs the elements themselves."""

from parsers.machine.call_heads import ARGUMENTS
from parsers.machine.call_states import BETWEEN, CLOSING
from parsers.machine.markers import GAP, Ahead, Capture, Run, maybe, uncaptured
from parsers.machine.repairs.draft import Draft, repair
from parsers.machine.repairs.markup import Markup, one_of
from parsers.machine.table import Do, If, When
from parsers.syntax import Elements

_ELEMENT_NAME = Run(r"[\w.\-]", 256)
_ELEMENT_KEY = Capture("key", _ELEMENT_NAME)


def repair_elements(draft: Draft, markup: Markup, style: Elements) -> None:
    opener, closer = style.prefix + "<", style.prefix + "</"
    next_call = uncaptured(markup.next_call)
    text = Run(r"[^\s<\]\ud800-\udfff]", 1)
    wrapper = one_of(markup.openers | markup.closers)
    draft.prepend(
        ARGUMENTS,
        repair(Ahead(next_call), CLOSING, Do.END_ARGUMENTS),
        repair(
            (wrapper, Ahead((GAP, opener, maybe("/"), _ELEMENT_KEY, ">"))), ARGUMENTS, only=If.DECLARED_KEY
        ),
        repair((one_of(markup.openers), Ahead((GAP, markup.ending))), ARGUMENTS),
        # The opener stands after the element's text.
        repair(
            (opener, _ELEMENT_NAME, ">", closer, _ELEMENT_KEY, ">"),
            ARGUMENTS,
            Do.CLOSE_ELEMENT,
            when=When.NO_ELEMENT,
        ),
        # The closer stands before the element's text.
        repair(
            (opener, _ELEMENT_KEY, ">", closer, _ELEMENT_NAME, ">", Ahead(text)), ARGUMENTS, Do.OPEN_ELEMENT
        ),
    )
    # The prefix may begin with a bracket, which must not be taken for a stray one.
    closed, *others = draft.states[CLOSING].rules
    draft.set_rules(CLOSING, closed, repair(Ahead(opener), BETWEEN, Do.END_CALL), *others)
