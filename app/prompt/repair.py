"""Reshape a history so that a template renders all of it. What the template can take is left alone."""

from itertools import groupby, takewhile

from app.prompt.calls import complete_tool, describe_tools, fit_calls
from app.prompt.history import REASONING_FIELDS, History, text_of
from app.prompt.traits import Traits
from app.prompt.types import Json
from parsers import Family

_INSTRUCTING = ("system", "developer")


def repair(
    history: History, tools: list[Json] | None, traits: Traits, family: Family
) -> tuple[list[Json], list[Json] | None]:
    messages = history.messages
    if tools and not traits.tools:
        messages, tools = _with_instructions(messages, describe_tools(tools, family)), None
    elif tools and not traits.bare_tools:
        tools = list(map(complete_tool, tools))
    messages = _fit_instructions(messages, traits)
    if not history.only_text:
        messages = fit_calls(messages, traits, family)
    messages = _fit_turns(messages, traits)
    if not history.only_text or len(traits.string_roles) < 5:
        messages = [_fit_fields(message, traits) for message in messages]
    return messages, tools


def _with_instructions(messages: list[Json], text: str) -> list[Json]:
    added = {"role": "system", "content": text}
    if messages[0]["role"] in _INSTRUCTING:
        return [_joined([messages[0], added]), *messages[1:]]
    return [added, *messages]


def _joined(messages: list[Json]) -> Json:
    if len(messages) == 1:
        return messages[0]
    joined = {**messages[0], "content": "\n\n".join(filter(None, map(text_of, messages)))}
    for name in REASONING_FIELDS:
        if texts := [message[name] for message in messages if isinstance(message.get(name), str)]:
            joined[name] = "\n\n".join(texts)
    return joined


def _fit_instructions(messages: list[Json], traits: Traits) -> list[Json]:
    """Developer messages become system ones, those gather at the front, and that joins the first question."""
    places = [at for at, message in enumerate(messages) if message["role"] in _INSTRUCTING]
    if not places:
        return messages
    if not (traits.late_developer or (traits.developer and places == [0])):
        messages = list(messages)
        for at in places:
            messages[at] = {**messages[at], "role": "system"}
    leading = places[-1] == len(places) - 1
    fits = places == [0] or (
        traits.several_systems if leading else traits.several_systems and traits.late_system
    )
    if traits.system and fits:
        return messages
    instructions = _joined([messages[at] for at in places])
    rest = [message for message in messages if message["role"] not in _INSTRUCTING]
    if traits.system:
        return [instructions, *rest]
    asked = rest[:1] if rest and rest[0]["role"] == "user" else []
    return [_joined([{**instructions, "role": "user"}, *asked]), *rest[len(asked) :]]


def _fit_turns(messages: list[Json], traits: Traits) -> list[Json]:
    if not (traits.repeated_user and traits.repeated_assistant):
        messages = _join_repeats(messages, traits)
    start = sum(1 for _ in takewhile(lambda message: message["role"] in _INSTRUCTING, messages))
    opens_badly = start < len(messages) and not _may_open(messages[start], traits)
    if opens_badly or not (traits.no_user or any(message["role"] == "user" for message in messages)):
        return [*messages[:start], {"role": "user", "content": ""}, *messages[start:]]
    return messages


def _may_open(message: Json, traits: Traits) -> bool:
    if "tool_calls" in message:
        return traits.calls_first
    return message["role"] == "user" or traits.assistant_first


def _join_repeats(messages: list[Json], traits: Traits) -> list[Json]:
    must_join = {"user": not traits.repeated_user, "assistant": not traits.repeated_assistant}
    joined = []
    for role, group in groupby(messages, key=lambda each: "calls" if "tool_calls" in each else each["role"]):
        run = list(group)
        joined += [_joined(run)] if must_join.get(role) else run
    return joined


def _fit_fields(message: Json, traits: Traits) -> Json:
    content, role = message.get("content"), message["role"]
    if isinstance(content, list) and role not in traits.parts_roles:
        content = text_of(message)
        message = {**message, "content": content}
    if isinstance(content, str) and role not in traits.string_roles:
        message = {**message, "content": [{"type": "text", "text": content}]}
    if traits.refuses_reasoning:
        return {key: value for key, value in message.items() if key not in REASONING_FIELDS}
    if traits.reasoning_field == "reasoning" and "reasoning_content" in message:
        message = {**message, "reasoning": message["reasoning_content"]}
    return message
