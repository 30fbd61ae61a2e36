"""Messages in a role that the API doesn't define, such as `ipython` or `narrator`.

vLLM gives any role to the template. A template does one of four things with such a role: it has a branch for
it, prints it, treats it as another role, or drops or refuses the message. Only the first two keep what the
client said, so in the other cases it becomes a user's message that names the role.

A template that prints a role may also build a token of it, as in `'<|' + role + '|>'`. The role `end` would
then close a turn, though its own text has nothing to escape. So each role is tried on small conversations.
"""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from itertools import islice
from typing import get_args

from app.prompt.chat_messages import Message, Role, text_of
from app.prompt.template.capabilities import TemplateCapabilities
from app.prompt.tokens.escaping import ESCAPE_PREFIX, Escaper
from parsers.derivation.input_format import MESSAGE_WORDS, UNKNOWN_ROLE

USUAL_ROLES = frozenset(get_args(Role))
# Words, which can't end the line or the attribute in which a template prints them.
_PLAIN_ROLE = re.compile(r"\w+(?:[ .-]\w+)*")
# In one conversation. Any further ones are not tried.
_MAX_TRIED = 16


def custom_roles(messages: Iterable[Message]) -> list[str]:
    """The roles of these messages that are not among the usual ones, in the order of their first use."""
    return list({message.role: None for message in messages if message.role not in USUAL_ROLES})


def roles_taken(
    roles: Iterable[str], render: Callable[[list[Message]], str], escaper: Escaper, result_role: str
) -> frozenset[str]:
    """The roles that a template can be given. `render` gives "" when it refuses.

    `result_role` is the template's own name for a tool's message, which may well make a token.
    """

    def prompts(role: str) -> list[str]:
        contexts = (("user", role), (role, "user"), ("user", "assistant", role, "user"))
        return [_prompt_in_order(context, render) for context in contexts]

    def count_markers(prompt: str) -> int:
        return escaper.for_results.text(prompt).count(ESCAPE_PREFIX)

    def is_safe(role: str, prompt: str, neutral: str) -> bool:
        is_printed = prompt.lower() == neutral.lower().replace(UNKNOWN_ROLE, role.lower())
        if not is_printed:
            return prompt != neutral
        is_named = UNKNOWN_ROLE in neutral.lower()
        return is_named and (role == result_role or count_markers(prompt) <= count_markers(neutral))

    neutral = prompts(UNKNOWN_ROLE)
    plain = (role for role in roles if _PLAIN_ROLE.fullmatch(role) and role.lower() not in USUAL_ROLES)
    return frozenset(
        role
        for role in islice(plain, _MAX_TRIED)
        if all(
            prompt and is_safe(role, prompt, other)
            for prompt, other in zip(prompts(role), neutral, strict=True)
        )
    )


def taking(capabilities: TemplateCapabilities, roles: Collection[str]) -> TemplateCapabilities:
    """The capabilities with these roles. Their content is a string, if a user's may be one."""
    if "user" not in capabilities.string_roles:
        return capabilities
    return replace(capabilities, string_roles=capabilities.string_roles.union(roles))


def fit_roles(messages: list[Message], taken: Collection[str]) -> list[Message]:
    """The messages, with a user's in place of each whose custom role is not among those `taken`."""
    return [
        message
        if message.role in USUAL_ROLES or message.role in taken
        else Message("user", f"A message in the role {message.role}:\n{text_of(message.content)}")
        for message in messages
    ]


def _prompt_in_order(roles: Sequence[str], render: Callable[[list[Message]], str]) -> str:
    """The prompt for messages of these roles, or "" unless it has each one's text in its place."""
    words = MESSAGE_WORDS[: len(roles)]
    prompt = render([Message(role, word) for role, word in zip(roles, words, strict=True)])
    # In quotes, a word is part of a list that was printed.
    return prompt if re.search(".*".join(f"{word}(?!')" for word in words), prompt, re.DOTALL) else ""
