"""Selects the family that a model is served with.

The template writes sample turns, and the first family whose parser reads them back is taken. Declared
families are tried before derived ones. The operator's flags then override the result.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

from parsers.derivation.call_instructions import DescribedSyntax, find_described_syntaxes
from parsers.derivation.derive_calls import derive_call_ids, derive_calls
from parsers.derivation.derive_reasoning import (
    AnswerCuts,
    BodyLayout,
    derive_body,
    derive_thinking,
    find_answer_cuts,
    reasoning_of,
    with_wrappers,
)
from parsers.derivation.input_format import ANSWER, THOUGHT, SampleCall
from parsers.derivation.sample_turns import (
    EMPTY,
    FIRST,
    SCHEMAS,
    TYPED,
    SampleRenderer,
    SampleReply,
    Template,
    TurnLayout,
)
from parsers.derivation.text_pieces import squeezed, without_start
from parsers.families import BUILT_IN
from parsers.families.plain import PLAIN
from parsers.family import CallIds, Family, Reasoning, with_calls
from parsers.family_registry import choose_family, declared_families, detect_family
from parsers.parser import Parser
from parsers.parser_events import Outcome
from parsers.vocabulary import SINGLE_BYTES

# The name of every family that no one has declared.
DERIVED = "derived"


class CallSupport(Enum):
    """How the model's calls come to be read."""

    KNOWN = auto()
    TAUGHT = auto()  # The template has no place for tools, so the prompt describes them and a syntax.
    UNREAD = auto()  # The model has a syntax of its own, and no family reads it.


class Selection(NamedTuple):
    """The selected family, and how it was found."""

    family: Family
    calls: CallSupport
    # The template's own family, before the operator's flags.
    found: Family | None
    is_overridden: bool
    # The words with which the template's prompt describes its calls, if that is how they came to be known.
    call_instructions: str = ""
    # The template shows no call at all, so its source, an architecture or a flag decided.
    is_unchecked: bool = False


def family_of(
    template: Template | None,
    architectures: Sequence[str] = (),
    reasoning_parser: str | None = None,
    tool_call_parser: str | None = None,
    *,
    known: Family | None = None,
) -> Selection:
    """Select a model's family. Raises `LookupError` for a flag that can't be followed.

    `known` is the family that goes with the model's own code for prompts.
    """
    found = known or detect_family(template.source if template else None, architectures)
    layout, described = None, ""
    if template:
        id_forms = [family.call_ids for family in (found or PLAIN, PLAIN, *declared_families())]
        layout = TurnLayout(SampleRenderer(template, list(dict.fromkeys(id_forms))))
        if template.source or found is None:
            found, described = _search(layout, found)
    family = choose_family(found, reasoning_parser, tool_call_parser)
    is_overridden = family is not (found or PLAIN)
    if layout:
        header = layout.header_before(family.reasoning)
        family = replace(family, header=header, reasoning_key=layout.renderer.reasoning_key)
    if family.has_calls:
        if found is None or family.calls != found.calls:
            described = ""
        is_unchecked = bool(layout and not layout.calls and not described)
        return Selection(family, CallSupport.KNOWN, found, is_overridden, described, is_unchecked)
    if layout and (layout.calls or layout.renderer.lists_tools()):
        return Selection(family, CallSupport.UNREAD, found, is_overridden)
    return Selection(with_calls(family), CallSupport.TAUGHT, found, is_overridden)


def _search(layout: TurnLayout, detected: Family | None) -> tuple[Family | None, str]:
    """The template's family, and the prompt's words on calls if the family was found by them.

    Those words count where no past call shows better, and for more than detection by the source does.
    """
    renderer = layout.renderer
    found_syntax: Family | None = None
    readings = find_described_syntaxes(renderer) if renderer.lists_tools() and not layout.calls else []
    # Where an example leaves open how calls repeat, a declared family knows. Else the last way reads both.
    for described in readings:
        found_syntax = (
            _Search(TurnLayout(renderer.writing_calls(described.write)), detected).described_family(described)
            or found_syntax
        )
        if found_syntax and found_syntax.name != DERIVED:
            break
    if found_syntax:
        return found_syntax, readings[0].source
    return _Search(layout, detected).family(), ""


@dataclass(frozen=True)
class _ReadBackCase:
    """An output that a family must parse as `reply`, after at least one of the prompt's `tails`.

    `reply` is as much of a sample as the template wrote.
    """

    reply: SampleReply
    tails: tuple[str, ...]
    output: str

    def is_read_by(self, family: Family, *, may_repair: bool) -> bool:
        for tail in self.tails:
            # A template's own calls are whole, so a family that needs repairs for them is the wrong one.
            parser = Parser(family, SINGLE_BYTES, prompt_tail=tail, tools=SCHEMAS, constrained=True)
            parsed = parser.parse(self.output.encode())
            if not all(call.outcome and call.outcome.is_runnable for call in parsed.calls):
                continue
            is_whole = all(call.outcome is Outcome.WHOLE for call in parsed.calls)
            calls = tuple(SampleCall(call.name or "", json.loads(call.arguments)) for call in parsed.calls)
            read = SampleReply(parsed.reasoning.strip(), parsed.content.strip(), calls)
            if read == self.reply and (may_repair or is_whole):
                return True
        return False


class _ReadBackCases:
    """The cases that one template gives: texts, one simple call, and harder calls."""

    def __init__(self, layout: TurnLayout) -> None:
        self._layout = layout
        self.texts = self._of([SampleReply(THOUGHT, ANSWER), SampleReply(content=ANSWER)])
        self.simplest_calls: list[_ReadBackCase] = []
        self.calls: list[_ReadBackCase] = []
        if layout.calls:
            simplest = SampleCall(FIRST.name, dict(list(FIRST.arguments.items())[:1]))
            self.simplest_calls = self._of([SampleReply(THOUGHT, calls=(simplest,))])
            self.calls = self._of(SampleReply(calls=calls) for calls in (layout.calls, (TYPED,), (EMPTY,)))

    def _of(self, replies: Iterable[SampleReply]) -> list[_ReadBackCase]:
        return [case for case in map(self._case, replies) if case]

    def _case(self, reply: SampleReply) -> _ReadBackCase | None:
        layout = self._layout
        body = layout.body(reply)
        if reply.content not in body or any(call.name not in body for call in reply.calls):
            return None
        if reply.reasoning not in body:
            reply = SampleReply("", reply.content, reply.calls)
        prefill = layout.prefill_of(body)
        if not prefill.strip():
            # A past turn may lack what a prompt would have written, so any prompt may have gone before it.
            return _ReadBackCase(reply, tuple(layout.header + text for text in ("", *layout.prefills)), body)
        output = without_start(body, prefill)
        if output.strip() == reply.content:
            # After an opener, this is a template that expects the answer's text to hold the reasoning.
            return None
        return _ReadBackCase(reply, (layout.header + prefill,), output)


class _Search:
    """Looks for a family that reads a template's turns back.

    `detected` is the family that the template's source or the model's architecture suggests.
    """

    def __init__(self, layout: TurnLayout, detected: Family | None) -> None:
        self._layout = layout
        self._detected = detected or PLAIN
        self._cases = _ReadBackCases(layout)

    def family(self) -> Family | None:
        found = self._with_calls()
        if found is None:
            without_calls = PLAIN if self._detected.has_calls else self._detected
            found = self._fitted(without_calls, self._cases.texts)
        return None if found is None or found is PLAIN else self._with_wrappers(found)

    def described_family(self, described: DescribedSyntax) -> Family | None:
        """The family for calls that a prompt describes. It has to read the prompt's own example too."""
        example = _ReadBackCase(SampleReply(calls=(FIRST,)), ("",), described.filled)
        for family in self._described_families(described):
            if example.is_read_by(replace(family, reasoning=None), may_repair=True):
                return self._with_wrappers(family)
        return None

    def _described_families(self, described: DescribedSyntax) -> Iterator[Family]:
        detected = self._detected
        # A prompt tells less than a declaration does, so it is enough that the two begin a call alike.
        if detected.calls and described.filled.startswith(detected.calls.openers):
            yield self._fitted(detected, self._cases.texts) or detected
        family = self._with_calls() if self._layout.calls else None
        if family and family.calls:
            syntax = described.complete(family.calls)
            yield family if syntax == family.calls else family.variant(DERIVED, calls=syntax)

    def _with_wrappers(self, family: Family) -> Family:
        # A family of another package is used as it was declared.
        if family.name not in (DERIVED, *(each.name for each in BUILT_IN)):
            return family
        reasoning = with_wrappers(family, self._cuts, self._layout)
        if reasoning is family.reasoning:
            return family
        return family.variant(DERIVED, reasoning=reasoning, reasoning_signs=())

    def _with_calls(self) -> Family | None:
        cases, detected = self._cases, self._detected
        if not self._layout.calls:
            # With no calls to read back, the detected family is all that is known of them.
            if detected.has_calls:
                return self._fitted(detected, cases.texts) or detected
            return None
        simple = [*cases.simplest_calls, *cases.texts]
        # The machine repairs so much that a family of another format might pass, and then give the model a
        # grammar that it doesn't know. So a declared family has to pass without repairs.
        for family in self._declared():
            if fitted := self._fitted(family, cases.calls + simple, may_repair=False):
                return fitted
        for family in self._derived():
            if fitted := self._fitted(family, cases.calls + simple):
                return fitted
        # Some templates garble values, for example by leaving out a string's quotes. Their models don't, so
        # the detected family needs only to read the simplest calls.
        if detected.has_calls:
            return self._fitted(detected, simple)
        return None

    def _declared(self) -> Iterator[Family]:
        """Other packages' families, the detected one, and then those that write as the template does."""
        detected = self._detected
        others = [each for each in declared_families() if each.has_calls and each.name != detected.name]
        plugged_in = [family for family in others if family not in BUILT_IN]
        own = [detected] if detected.has_calls else []
        if any(each.name == detected.name and each not in BUILT_IN for each in declared_families()):
            yield from own + plugged_in
        else:
            yield from plugged_in + own
        written = self._layout.body(SampleReply(calls=self._layout.calls))
        # In the order of detection a family comes after its variants. Here it is the better guess.
        texts = {family: family.write_calls(self._calls) for family in reversed(others) if family in BUILT_IN}
        alike = [family for family, text in texts.items() if squeezed(text) in squeezed(written)]
        yield from sorted(alike, key=lambda family: texts[family] not in written)

    def _derived(self) -> Iterator[Family]:
        detected = self._detected
        for syntax in derive_calls(self._layout, self._body):
            family = Family(name=DERIVED, calls=syntax, call_ids=derive_call_ids(syntax))
            texts = {squeezed(each.write_calls(self._calls)) for each in (family, detected)}
            if detected.has_calls and len(texts) == 1:
                # The format is the detected one after all, and it is the template that needs the repairs.
                yield detected
            yield family

    def _fitted(
        self, family: Family, cases: list[_ReadBackCase], *, may_repair: bool = True
    ) -> Family | None:
        """The family, with a way to read reasoning under which it reads the samples."""
        for reasoning in self._reasonings(family):
            tried = replace(family, reasoning=reasoning, header=self._layout.header_before(reasoning))
            if all(case.is_read_by(tried, may_repair=may_repair) for case in cases):
                return self._with_reasoning(family, reasoning)
        return None

    def _reasonings(self, family: Family) -> Iterator[Reasoning | None]:
        """The ways to read reasoning. Declared ones come before the derived, if the template shows them."""
        detected = self._detected.reasoning
        declared = [family.reasoning]
        if detected is not family.reasoning:
            declared.insert(0, detected)
        shown = [reasoning for reasoning in declared if reasoning and self._is_shown(reasoning)]
        yield from shown
        if self._derived_reasoning:
            yield self._derived_reasoning
        if detected and detected not in shown:
            yield detected
        if not shown and not self._derived_reasoning:
            yield None

    def _is_shown(self, reasoning: Reasoning) -> bool:
        renderer = self._layout.renderer
        texts = (
            renderer.template.source,
            renderer.turn(SampleReply(THOUGHT, ANSWER)),
            *self._layout.prefills,
        )
        return any(reasoning.opener.strip() in text or reasoning.closer in text for text in texts)

    def _with_reasoning(self, family: Family, reasoning: Reasoning | None) -> Family:
        """The family with this reasoning, and with this template's switches and ids if it is not its own."""
        is_detected = family is self._detected and family is not PLAIN
        if reasoning is family.reasoning and (is_detected or family is PLAIN):
            return family
        if reasoning and reasoning is self._derived_reasoning:
            family = family.variant(DERIVED, reasoning_signs=())
        elif family not in BUILT_IN and family.name != DERIVED:
            return replace(family, reasoning=reasoning)
        # A built-in family's switches and ids are those of its own templates, and this is another.
        thinking = derive_thinking(self._layout, reasoning)
        if family.call_ids == CallIds():
            family = replace(family, call_ids=self._layout.renderer.call_ids)
        return replace(family, reasoning=reasoning, thinking=thinking)

    @cached_property
    def _calls(self) -> list[tuple[str, Mapping[str, Any], str]]:
        renderer = self._layout.renderer
        return [(*call, renderer.call_id(call, index)) for index, call in enumerate(self._layout.calls)]

    @cached_property
    def _cuts(self) -> AnswerCuts:
        return find_answer_cuts(self._layout.renderer)

    @cached_property
    def _body(self) -> BodyLayout | None:
        return derive_body(self._layout, self._cuts)

    @cached_property
    def _derived_reasoning(self) -> Reasoning | None:
        return reasoning_of(self._body, self._layout) if self._body else None
