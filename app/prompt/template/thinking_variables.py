"""The thinking policy as the variables that one template reads.

Templates differ in the name of their switch, in the name of their effort, and in the efforts that they know.
Given an unknown effort, one fails, another prints it, and a third takes its default in silence. So at
start-up a sample prompt is rendered with each value, and the prompts are compared.
"""

import re
from collections.abc import Callable, Set

from app.json_types import JsonObject
from parsers import Family
from parsers.family import EFFORTS, nearest_effort

_SWITCH_NAMES = ("enable_thinking", "thinking")
_EFFORT_NAMES = ("reasoning_effort", "thinking_effort", "reasoning_strength")
_USUAL_EFFORTS = ("low", "medium", "high")
# For thinking that is asked for without an effort, from a template whose default effort is "none".
_EFFORT_FOR_ON = "high"
_UNKNOWN_EFFORT = "quixotic"


class ThinkingVariables:
    """The variables that give one template each setting of thinking and effort.

    `render` gives a sample prompt for some variables, or "" when the template refuses them. `names` are all
    the variables that the template reads.
    """

    def __init__(self, render: Callable[[JsonObject], str], names: Set[str], family: Family) -> None:
        self._render = render
        self._names = names
        self._family = family
        self._switches = [
            name for name in _SWITCH_NAMES if name in names and render({name: True}) != render({name: False})
        ]
        self._effort_name = next((name for name in _EFFORT_NAMES if name in names), "")
        self._efforts = self._understood_efforts()
        self._effort_for_off = self._find_effort_for_off()
        self._table = {
            (enabled, effort): self._variables(enabled, effort)
            for enabled in (None, True, False)
            for effort in (None, *EFFORTS)
        }
        prompts_by_effort = {render(self._table[True, effort]) for effort in EFFORTS}
        self.reads_effort = bool(self._efforts) or len(prompts_by_effort) > 1

    def variables(self, enabled: bool | None, effort: str | None) -> JsonObject:
        """The variables for a request. None leaves that setting to the template."""
        if effort == "none":
            return self._table[False, None]
        return self._table[enabled, effort]

    def _switched(self, *, enabled: bool | None, effort: str | None = None) -> JsonObject:
        """All the variables but the effort's own."""
        variables: JsonObject = {}
        if enabled is not None:
            variables = dict.fromkeys(self._switches, enabled)
        variables |= self._family.thinking_variables(enabled, effort, self._names)
        # A family speaks for many templates. Which efforts this one takes is found by trying them.
        variables.pop(self._effort_name, None)
        return variables

    def _prompt_at(self, effort: str) -> str:
        return self._render({**self._switched(enabled=True), self._effort_name: effort})

    def _understood_efforts(self) -> tuple[str, ...]:
        """The efforts that the template tells apart from an unknown one."""
        if not self._effort_name:
            return ()
        unknown_prompt = self._prompt_at(_UNKNOWN_EFFORT)
        if _UNKNOWN_EFFORT in unknown_prompt.lower():
            # The template prints any effort, so only the family can say which ones the model knows.
            return tuple(effort for effort in self._family.efforts if effort in EFFORTS) or _USUAL_EFFORTS

        prompts = {effort: self._prompt_at(effort) for effort in EFFORTS}
        accepted = [effort for effort in EFFORTS if prompts[effort]]
        usual_prompt = self._render(self._switched(enabled=True))
        if all(prompts[effort] == usual_prompt for effort in accepted):
            return ()
        # Efforts that give the prompt of an unknown one are unknown too, except for the template's default.
        # The prompt usually names that one. If it names none, they can't be told apart and all are kept.
        alike = {effort for effort in accepted if prompts[effort] == unknown_prompt}
        named = {effort for effort in alike if re.search(rf"\b{effort}\b", unknown_prompt, re.IGNORECASE)}
        if not named:
            return tuple(accepted)
        return tuple(effort for effort in accepted if effort in named or effort not in alike)

    def _find_effort_for_off(self) -> str | None:
        """The effort that turns thinking off, for a template that has no switch.

        That is its word for "none", or else its lowest effort.
        """
        has_switch = self._render(self._switched(enabled=True)) != self._render(self._switched(enabled=False))
        if has_switch or not self._efforts:
            return None
        unknown_prompt = self._prompt_at(_UNKNOWN_EFFORT)
        prints_any_effort = _UNKNOWN_EFFORT in unknown_prompt.lower()
        if not prints_any_effort and self._prompt_at("none") not in ("", unknown_prompt):
            return "none"
        own_word = self._family.thinking_variables(False, None, self._names).get(self._effort_name)
        if isinstance(own_word, str) and own_word not in ("none", *EFFORTS) and self._prompt_at(own_word):
            return own_word
        return self._efforts[0]

    def _variables(self, enabled: bool | None, effort: str | None) -> JsonObject:
        if enabled is False:
            variables = self._switched(enabled=False)
            if self._effort_for_off:
                variables[self._effort_name] = self._effort_for_off
            return variables
        variables = self._switched(enabled=enabled, effort=effort)
        if enabled and not effort and self._is_off_by_default():
            effort = _EFFORT_FOR_ON
        if effort and self._efforts:
            variables[self._effort_name] = nearest_effort(effort, self._efforts)
        return variables

    def _is_off_by_default(self) -> bool:
        if self._effort_for_off is None or self._effort_for_off in EFFORTS:
            return False
        return self._render(self._switched(enabled=True)) == self._prompt_at(self._effort_for_off)
