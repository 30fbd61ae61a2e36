"""Finds the family that reads a template back: a declared one if there is any, or else a derived one."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from parsers.call_ids import CallIds
from parsers.derivation.body import BodyShape, derive_body
from parsers.derivation.calls import derive_call_ids, derive_calls
from parsers.derivation.lesson import Lesson
from parsers.derivation.pieces import squeezed
from parsers.derivation.probes import ANSWER, FIRST, THOUGHT, ProbeReply
from parsers.derivation.reasoning import reasoning_of
from parsers.derivation.samples import ReadBackCase, ReadBackCases
from parsers.derivation.switch import derive_thinking
from parsers.derivation.turns import TurnShape
from parsers.derivation.wrappers import Cuts, find_cuts, with_wrappers
from parsers.families import BUILT_IN
from parsers.families.plain import PLAIN
from parsers.family import Family, Reasoning
from parsers.family_registry import declared_families

DERIVED = "derived"


class Search:
    """`detected` is the family that the template's fingerprint or the model's architecture suggests."""

    def __init__(self, turns: TurnShape, detected: Family | None) -> None:
        self._turns = turns
        self._detected = detected or PLAIN
        self._samples = ReadBackCases(turns)

    def family(self) -> Family | None:
        found = self._with_calls()
        if found is None:
            without_calls = PLAIN if self._detected.has_calls else self._detected
            found = self._fitted(without_calls, self._samples.texts)
        return None if found is None or found is PLAIN else self._with_wrappers(found)

    def taught_family(self, lesson: Lesson) -> Family | None:
        """For turns whose calls the lesson wrote. The family has to read the prompt's own example too."""
        example = ReadBackCase(ProbeReply(calls=(FIRST,)), ("",), lesson.filled)
        for family in self._taught(lesson):
            if example.is_read_by(replace(family, reasoning=None), may_repair=True):
                return self._with_wrappers(family)
        return None

    def _taught(self, lesson: Lesson) -> Iterator[Family]:
        detected = self._detected
        # A prompt tells less than a declaration does, so it is enough that the two begin a call alike.
        if detected.calls and lesson.filled.startswith(detected.calls.openers):
            yield self._fitted(detected, self._samples.texts) or detected
        family = self._with_calls() if self._turns.calls else None
        if family and family.calls:
            syntax = lesson.complete(family.calls)
            yield family if syntax == family.calls else family.variant(DERIVED, calls=syntax)

    def _with_wrappers(self, family: Family) -> Family:
        # A family of another package is used as it was declared.
        if family.name not in (DERIVED, *(each.name for each in BUILT_IN)):
            return family
        reasoning = with_wrappers(family, self._cuts, self._turns)
        if reasoning is family.reasoning:
            return family
        return family.variant(DERIVED, reasoning=reasoning, reasoning_signs=())

    def _with_calls(self) -> Family | None:
        samples, detected = self._samples, self._detected
        if not self._turns.calls:
            # With no calls to read back, a fingerprint is all that is known of them.
            if detected.has_calls:
                return self._fitted(detected, samples.texts) or detected
            return None
        simple = [*samples.simplest_calls, *samples.texts]
        # The machine repairs so much that a family of another format might pass, and then give the model a
        # grammar that it doesn't know. So a declared family has to pass without repairs.
        for family in self._declared():
            if fitted := self._fitted(family, samples.calls + simple, may_repair=False):
                return fitted
        for family in self._derived():
            if fitted := self._fitted(family, samples.calls + simple):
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
        written = self._turns.body(ProbeReply(calls=self._turns.calls))
        # In the order of detection a family comes after its variants. Here it is the better guess.
        texts = {family: family.write_calls(self._calls) for family in reversed(others) if family in BUILT_IN}
        alike = [family for family, text in texts.items() if squeezed(text) in squeezed(written)]
        yield from sorted(alike, key=lambda family: texts[family] not in written)

    def _derived(self) -> Iterator[Family]:
        detected = self._detected
        for syntax in derive_calls(self._turns, self._body):
            family = Family(name=DERIVED, calls=syntax, call_ids=derive_call_ids(syntax))
            texts = {squeezed(each.write_calls(self._calls)) for each in (family, detected)}
            if detected.has_calls and len(texts) == 1:
                # The format is the detected one after all, and it is the template that needs the repairs.
                yield detected
            yield family

    def _fitted(
        self, family: Family, samples: list[ReadBackCase], *, may_repair: bool = True
    ) -> Family | None:
        """The family, with a way to read reasoning under which it reads the samples."""
        for reasoning in self._reasonings(family):
            tried = replace(family, reasoning=reasoning, header=self._turns.header_before(reasoning))
            if all(sample.is_read_by(tried, may_repair=may_repair) for sample in samples):
                return self._with_reasoning(family, reasoning)
        return None

    def _reasonings(self, family: Family) -> Iterator[Reasoning | None]:
        """Declared markers come before derived ones, where the template holds them."""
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
        probes = self._turns.probes
        texts = (probes.template.source, probes.turn(ProbeReply(THOUGHT, ANSWER)), *self._turns.prefills)
        return any(reasoning.opener.strip() in text or reasoning.closer in text for text in texts)

    def _with_reasoning(self, family: Family, reasoning: Reasoning | None) -> Family:
        is_detected = family is self._detected and family is not PLAIN
        if reasoning is family.reasoning and (is_detected or family is PLAIN):
            return family
        if reasoning and reasoning is self._derived_reasoning:
            family = family.variant(DERIVED, reasoning_signs=())
        elif family not in BUILT_IN and family.name != DERIVED:
            return replace(family, reasoning=reasoning)
        # A built-in family's switches and ids are those of its own templates, and this is another.
        thinking = derive_thinking(self._turns, reasoning)
        if family.call_ids == CallIds():
            family = replace(family, call_ids=self._turns.probes.call_ids)
        return replace(family, reasoning=reasoning, thinking=thinking)

    @cached_property
    def _calls(self) -> list[tuple[str, Mapping[str, Any], str]]:
        probes = self._turns.probes
        return [(*call, probes.call_id(call, index)) for index, call in enumerate(self._turns.calls)]

    @cached_property
    def _cuts(self) -> Cuts:
        return find_cuts(self._turns.probes)

    @cached_property
    def _body(self) -> BodyShape | None:
        return derive_body(self._turns, self._cuts)

    @cached_property
    def _derived_reasoning(self) -> Reasoning | None:
        return reasoning_of(self._body, self._turns) if self._body else None
