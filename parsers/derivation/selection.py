"""The family that a model is served with: one that reads its template back, under the operator's flags."""

from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

from parsers.derivation.instructions import find_lessons
from parsers.derivation.probes import Probes, Template
from parsers.derivation.search import DERIVED, Search
from parsers.derivation.turns import TurnShape
from parsers.families.plain import PLAIN
from parsers.family import Family, with_calls
from parsers.family_registry import choose_family, declared_families, detect_family


class CallSupport(Enum):
    """How the model's calls come to be read."""

    KNOWN = auto()
    TAUGHT = auto()  # The template has no place for tools, so the prompt describes them and a syntax.
    UNREAD = auto()  # The model has a syntax of its own, and no family reads it.


class Selection(NamedTuple):
    family: Family
    calls: CallSupport
    # The template's own family, before the operator's flags.
    found: Family | None
    is_overridden: bool
    # The words with which the template's prompt teaches its calls, if that is how they came to be known.
    call_instructions: str = ""
    # The template shows no call at all, so a fingerprint, an architecture or a flag decided.
    is_unchecked: bool = False


def family_of(
    template: Template | None,
    architectures: Sequence[str] = (),
    reasoning_parser: str | None = None,
    tool_call_parser: str | None = None,
) -> Selection:
    """Raises `LookupError` for a flag that can't be followed."""
    found = detect_family(template.source if template else None, architectures)
    turns, lesson = None, ""
    if template:
        id_forms = [family.call_ids for family in (found or PLAIN, PLAIN, *declared_families())]
        turns = TurnShape(Probes(template, list(dict.fromkeys(id_forms))))
        # Code that writes prompts is chosen by the model's architecture, as its family was.
        if template.source or found is None:
            found, lesson = _search(turns, found)
    family = choose_family(found, reasoning_parser, tool_call_parser)
    is_overridden = family is not (found or PLAIN)
    if turns:
        header = turns.header_before(family.reasoning)
        family = replace(family, header=header, reasoning_key=turns.probes.reasoning_key)
    if family.has_calls:
        if found is None or family.calls != found.calls:
            lesson = ""
        is_unchecked = bool(turns and not turns.calls and not lesson)
        return Selection(family, CallSupport.KNOWN, found, is_overridden, lesson, is_unchecked)
    if turns and (turns.calls or turns.probes.lists_tools()):
        return Selection(family, CallSupport.UNREAD, found, is_overridden)
    return Selection(with_calls(family), CallSupport.TAUGHT, found, is_overridden)


def _search(turns: TurnShape, detected: Family | None) -> tuple[Family | None, str]:
    """What a prompt teaches counts where no past call shows better, and for more than a fingerprint does."""
    probes = turns.probes
    taught: Family | None = None
    lessons = find_lessons(probes) if probes.lists_tools() and not turns.calls else []
    # Where an example leaves open how calls repeat, a declared family knows. Else the last way reads both.
    for lesson in lessons:
        taught = (
            Search(TurnShape(probes.writing_calls(lesson.write)), detected).taught_family(lesson) or taught
        )
        if taught and taught.name != DERIVED:
            break
    if taught:
        return taught, lessons[0].source
    return Search(turns, detected).family(), ""
