"""Fit system and developer messages to a template, each as near to its place as the template allows.

A late one never moves to the front: that would change the prompt from its first tokens on, and the engine
would have to compute the whole history again.
"""

from itertools import takewhile

from msgspec.structs import replace

from app.prompt.messages import INSTRUCTION_ROLES, Message, Role, joined, text_of
from app.prompt.template.capabilities import TemplateCapabilities

NOTE_TAGS = ("<system_message>", "</system_message>")


def with_instructions(messages: list[Message], text: str) -> list[Message]:
    """Add text to the opening instructions."""
    added = Message("system", text)
    if messages[0].role in INSTRUCTION_ROLES:
        return [joined([messages[0], added]), *messages[1:]]
    return [added, *messages]


def fit_instructions(messages: list[Message], capabilities: TemplateCapabilities) -> list[Message]:
    opening = list(takewhile(lambda message: message.role in INSTRUCTION_ROLES, messages))
    late_roles = _late_roles(capabilities) if opening or capabilities.late_without_opening else {}
    rest = _fit_late(messages[len(opening) :], late_roles, capabilities)
    if not opening:
        return rest
    if not (capabilities.several_developers or (capabilities.developer and len(opening) == 1)):
        opening = [replace(message, role="system") for message in opening]
    if not capabilities.system:
        return _in_question(joined(opening), rest, 0)
    if capabilities.several_systems:
        return opening + rest
    return [joined(opening), *rest]


def keep_system_in_sight(messages: list[Message], capabilities: TemplateCapabilities) -> list[Message]:
    """For a template that prints the system message with the last question, and only if that comes last.

    The text is put where the template had it when that question was asked.
    """
    if (
        capabilities.system_in_steps
        or messages[0].role != "system"
        or messages[-1].role in ("user", "system")
    ):
        return messages
    system, *rest = messages
    questions = [position for position, message in enumerate(rest) if message.role == "user"]
    return _in_question(system, rest, max(questions, default=0))


def _in_question(instructions: Message, messages: list[Message], position: int) -> list[Message]:
    instructions = replace(instructions, role="user")
    before, after = messages[:position], messages[position:]
    if after and after[0].role == "user":
        return [*before, joined([instructions, after[0]]), *after[1:]]
    return [*before, instructions, *after]


def _late_roles(capabilities: TemplateCapabilities) -> dict[Role, Role]:
    """The role in which the template takes late instructions of each role."""
    roles: dict[Role, Role] = {}
    if capabilities.late_system:
        roles = {"system": "system", "developer": "system"}
    if capabilities.late_developer:
        roles["developer"] = "developer"
    return roles


def _fit_late(
    messages: list[Message], roles: dict[Role, Role], capabilities: TemplateCapabilities
) -> list[Message]:
    fitted: list[Message] = []
    # The notes to add to the result at each position.
    notes: dict[int, list[Message]] = {}
    for message in messages:
        if message.role not in INSTRUCTION_ROLES:
            fitted.append(message)
            continue
        after_result = fitted[-1].role == "tool"
        if message.role in roles and (capabilities.system_after_result or not after_result):
            fitted.append(replace(message, role=roles[message.role]))
        elif after_result and not capabilities.user_within_steps:
            notes.setdefault(len(fitted) - 1, []).append(_note(message))
        else:
            fitted.append(_note(message))
    for position, added in notes.items():
        fitted[position] = joined([fitted[position], *added])
    return fitted


def _note(instructions: Message) -> Message:
    return Message("user", "\n".join([NOTE_TAGS[0], text_of(instructions.content), NOTE_TAGS[1]]))
