"""Detects what a template can render.

A template doesn't declare what it supports, and it seldom fails on what it doesn't: more often it leaves out
a late system message, or prints a list of parts as Python would. Its source can't tell us either, since it is
a program. So at start-up it is run on sample conversations, each of which has one feature to test. Every text
in them is a rare word. The template has the capability if it renders without an error and every word is in
the prompt.

The samples are the dicts that a template reads, not `Message`s, since their format is one of the things to
find out. `InputFormat` does that first.
"""

from dataclasses import replace
from os.path import commonprefix
from typing import Any

from app.json_types import JsonObject
from app.prompt.chat_messages import INSTRUCTION_ROLES, HistoryCall
from app.prompt.template.capabilities import ArgumentForm, LoadingForm, TemplateCapabilities
from app.prompt.template.chat_template import Renderer
from parsers import Family
from parsers.derivation.input_format import (
    MESSAGE_WORDS,
    REASONING_KEYS,
    RESULT_WORDS,
    ROLE_CONTEXTS,
    THOUGHT,
    UNKNOWN_ROLE,
    InputFormat,
    SampleCall,
    sample_messages,
    sample_step,
    text_parts,
)

# Like the words of `input_format`, none of these may occur in a template or inside another word.
PART_WORDS = ("ogive", "ulema")
_ARGUMENT_WORDS = ("jetty0", "jetty1")
_TEXT_BESIDE_CALLS = "preamble0"
_TOOL_NAME = "moor"
_OTHER_TOOL_NAME = "kedge"
_TOOL_DESCRIPTION = "xebec"
_PARAMETER = "berth"

# For the other checks at start-up, whose samples are `Message`s.
SAMPLE_CALL = HistoryCall(_TOOL_NAME, {_PARAMETER: "jetty"}, "call_0")
_CALLS = [SampleCall(_TOOL_NAME, {_PARAMETER: word}) for word in _ARGUMENT_WORDS]
_SCHEMA = {"type": "object", "properties": {_PARAMETER: {"type": "string", "description": "Where."}}}
_TOOL = {
    "type": "function",
    "function": {"name": _TOOL_NAME, "description": _TOOL_DESCRIPTION, "parameters": _SCHEMA},
}
_LOADED_DESCRIPTION = "dhow"
_LOADED_FUNCTION = {"name": _OTHER_TOOL_NAME, "description": _LOADED_DESCRIPTION, "parameters": _SCHEMA}
_BARE_TOOL = {"type": "function", "function": {"name": _TOOL_NAME}}
# In a template that takes each call as a message of its own, the key of the call's name.
_CALL_NAME_FIELD = "metadata"
# What may stand for the content of a message that says nothing, from the best to the worst.
_EMPTY_CONTENTS = ("", " ", "(empty)")


class CapabilityDetector(InputFormat):
    """Runs one renderer on sample conversations. `defaults` are the operator's template kwargs."""

    def __init__(self, renderer: Renderer, family: Family, defaults: JsonObject) -> None:
        super().__init__(
            lambda messages, /, **variables: renderer.render(messages, variables).text,
            {"documents": None, **defaults},
        )
        self._renderer = renderer
        self._family = family
        self._reasoning_fields = [*REASONING_KEYS, *filter(None, [family.reasoning_key])]
        self._any_reasoning: JsonObject = dict.fromkeys(self._reasoning_fields, THOUGHT)

    def capabilities(self) -> TemplateCapabilities:
        parts_roles = frozenset(role for role in ROLE_CONTEXTS if self._takes_parts(role))
        found = TemplateCapabilities(
            string_roles=frozenset(ROLE_CONTEXTS) - self.parts_only_roles,
            parts_roles=parts_roles,
            usual_formats=self._usual_formats(),
            parts_with_tools=not any(
                _prints_parts(self._with_content(role, text_parts(PART_WORDS), tools=[_TOOL]))
                for role in parts_roles & {"system", "user"}
            ),
            result_role=self.result_role,
            required_reasoning_key=self.required_reasoning_key,
            needs_tool_list=self.variables["tools"] == [],
        )
        found = self._with_empty_content(found)
        found = self._with_role_capabilities(found)
        found = self._with_tool_capabilities(found)
        found = self._with_call_capabilities(found)
        found = self._with_reasoning_capabilities(found)
        found = self._with_step_capabilities(found)
        return replace(found, loading=self._loading_form(found))

    def sample_prompt(self, variables: JsonObject) -> str:
        """The prompt for one question, or "" when the template refuses these variables."""
        return self.render(sample_messages("user"), **variables)

    def tool_prompt(self, tool: JsonObject) -> str:
        """The prompt for one question with this tool, or "" when the template refuses it."""
        return self.render(sample_messages("user"), tools=[tool])

    # Late instructions

    def _takes_in_place(self, *roles: str) -> bool:
        """Whether the template shows messages of these roles, and keeps them in their order."""
        text = self.render(sample_messages(*roles))
        places = [text.find(word) for word in MESSAGE_WORDS[: len(roles)]]
        # Some templates put the opening instructions with the last question.
        in_order = places[1:] if roles[0] in INSTRUCTION_ROLES else places
        return min(places) >= 0 and in_order == sorted(in_order)

    def _takes_late(self, role: str) -> bool:
        contexts = (
            ("system", "user", "assistant", role, "user"),
            ("user", "assistant", role, "user"),
            ("user", role),
        )
        return all(self._takes_in_place(*roles) for roles in contexts)

    def _keeps_beginning(self) -> bool:
        """Whether a late system message leaves the prompt's beginning as it was.

        Some templates write their own system message, or the tools, only if the history has none.
        """
        plain = sample_messages("user", "assistant", "user")
        late = [*plain[:2], {"role": "system", "content": MESSAGE_WORDS[3]}, plain[2]]
        beginning = self.render(plain, tools=[_TOOL]).partition(MESSAGE_WORDS[1])[0]
        return self.render(late, tools=[_TOOL]).startswith(beginning)

    # Content

    def _takes_parts(self, role: str) -> bool:
        text = self._with_content(role, text_parts(PART_WORDS))
        return all(word in text for word in PART_WORDS) and not _prints_parts(text)

    def _usual_formats(self) -> dict[str, str]:
        """vLLM gives parts to a template that takes them, but for results. Strings are quicker to render."""
        if self._renderer.texts is None:  # A model's own code gets content as it was sent.
            return {}
        text = f" {PART_WORDS[0]} "
        formats = {
            role: "openai"
            for role in ROLE_CONTEXTS
            if self._with_content(role, text) != self._with_content(role, text_parts([text]))
        }
        return formats | {"tool": "string"}

    def _with_content(self, role: str, content: object, **variables: object) -> str:
        """The prompt for a short conversation in which this role's message has this content."""
        roles = ROLE_CONTEXTS[role]
        messages = sample_messages(*roles)
        if role == "tool":
            # Many templates show a result only after its call.
            steps = [self._step(form, content="") for form in (ArgumentForm.OBJECT, ArgumentForm.TEXT)]
            messages = next(filter(self.shows, steps), messages)
        messages[roles.index(role)]["content"] = content
        return self.render(messages, **variables)

    def _with_empty_content(self, found: TemplateCapabilities) -> TemplateCapabilities:
        stand_ins = {role: self._min_content(role) for role in ROLE_CONTEXTS}
        reasoned = sample_messages(*ROLE_CONTEXTS["assistant"])
        reasoned[1] |= {"content": "", **self._any_reasoning}
        return replace(
            found,
            empty_content={role: text for role, text in stand_ins.items() if text},
            reasoning_alone=bool(self.render(reasoned)),
        )

    def _min_content(self, role: str) -> str:
        """The shortest content that the template lets a message of this role have."""
        roles = ROLE_CONTEXTS[role]
        messages = sample_messages(*roles)
        for text in _EMPTY_CONTENTS:
            messages[roles.index(role)]["content"] = text
            if self.render(messages):
                return text
        return ""

    # Roles and tools

    def _with_role_capabilities(self, found: TemplateCapabilities) -> TemplateCapabilities:
        # A template that prints any role it is given has not shown that its model knows this one.
        echoed = self.render(sample_messages(UNKNOWN_ROLE, "user")).lower().replace(UNKNOWN_ROLE, "developer")
        knows_developer = echoed != self.render(sample_messages("developer", "user")).lower()
        return replace(
            found,
            system=self.takes("system", "user") and self.takes("system", "user", "assistant", "user"),
            several_systems=self.takes("system", "system", "system", "user"),
            late_system=self._takes_late("system"),
            late_without_opening=self._keeps_beginning(),
            developer=knows_developer and self.takes("developer", "user"),
            several_developers=knows_developer and self.takes("system", "developer", "developer", "user"),
            late_developer=knows_developer and self._takes_late("developer"),
            repeated_user=self.takes("user", "user"),
            repeated_assistant=self.takes("user", "assistant", "assistant", "user"),
            assistant_first=self.takes("assistant", "user"),
            no_user=self.takes("system") or self.takes("assistant"),
            orphan_results=self.takes("user", "assistant", "tool", "tool", "assistant"),
        )

    def _with_tool_capabilities(self, found: TemplateCapabilities) -> TemplateCapabilities:
        openings = [roles for roles in (["user"], ["system", "user"]) if self.takes(*roles)]
        return replace(
            found,
            tools=all(self._shows_tool(*roles) for roles in openings),
            tools_without_question=self._shows_tool("system"),
            tools_before_question=self._shows_tool("assistant", "user"),
            bare_tools=self.shows(sample_messages("user"), _TOOL_NAME, tools=[_BARE_TOOL]),
        )

    def _shows_tool(self, *roles: str) -> bool:
        return self.shows(sample_messages(*roles), _TOOL_DESCRIPTION, tools=[_TOOL])

    # Past calls

    def _call_id(self, index: int) -> str:
        return self._family.repair_call_id(f"call_{index}", _TOOL_NAME, index)

    def _step(self, form: ArgumentForm, count: int = 1, **fields: Any) -> list[JsonObject]:
        """A question, a message with `count` calls and these fields, and the results."""
        as_text = form is ArgumentForm.TEXT
        calls = [_CALLS[index].as_dict(self._call_id(index), as_text=as_text) for index in range(count)]
        return sample_step(calls, **fields)

    def _with_call_capabilities(self, found: TemplateCapabilities) -> TemplateCapabilities:
        """Add how the template takes past calls, if it renders them without a fault in some format."""
        best = self.call_formats(_CALLS[0], self._call_id(0))[0]
        if not any(best.faults):
            form = ArgumentForm.TEXT if best.arguments_as_text else ArgumentForm.OBJECT
            return self._with_call_details(found, form, best.blank_content)
        named = sample_messages("user", "assistant", "user")
        named[1][_CALL_NAME_FIELD] = _TOOL_NAME
        # That is the model's way only if it writes a call as its name and then its arguments.
        is_own_way = self._family.write_calls([(_TOOL_NAME, {}, None)]).split() == [_TOOL_NAME, "{}"]
        if is_own_way and self.shows(named, _TOOL_NAME):
            return replace(found, call_name_field=_CALL_NAME_FIELD)
        return found

    def _takes_either_form(self, blank: JsonObject) -> bool:
        """Whether arguments as text give the same prompt as an object, and show even if they are no JSON."""
        from_object = self.render(self._step(ArgumentForm.OBJECT, **blank))
        if from_object != self.render(self._step(ArgumentForm.TEXT, **blank)):
            return False
        broken = self._step(ArgumentForm.TEXT, **blank)
        broken[1]["tool_calls"][0]["function"]["arguments"] = f'{{"{_PARAMETER}": "{_ARGUMENT_WORDS[0]}'
        return self.shows(broken, _ARGUMENT_WORDS[0])

    def _with_call_details(
        self, found: TemplateCapabilities, form: ArgumentForm, blank: JsonObject
    ) -> TemplateCapabilities:
        argument = _ARGUMENT_WORDS[0]
        plain = self._step(form, **blank)
        with_text = self._step(form, content=_TEXT_BESIDE_CALLS)
        with_reasoning = self._step(form, content=_TEXT_BESIDE_CALLS, **self._any_reasoning)
        answer_and_question = sample_messages("user", "assistant", "user")[1:]
        unnamed = self._step(form, **blank)
        del unnamed[-1]["name"]
        return replace(
            found,
            arguments=ArgumentForm.EITHER if self._takes_either_form(blank) else form,
            blank_content=blank,
            calls_first=self.shows([*plain[1:], *sample_messages("user")], argument, tools=[_TOOL]),
            parallel_calls=self.shows(self._step(form, count=2, **blank), *_ARGUMENT_WORDS),
            text_with_calls=self.shows(with_text, argument),
            text_with_answered_calls=self.shows([*with_text, *answer_and_question], argument),
            text_with_later_calls=self.shows([*plain, *with_text[1:]]),
            text_and_reasoning_with_calls=self.shows(with_reasoning),
            reused_ids=self._takes_reused_ids(form, blank),
            result_ids=self.render(plain).count(plain[-1]["tool_call_id"]) > 1,
            unnamed_results=self.shows(unnamed, argument),
        )

    def _takes_reused_ids(self, form: ArgumentForm, blank: JsonObject) -> bool:
        """Whether a call may have an earlier call's id.

        A template that looks a result's call up in the whole history may find the wrong one.
        """
        question, calls, *results = self._step(form, count=2, **blank)
        first, second = calls["tool_calls"]
        second["function"]["name"] = _OTHER_TOOL_NAME
        del results[0]["name"], results[1]["name"]
        steps = [
            question,
            calls | {"tool_calls": [first]},
            results[0],
            calls | {"tool_calls": [second]},
            results[1],
        ]
        expected = self.render(steps).replace(second["id"], first["id"])
        second["id"] = results[1]["tool_call_id"] = first["id"]
        return self.render(steps) == expected

    def _with_step_capabilities(self, found: TemplateCapabilities) -> TemplateCapabilities:
        """Add what may stand before and after a step."""
        system = {"role": "system", "content": MESSAGE_WORDS[1]}
        user = {"role": "user", "content": MESSAGE_WORDS[2]}
        if found.arguments is None:
            step = [*sample_messages("user"), {"role": "assistant", "content": _TEXT_BESIDE_CALLS}]
            if found.orphan_results:
                step.append({"role": "tool", "content": RESULT_WORDS[0]})
        else:
            step = self._step(found.arguments, **found.blank_content)
        if found.reasoning_field:
            step[1] |= self._any_reasoning
        thinking = self._family.thinking_variables(True, None, self._renderer.variables)
        alone = self.render(step, tools=[_TOOL], **thinking)
        until_result = alone.partition(RESULT_WORDS[0])[0]
        answered = self.render([*step, {**user, "role": "assistant"}], tools=[_TOOL], **thinking)
        followed = self.render([*step, user], tools=[_TOOL], **thinking)
        return replace(
            found,
            system_in_steps=self.shows([system, *step]) or not self.shows(step),
            system_after_result=self.shows([*step, system]),
            user_after_result=self.shows([*step, user]),
            user_within_steps=followed.startswith(until_result),
            answer_drops_reasoning=THOUGHT in alone and THOUGHT not in answered,
        )

    # Loaded tools

    def _loading_form(self, found: TemplateCapabilities) -> LoadingForm:
        """The template's own way to write a tool after a result, with all before it left as it was."""
        if not found.tools or found.arguments is None:
            return LoadingForm.TEXT
        *step, result = self._step(found.arguments, **found.blank_content)
        beginning = self.render([*step, result], tools=[_TOOL]).partition(_ARGUMENT_WORDS[0])[0]
        # What opens the assistant's turn, after a result as after a question.
        prompts = [self.render(messages, tools=[_TOOL]) for messages in ([*step, result], step[:1])]
        ending = commonprefix([prompt[::-1] for prompt in prompts])[::-1]  # noqa: RUF071

        def loads(last: list[JsonObject], *tools: JsonObject, word: str = "") -> bool:
            before, _, after = self.render([*step, *last], tools=[_TOOL, *tools]).partition(
                _ARGUMENT_WORDS[0]
            )
            is_in_place = before == beginning and after.endswith(ending)
            return is_in_place and after.count(_LOADED_DESCRIPTION) == 1 and word in after

        loaded = {"type": "function", "function": _LOADED_FUNCTION}
        deferred = loaded | {"function": _LOADED_FUNCTION | {"defer_loading": True}, "defer_loading": True}
        reference = {"type": "tool_reference", "name": _OTHER_TOOL_NAME}
        if loads([result | {"content": [reference]}], deferred):
            mixed = result | {"content": [*text_parts(PART_WORDS[:1]), reference]}
            takes_text = loads([mixed], deferred, word=PART_WORDS[0])
            return LoadingForm.REFERENCES_AFTER_TEXT if takes_text else LoadingForm.REFERENCES
        is_anywhere = found.late_system and found.late_without_opening and found.system_after_result
        system = {"role": "system", "content": "", "tools": [loaded]}
        if is_anywhere and found.user_after_result and loads([result, system], word=RESULT_WORDS[0]):
            return LoadingForm.SYSTEM_MESSAGE
        return LoadingForm.TEXT

    # Past reasoning

    def _with_reasoning_capabilities(self, found: TemplateCapabilities) -> TemplateCapabilities:
        reasoned = sample_messages("user", "assistant", "user")
        reasoned[1] |= self._any_reasoning
        return replace(
            found,
            reasoning_field=self._reasoning_field(found),
            refuses_reasoning=self.takes("user", "assistant", "user") and not self.render(reasoned),
        )

    def _reasoning_field(self, found: TemplateCapabilities) -> str | None:
        """The key under which the template reads past reasoning, if it renders any.

        Most templates show only the reasoning since the last question, so that is where it is put.
        """
        thinking = self._family.thinking_variables(True, None, self._renderer.variables)
        for name in self._reasoning_fields:
            step = self._step(found.arguments or ArgumentForm.OBJECT, **found.blank_content)
            answered = sample_messages("user", "assistant")
            step[1][name] = answered[1][name] = THOUGHT
            if THOUGHT in self.render(step, **thinking):
                return name
            if THOUGHT in self.render(answered, add_generation_prompt=False, **thinking):
                return name
        return None


def _prints_parts(prompt: str) -> bool:
    """Whether the sample parts are in the prompt as the Python or JSON of their list."""
    return f"'{PART_WORDS[0]}'" in prompt or f'"{PART_WORDS[0]}"' in prompt
