"""Fit past calls and their results to what a template can render.

A step is an assistant's message with calls, together with the results that directly follow it.
"""

import json

from msgspec.structs import replace

from app.prompt.chat_messages import Message, Role, joined, text_of
from app.prompt.template.capabilities import TemplateCapabilities
from app.work import checkpoint
from parsers import Family

# Around a result that has to be sent as a user's text.
RESULT_TAGS = ("<tool_response>", "</tool_response>")
_NO_RESULT = "(This call has no result.)"


def fit_calls(messages: list[Message], capabilities: TemplateCapabilities, family: Family) -> list[Message]:
    """The messages, with each step in a form that the template renders whole."""
    if capabilities.arguments and not capabilities.reused_ids:
        messages = _with_unique_ids(messages, family)
    last_answer = _last_position(messages, "assistant")
    # Templates show the reasoning of the steps that come after this.
    last_turn = last_answer
    if not capabilities.user_within_steps:
        last_turn = max(last_answer, _last_position(messages, "user"))
    fitted: list[Message] = []
    steps = 0
    step_end = 0
    for position, message in enumerate(messages):
        if position < step_end:
            continue
        if message.tool_calls:
            checkpoint()
            step_end = _end_of_results(messages, position + 1)
            results = messages[position + 1 : step_end]
            if position > last_turn and _takes_text_or_reasoning(message, capabilities):
                thought = f"{message.reasoning}\n\n{text_of(message.content)}"
                message = replace(message, content=None, reasoning=thought)
            loses_text = _loses_text(message, capabilities, answered=position < last_answer, later=steps > 0)
            fitted += _fit_step(message, results, capabilities, family, loses_text=loses_text)
            steps += 1
        elif message.role == "tool":
            fitted.append(_fit_orphan(message, capabilities))
        else:
            fitted.append(message)
    return fitted


def _with_unique_ids(messages: list[Message], family: Family) -> list[Message]:
    """Renew each id that an earlier step has used. Some clients number their calls anew in each step."""
    # The id that each one stands for at this point.
    ids: dict[str | None, str | None] = {}
    fitted = []
    for position, message in enumerate(messages):
        for call in message.tool_calls:
            if call.id in ids:
                ids[call.id] = family.repair_call_id(f"{call.id}_{position}", call.name, position)
            else:
                ids[call.id] = call.id
        if any(ids[call.id] != call.id for call in message.tool_calls):
            message = replace(
                message, tool_calls=[replace(call, id=ids[call.id]) for call in message.tool_calls]
            )
        elif ids.get(message.call_id, message.call_id) != message.call_id:
            message = replace(message, call_id=ids[message.call_id])
        fitted.append(message)
    return fitted


def _last_position(messages: list[Message], role: Role) -> int:
    """The position of this role's last message without calls, or -1."""
    for position in reversed(range(len(messages))):
        if messages[position].role == role and not messages[position].tool_calls:
            return position
    return -1


def _end_of_results(messages: list[Message], start: int) -> int:
    end = start
    while end < len(messages) and messages[end].role == "tool":
        end += 1
    return end


def _takes_text_or_reasoning(message: Message, capabilities: TemplateCapabilities) -> bool:
    """Whether a message has both beside its calls, where the template has room for only one.

    As a turn of its own the text would count as an answer, and the reasoning before it would be dropped.
    """
    if not (message.content and message.reasoning):
        return False
    return capabilities.answer_drops_reasoning and not capabilities.text_and_reasoning_with_calls


def _loses_text(message: Message, capabilities: TemplateCapabilities, *, answered: bool, later: bool) -> bool:
    """Whether the template would drop, or refuse, what a message says beside its calls.

    `answered`: an answer comes after this step. `later`: another step comes before it.
    """
    if not message.content:
        return False
    if later and not capabilities.text_with_later_calls:
        return True
    if message.reasoning and not capabilities.text_and_reasoning_with_calls:
        return True
    if answered:
        return not capabilities.text_with_answered_calls
    return not capabilities.text_with_calls


def _fit_step(
    message: Message,
    results: list[Message],
    capabilities: TemplateCapabilities,
    family: Family,
    *,
    loses_text: bool,
) -> list[Message]:
    """The messages for one step. `loses_text`: the template would drop its text beside the calls."""
    if capabilities.arguments is None or (loses_text and not capabilities.repeated_assistant):
        results = _one_for_each_call(message, results)
        if capabilities.call_name_field:
            turns = _calls_as_turns(message, capabilities.call_name_field)
        else:
            turns = [_calls_as_text(message, family)]
        return [*turns, *(_fit_orphan(result, capabilities) for result in results)]
    if loses_text:
        text_turn = Message("assistant", message.content)
        return [text_turn, *_fit_results(replace(message, content=None), results, capabilities)]
    return _fit_results(message, results, capabilities)


def _fit_results(
    message: Message, results: list[Message], capabilities: TemplateCapabilities
) -> list[Message]:
    """A step whose calls the template renders as calls."""
    names = {call.id: call.name for call in message.tool_calls}
    if capabilities.parallel_calls and not capabilities.result_ids:
        results = _one_for_each_call(message, results)
    orphans = [_fit_orphan(result, capabilities) for result in results if result.call_id not in names]
    if not capabilities.unnamed_results:
        results = [_named(result, names.get(result.call_id, "")) for result in results]
    if len(message.tool_calls) > 1 and not capabilities.parallel_calls:
        return [*_one_call_at_a_time(message, results), *orphans]
    if capabilities.orphan_results:
        return [message, *results]
    matched = [result for result in results if result.call_id in names]
    return [message, *matched, *orphans]


def _one_for_each_call(message: Message, results: list[Message]) -> list[Message]:
    """Just one result for each call before the last answered one, for pairing by position."""
    ids = [call.id for call in message.tool_calls]
    if [result.call_id for result in results] == ids:
        return results
    results_by_id = _by_id(results)
    last_answered = max((position for position, each in enumerate(ids) if each in results_by_id), default=0)
    fitted = []
    for call_id in ids[:last_answered]:
        fitted.append(joined(results_by_id.pop(call_id, [Message("tool", _NO_RESULT, call_id=call_id)])))
    return fitted + [result for result in results if result.call_id in results_by_id]


def _by_id(results: list[Message]) -> dict[str | None, list[Message]]:
    results_by_id: dict[str | None, list[Message]] = {}
    for result in results:
        results_by_id.setdefault(result.call_id, []).append(result)
    return results_by_id


def _named(result: Message, name: str) -> Message:
    if result.name is None:
        return replace(result, name=name)
    return result


def _one_call_at_a_time(message: Message, results: list[Message]) -> list[Message]:
    """A step for each call. The first keeps the message's text and reasoning."""
    results_by_id = _by_id(results)
    fitted = []
    for call in message.tool_calls:
        fitted.append(replace(message, tool_calls=[call]))
        fitted += results_by_id.pop(call.id, [])
        message = Message("assistant", None)
    return fitted


def _calls_as_text(message: Message, family: Family) -> Message:
    calls = family.write_calls([(call.name, call.arguments, call.id) for call in message.tool_calls])
    content = "\n".join(text for text in (text_of(message.content), calls) if text)
    return Message("assistant", content, reasoning=message.reasoning)


def _calls_as_turns(message: Message, name_field: str) -> list[Message]:
    turns = [Message("assistant", message.content, message.reasoning)] if message.content else []
    for call in message.tool_calls:
        arguments = json.dumps(call.arguments, ensure_ascii=False)
        turns.append(Message("assistant", arguments, extra={name_field: call.name}))
    return turns


def _fit_orphan(result: Message, capabilities: TemplateCapabilities) -> Message:
    """A result whose call the template won't see, as a user's message if the template needs that."""
    if capabilities.orphan_results:
        return result
    return Message("user", "\n".join([RESULT_TAGS[0], text_of(result.content), RESULT_TAGS[1]]))
