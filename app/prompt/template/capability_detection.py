"""Find out what a template can render.

A template doesn't declare what it supports, and it seldom fails on what it doesn't: more often it leaves out
a late system message, or prints a list of parts as Python would. Its source can't tell us either, since it is
a program. So at start-up it is run on small conversations, the probes, each of which has one feature to test.
Every text in a probe is a rare word. The template has the trait if it renders without an error and every word
is in the prompt.

Probes are the dicts that a template reads, not `Message`s, since the shape of those dicts is one of the
things to find out. That comes first, and later probes are given in the shape that was found.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from app.json_types import JsonObject
from app.prompt.chat_messages import INSTRUCTION_ROLES
from app.prompt.template.capabilities import ArgumentForm, TemplateCapabilities
from app.prompt.template.chat_template import Renderer
from parsers import Family

# Each word is its own evidence, so none may occur in a template or inside another word.
TURN_WORDS = ("quoin", "zarf", "wyvern", "kelpie", "fjeld")
PART_WORDS = ("ogive", "ulema")
ARGUMENT_WORDS = ("jetty0", "jetty1")
RESULT_WORDS = ("tackle0", "tackle1")
TEXT_BESIDE_CALLS = "preamble0"
REASONING = "sphygmic"
UNKNOWN_ROLE = "bosun"
TOOL_NAME = "moor"
OTHER_TOOL_NAME = "kedge"
TOOL_DESCRIPTION = "xebec"
PARAMETER = "berth"

SCHEMA = {"type": "object", "properties": {PARAMETER: {"type": "string", "description": "Where."}}}
TOOL = {
    "type": "function",
    "function": {"name": TOOL_NAME, "description": TOOL_DESCRIPTION, "parameters": SCHEMA},
}
BARE_TOOL = {"type": "function", "function": {"name": TOOL_NAME}}
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
# What some templates call a tool's message, and the key of the name in a turn that is a call.
OTHER_RESULT_ROLE = "observation"
CALL_NAME_FIELD = "metadata"
BLANK_CONTENTS: tuple[JsonObject, ...] = ({}, {"content": ""}, {"content": None})
# What may stand for the content of a message that says nothing, from the best to the worst.
EMPTY_CONTENTS = ("", " ", "(empty)")
# For each role, the shortest conversation in which a template is likely to take it.
SETTINGS = {
    "user": ("user",),
    "assistant": ("user", "assistant", "user"),
    "system": ("system", "user"),
    "developer": ("developer", "user"),
    "tool": ("user", "assistant", "tool"),
}


class ProbeRunner:
    """First finds what a template needs in order to render anything, and gives every probe that."""

    def __init__(self, renderer: Renderer, family: Family, defaults: JsonObject) -> None:
        self._renderer = renderer
        self._family = family
        self._variables = {"tools": None, "documents": None, "add_generation_prompt": True, **defaults}
        self._reasoning_fields = [*REASONING_FIELDS, *filter(None, [family.reasoning_key])]
        self._any_reasoning: JsonObject = dict.fromkeys(self._reasoning_fields, REASONING)
        self._result_role = "tool"
        self._parts_only_roles = frozenset[str]()
        self._needs_reasoning = False
        if not self._render(turns("user")) and self._render(turns("user"), tools=[]):
            self._variables["tools"] = []
        answered = turns("user", "assistant", "user")
        if not self._render(answered):
            answered[1]["reasoning_content"] = ""
            self._needs_reasoning = bool(self._render(answered))
        self._find_parts_only_roles()
        roles = ("tool", UNKNOWN_ROLE, OTHER_RESULT_ROLE)
        if [role for role in roles if self._takes("user", "assistant", role)] == [OTHER_RESULT_ROLE]:
            self._result_role = OTHER_RESULT_ROLE

    def _render(self, messages: list[JsonObject], **variables: Any) -> str:
        """The prompt, or "" when the template refuses."""
        try:
            return self._renderer.render(self._shaped(messages), self._variables | variables).text
        except Exception:
            return ""

    def _shaped(self, messages: list[JsonObject]) -> list[JsonObject]:
        shaped = [dict(message) for message in messages]
        for message in shaped:
            if self._needs_reasoning and message["role"] == "assistant":
                message.setdefault("reasoning_content", "")
            if message["role"] in self._parts_only_roles and isinstance(message.get("content"), str):
                message["content"] = parts([message["content"]])
            if message["role"] == "tool":
                message["role"] = self._result_role
        return shaped

    def _shows(self, messages: list[JsonObject], *words: str, **variables: Any) -> bool:
        """Whether the prompt has the content of every message, and these words too."""
        text = self._render(messages, **variables)
        said = [message["content"] for message in messages if isinstance(message.get("content"), str)]
        return bool(text) and all(word in text for word in (*said, *words))

    def _takes(self, *roles: str) -> bool:
        return self._shows(turns(*roles))

    def _find_parts_only_roles(self) -> None:
        for role, roles in SETTINGS.items():
            if self._takes(*roles):
                continue
            self._parts_only_roles |= {role}
            if not self._takes(*roles):
                self._parts_only_roles -= {role}


def turns(*roles: str) -> list[JsonObject]:
    return [{"role": role, "content": word} for role, word in zip(roles, TURN_WORDS, strict=False)]


def parts(texts: Sequence[str]) -> list[JsonObject]:
    return [{"type": "text", "text": text} for text in texts]


class CapabilityDetector(ProbeRunner):
    def capabilities(self) -> TemplateCapabilities:
        capabilities = TemplateCapabilities(
            string_roles=frozenset(SETTINGS) - self._parts_only_roles,
            parts_roles=frozenset(role for role in SETTINGS if self._takes_parts(role)),
            result_role=self._result_role,
            needs_reasoning=self._needs_reasoning,
            needs_tool_list=self._variables["tools"] == [],
        )
        capabilities = self._with_empty_content(capabilities)
        capabilities = self._with_role_capabilities(capabilities)
        capabilities = self._with_tool_capabilities(capabilities)
        capabilities = self._with_call_capabilities(capabilities)
        capabilities = self._with_reasoning_capabilities(capabilities)
        return self._with_step_capabilities(capabilities)

    def sample_prompt(self, variables: JsonObject) -> str:
        """The prompt for one question, or "" when the template refuses these variables."""
        return self._render(turns("user"), **variables)

    def tool_prompt(self, tool: JsonObject) -> str:
        """The prompt for one question with this tool, or "" when the template refuses it."""
        return self._render(turns("user"), tools=[tool])

    def reports_tail(self) -> bool:
        """Whether the tail that the renderer reports is exactly what a generation prompt adds."""
        for roles in (["user"], ["user", "assistant", "user"], ["user", "assistant", "tool"]):
            messages = turns(*roles)
            history = self._render(messages, add_generation_prompt=False)
            if not history:
                continue
            rendering = self._renderer.render(self._shaped(messages), self._variables)
            if rendering.tail is None or rendering.text != history + rendering.tail:
                return False
            if roles == ["user"] and not rendering.tail:
                return False
        return True

    # Late instructions

    def _takes_in_place(self, *roles: str) -> bool:
        """Whether it also keeps the messages in their order."""
        text = self._render(turns(*roles))
        places = [text.find(word) for word in TURN_WORDS[: len(roles)]]
        # Some templates put the opening instructions with the last question.
        in_order = places[1:] if roles[0] in INSTRUCTION_ROLES else places
        return min(places) >= 0 and in_order == sorted(in_order)

    def _takes_late(self, role: str) -> bool:
        settings = (
            ("system", "user", "assistant", role, "user"),
            ("user", "assistant", role, "user"),
            ("user", role),
        )
        return all(self._takes_in_place(*roles) for roles in settings)

    def _keeps_beginning(self) -> bool:
        """Some templates write their own system message, or the tools, only if the history has none."""
        plain = turns("user", "assistant", "user")
        late = [*plain[:2], {"role": "system", "content": TURN_WORDS[3]}, plain[2]]
        beginning = self._render(plain, tools=[TOOL]).partition(TURN_WORDS[1])[0]
        return self._render(late, tools=[TOOL]).startswith(beginning)

    # Content

    def _takes_parts(self, role: str) -> bool:
        roles = SETTINGS[role]
        messages = turns(*roles)
        if role == "tool":
            # Many templates show a result only after its call.
            steps = [self._step(form, content="") for form in (ArgumentForm.OBJECT, ArgumentForm.TEXT)]
            messages = next(filter(self._shows, steps), messages)
        messages[roles.index(role)]["content"] = parts(PART_WORDS)
        text = self._render(messages)
        prints_the_list = f"'{PART_WORDS[0]}'" in text or f'"{PART_WORDS[0]}"' in text
        return all(word in text for word in PART_WORDS) and not prints_the_list

    def _with_empty_content(self, capabilities: TemplateCapabilities) -> TemplateCapabilities:
        stand_ins = {role: self._min_content(role) for role in SETTINGS}
        reasoned = turns(*SETTINGS["assistant"])
        reasoned[1] |= {"content": "", **self._any_reasoning}
        return replace(
            capabilities,
            empty_content={role: text for role, text in stand_ins.items() if text},
            reasoning_alone=bool(self._render(reasoned)),
        )

    def _min_content(self, role: str) -> str:
        """The least that the template lets a message of this role say."""
        roles = SETTINGS[role]
        messages = turns(*roles)
        for text in EMPTY_CONTENTS:
            messages[roles.index(role)]["content"] = text
            if self._render(messages):
                return text
        return ""

    # Roles and tools

    def _with_role_capabilities(self, capabilities: TemplateCapabilities) -> TemplateCapabilities:
        # A template that prints any role it is given has not shown that its model knows this one.
        echoed = self._render(turns(UNKNOWN_ROLE, "user")).lower().replace(UNKNOWN_ROLE, "developer")
        knows_developer = echoed != self._render(turns("developer", "user")).lower()
        return replace(
            capabilities,
            system=self._takes("system", "user") and self._takes("system", "user", "assistant", "user"),
            several_systems=self._takes("system", "system", "system", "user"),
            late_system=self._takes_late("system"),
            late_without_opening=self._keeps_beginning(),
            developer=knows_developer and self._takes("developer", "user"),
            several_developers=knows_developer and self._takes("system", "developer", "developer", "user"),
            late_developer=knows_developer and self._takes_late("developer"),
            repeated_user=self._takes("user", "user"),
            repeated_assistant=self._takes("user", "assistant", "assistant", "user"),
            assistant_first=self._takes("assistant", "user"),
            no_user=self._takes("system") or self._takes("assistant"),
            orphan_results=self._takes("user", "assistant", "tool", "tool", "assistant"),
        )

    def _with_tool_capabilities(self, capabilities: TemplateCapabilities) -> TemplateCapabilities:
        openings = [roles for roles in (["user"], ["system", "user"]) if self._takes(*roles)]
        return replace(
            capabilities,
            tools=all(self._shows(turns(*roles), TOOL_DESCRIPTION, tools=[TOOL]) for roles in openings),
            tools_without_question=self._shows(turns("system"), TOOL_DESCRIPTION, tools=[TOOL]),
            tools_before_question=self._shows(turns("assistant", "user"), TOOL_DESCRIPTION, tools=[TOOL]),
            bare_tools=self._shows(turns("user"), TOOL_NAME, tools=[BARE_TOOL]),
        )

    # Past calls

    def _step(self, form: ArgumentForm, count: int = 1, **fields: Any) -> list[JsonObject]:
        """A question, a message with `count` calls and these fields, and the results."""
        calls, results = [], []
        for index in range(count):
            call_id = self._family.repair_call_id(f"call_{index}", TOOL_NAME, index)
            arguments: JsonObject | str = {PARAMETER: ARGUMENT_WORDS[index]}
            if form is ArgumentForm.TEXT:
                arguments = f'{{"{PARAMETER}": "{ARGUMENT_WORDS[index]}"}}'
            function = {"name": TOOL_NAME, "arguments": arguments}
            calls.append({"id": call_id, "type": "function", "function": function})
            results.append(
                {"role": "tool", "tool_call_id": call_id, "content": RESULT_WORDS[index], "name": TOOL_NAME}
            )
        return [*turns("user"), {"role": "assistant", "tool_calls": calls, **fields}, *results]

    def _with_call_capabilities(self, capabilities: TemplateCapabilities) -> TemplateCapabilities:
        """The first form of arguments and of blank content that gives a sound prompt is the template's."""
        for form in (ArgumentForm.OBJECT, ArgumentForm.TEXT):
            for blank in BLANK_CONTENTS:
                if self._sound_call_prompt(form, blank):
                    return self._with_call_details(capabilities, form, blank)
        named = turns("user", "assistant", "user")
        named[1][CALL_NAME_FIELD] = TOOL_NAME
        # That is the model's way only if it writes a call as its name and then its arguments.
        is_own_way = self._family.write_calls([(TOOL_NAME, {}, None)]).split() == [TOOL_NAME, "{}"]
        if is_own_way and self._shows(named, TOOL_NAME):
            return replace(capabilities, call_name_field=CALL_NAME_FIELD)
        return capabilities

    def _sound_call_prompt(self, form: ArgumentForm, blank: JsonObject) -> str:
        """The prompt for one step, or "" if the call is missing from it or garbled."""
        text = self._render(self._step(form, **blank))
        if ARGUMENT_WORDS[0] not in text or RESULT_WORDS[0] not in text:
            return ""
        prints_python_dict = f"{{'{PARAMETER}'" in text
        encodes_json_twice = f'\\"{PARAMETER}' in text
        prints_none = text.count("None") > self._render(turns("user")).count("None")
        if prints_python_dict or encodes_json_twice or prints_none:
            return ""
        return text

    def _takes_either_form(self, blank: JsonObject) -> bool:
        """Text must give the prompt that an object gives, and must be shown even if it is not JSON."""
        from_object = self._sound_call_prompt(ArgumentForm.OBJECT, blank)
        if from_object != self._sound_call_prompt(ArgumentForm.TEXT, blank):
            return False
        broken = self._step(ArgumentForm.TEXT, **blank)
        broken[1]["tool_calls"][0]["function"]["arguments"] = f'{{"{PARAMETER}": "{ARGUMENT_WORDS[0]}'
        return self._shows(broken, ARGUMENT_WORDS[0])

    def _with_call_details(
        self, capabilities: TemplateCapabilities, form: ArgumentForm, blank: JsonObject
    ) -> TemplateCapabilities:
        argument = ARGUMENT_WORDS[0]
        plain = self._step(form, **blank)
        with_text = self._step(form, content=TEXT_BESIDE_CALLS)
        with_reasoning = self._step(form, content=TEXT_BESIDE_CALLS, **self._any_reasoning)
        answer_and_question = turns("user", "assistant", "user")[1:]
        unnamed = self._step(form, **blank)
        del unnamed[-1]["name"]
        return replace(
            capabilities,
            arguments=ArgumentForm.EITHER if self._takes_either_form(blank) else form,
            blank_content=blank,
            calls_first=self._shows([*plain[1:], *turns("user")], argument, tools=[TOOL]),
            parallel_calls=self._shows(self._step(form, count=2, **blank), *ARGUMENT_WORDS),
            text_with_calls=self._shows(with_text, argument),
            text_with_answered_calls=self._shows([*with_text, *answer_and_question], argument),
            text_with_later_calls=self._shows([*plain, *with_text[1:]]),
            text_and_reasoning_with_calls=self._shows(with_reasoning),
            reused_ids=self._takes_reused_ids(form, blank),
            result_ids=self._render(plain).count(plain[-1]["tool_call_id"]) > 1,
            unnamed_results=self._shows(unnamed, argument),
        )

    def _takes_reused_ids(self, form: ArgumentForm, blank: JsonObject) -> bool:
        """A template that looks a result's call up in the whole history may find the wrong one."""
        question, calls, *results = self._step(form, count=2, **blank)
        first, second = calls["tool_calls"]
        second["function"]["name"] = OTHER_TOOL_NAME
        del results[0]["name"], results[1]["name"]
        steps = [
            question,
            calls | {"tool_calls": [first]},
            results[0],
            calls | {"tool_calls": [second]},
            results[1],
        ]
        expected = self._render(steps).replace(second["id"], first["id"])
        second["id"] = results[1]["tool_call_id"] = first["id"]
        return self._render(steps) == expected

    def _with_step_capabilities(self, capabilities: TemplateCapabilities) -> TemplateCapabilities:
        """What may stand before and after a step."""
        system = {"role": "system", "content": TURN_WORDS[1]}
        user = {"role": "user", "content": TURN_WORDS[2]}
        if capabilities.arguments is None:
            step = [*turns("user"), {"role": "assistant", "content": TEXT_BESIDE_CALLS}]
            if capabilities.orphan_results:
                step.append({"role": "tool", "content": RESULT_WORDS[0]})
        else:
            step = self._step(capabilities.arguments, **capabilities.blank_content)
        if capabilities.reasoning_field:
            step[1] |= self._any_reasoning
        thinking = self._family.thinking_variables(True, None, self._renderer.variables)
        alone = self._render(step, tools=[TOOL], **thinking)
        until_result = alone.partition(RESULT_WORDS[0])[0]
        answered = self._render([*step, {**user, "role": "assistant"}], tools=[TOOL], **thinking)
        followed = self._render([*step, user], tools=[TOOL], **thinking)
        return replace(
            capabilities,
            system_in_steps=self._shows([system, *step]) or not self._shows(step),
            system_after_result=self._shows([*step, system]),
            user_after_result=self._shows([*step, user]),
            user_within_steps=followed.startswith(until_result),
            answer_drops_reasoning=REASONING in alone and REASONING not in answered,
        )

    # Past reasoning

    def _with_reasoning_capabilities(self, capabilities: TemplateCapabilities) -> TemplateCapabilities:
        reasoned = turns("user", "assistant", "user")
        reasoned[1] |= self._any_reasoning
        return replace(
            capabilities,
            reasoning_field=self._reasoning_field(capabilities),
            refuses_reasoning=self._takes("user", "assistant", "user") and not self._render(reasoned),
        )

    def _reasoning_field(self, capabilities: TemplateCapabilities) -> str | None:
        """Most templates show only the reasoning since the last question, so that is where it is put."""
        thinking = self._family.thinking_variables(True, None, self._renderer.variables)
        for name in self._reasoning_fields:
            step = self._step(capabilities.arguments or ArgumentForm.OBJECT, **capabilities.blank_content)
            answered = turns("user", "assistant")
            step[1][name] = answered[1][name] = REASONING
            if REASONING in self._render(step, **thinking):
                return name
            if REASONING in self._render(answered, add_generation_prompt=False, **thinking):
                return name
        return None
