"""What a template can render.

`capability_detector.py` finds that out, and `history/adapt.py` makes up for the rest.
"""

from dataclasses import dataclass, field, replace
from enum import Enum, auto

from app.json_types import JsonObject
from parsers.derivation.input_format import (
    ROLE_CONTEXTS,
)


class ArgumentForm(Enum):
    """How a template takes a past call's arguments."""

    OBJECT = auto()
    TEXT = auto()
    EITHER = auto()


class LoadingForm(Enum):
    """How a template takes a tool that is loaded in the middle of a conversation."""

    TEXT = auto()
    """It has no way of its own, so the definition joins the text of the message that loads it."""
    REFERENCES = auto()
    """As a `tool_reference` part of a result, which names one of `tools` that has `defer_loading`."""
    REFERENCES_AFTER_TEXT = auto()
    """The same, also in a result that has text."""
    SYSTEM_MESSAGE = auto()
    """Under `tools`, in a system message."""


@dataclass(frozen=True)
class TemplateCapabilities:
    """What one template renders without help. A flag is true if it renders that thing in full.

    The defaults describe the plainest template: user and assistant text, in turns.
    """

    string_roles: frozenset[str] = frozenset()
    """The roles whose content may be a string."""
    parts_roles: frozenset[str] = frozenset()
    """The roles whose content may be a list of parts."""
    usual_formats: dict[str, str] = field(default_factory=dict)
    """The form of content that vLLM would give it, for each role in which the form changes the prompt."""
    parts_with_tools: bool = True
    """Parts in the message that it puts the tools in. Llama 4's prints those as Python would."""
    empty_content: dict[str, str] = field(default_factory=dict)
    """For each role in which it refuses a message that says nothing, what such a message says instead."""
    reasoning_alone: bool = False
    """An answer that has reasoning and no content."""

    system: bool = False
    several_systems: bool = False
    late_system: bool = False
    """A system message after the conversation has begun, rendered where it stands."""
    late_without_opening: bool = False
    """Late instructions where there are no opening ones, with the prompt's beginning left as it was."""
    system_after_result: bool = False
    system_in_steps: bool = False
    """The system message, when the last message is not the user's."""
    developer: bool = False
    several_developers: bool = False
    """A developer message among other opening instructions."""
    late_developer: bool = False
    repeated_user: bool = False
    """Two user messages in a row."""
    repeated_assistant: bool = False
    assistant_first: bool = False
    no_user: bool = False
    """A history without any user message."""

    reasoning_field: str | None = None
    """The key under which it reads past reasoning. None: it renders none."""
    refuses_reasoning: bool = False
    """It fails on a message that has reasoning."""
    required_reasoning_key: str | None = None
    """A key for reasoning without which it fails on an assistant's message. The value may be empty."""
    answer_drops_reasoning: bool = False
    """It renders a step's reasoning, but only until the assistant's next message without calls."""

    tools: bool = False
    needs_tool_list: bool = False
    """It fails unless `tools` is a list, if only an empty one."""
    tools_without_question: bool = False
    """Tools, in a history without any user message."""
    tools_before_question: bool = False
    """Tools, in a history that the assistant begins."""
    bare_tools: bool = False
    """A tool with no description and no parameters."""
    loading: LoadingForm = LoadingForm.TEXT

    arguments: ArgumentForm | None = None
    """None: it renders no past calls."""
    call_name_field: str | None = None
    """Or it takes each call as a message of its own, with the name under this key and JSON as content."""
    result_role: str = "tool"
    blank_content: JsonObject = field(default_factory=dict)
    """What a message with only calls needs for content: no key, an empty string or None."""
    calls_first: bool = False
    """Calls before any user message."""
    parallel_calls: bool = False
    text_with_calls: bool = False
    text_with_answered_calls: bool = False
    """Text beside calls, when the assistant has answered since."""
    text_with_later_calls: bool = False
    """Text beside calls that follow other calls."""
    text_and_reasoning_with_calls: bool = False
    unnamed_results: bool = False
    """A result that doesn't repeat its tool's name."""
    reused_ids: bool = False
    """A call with the id of one in an earlier step."""
    result_ids: bool = False
    """It prints the id of the call that a result answers."""
    user_after_result: bool = False
    user_within_steps: bool = False
    """A user message after a result, with the steps before it rendered as they were."""
    orphan_results: bool = False
    """A result with no call before it."""

    def preferring(self, content_format: str) -> "TemplateCapabilities":
        """Where the template takes both forms of content, leave it only `string` or only parts (`openai`).

        A tool's result is a string under either, as in vLLM. `auto` stands for the `usual_formats`.
        """
        formats = self.usual_formats
        if content_format != "auto":
            formats = dict.fromkeys(ROLE_CONTEXTS, content_format) | {"tool": "string"}
        chosen = self.string_roles & self.parts_roles & formats.keys()
        as_strings = {role for role in chosen if formats[role] == "string"}
        return replace(
            self,
            string_roles=self.string_roles - (chosen - as_strings),
            parts_roles=self.parts_roles - as_strings,
        )

    def plainest(self) -> "TemplateCapabilities":
        """Only the capabilities of plain turns, for a history whose pieces are taken only singly."""
        return TemplateCapabilities(
            string_roles=self.string_roles,
            parts_roles=self.parts_roles,
            parts_with_tools=self.parts_with_tools,
            empty_content=self.empty_content,
            reasoning_alone=self.reasoning_alone,
            system=self.system,
            system_in_steps=self.system_in_steps,
            reasoning_field=self.reasoning_field,
            refuses_reasoning=self.refuses_reasoning,
            required_reasoning_key=self.required_reasoning_key,
            tools=self.tools,
            needs_tool_list=self.needs_tool_list,
            bare_tools=self.bare_tools,
        )

    def without_tools(self) -> "TemplateCapabilities":
        """The same, with tools described in the system message."""
        return replace(self, tools=False, loading=LoadingForm.TEXT)
