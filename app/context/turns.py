"""Where a history may be cut, and what must outlast the cut.

A turn is the user's question and all that the assistant does about it. An agent's turn has many steps, each
a message with calls and their results, and may alone be longer than the context. So a history is cut before
a question or before a step, and a cut within a turn keeps that turn's question.
"""

from collections.abc import Iterable, Sequence

from app.prompt import Message, text_of
from app.prompt.chat_messages import INSTRUCTION_ROLES, opening_length

_SUMMARY_HEADING = "This summary stands for the conversation so far. Go on from where that left off.\n\n"


def cut_points(messages: Sequence[Message], *, prefilled: bool = False) -> list[int]:
    """The positions before which a history may be cut. The last is that of its newest question or step.

    None lies between a call and its result, however late that came.
    """
    if prefilled:
        messages = messages[:-1]
    has_answers = any(message.role == "assistant" for message in messages)
    points: list[int] = []
    call_positions: dict[str | None, int] = {}
    previous_role, last_step, has_result = None, -1, False
    for position, message in enumerate(messages):
        if is_instruction(message):
            continue
        if message.role == "tool":
            has_result = True
            while points and points[-1] > call_positions.get(message.call_id, last_step):
                points.pop()
        elif message.role == "assistant":
            if has_result:
                points.append(position)
            last_step, has_result = position, False
            call_positions.update((call.id, position) for call in message.tool_calls if call.id)
        elif previous_role == "assistant" or (previous_role == "user" and not has_answers):
            points.append(position)
        previous_role = message.role
    return points


def cut_before(messages: Sequence[Message], point: int) -> list[Message]:
    """The history from a cut point on, after the instructions, summary and question that come before it."""
    earlier = messages[:point]
    questions = _question_positions(earlier) if messages[point].role == "assistant" else set()
    kept = (
        message
        for position, message in enumerate(earlier)
        if position in questions or is_instruction(message) or message.is_summary
    )
    return [*_each_instruction_once(kept), *messages[point:]]


def instructions_in(messages: Iterable[Message]) -> list[Message]:
    """The system and developer messages, wherever they stand, without repeats."""
    return _each_instruction_once(filter(is_instruction, messages))


def newest_step(messages: Sequence[Message]) -> int:
    """The position of the assistant's last message, or the history's length if it has none."""
    positions = reversed(range(len(messages)))
    return next((at for at in positions if messages[at].role == "assistant"), len(messages))


def with_summary(kept: Sequence[Message], summary: str) -> list[Message]:
    """The messages that a compaction has kept, with its summary after the opening instructions."""
    opening = opening_length(kept)
    return [*kept[:opening], Message("user", _SUMMARY_HEADING + summary, is_summary=True), *kept[opening:]]


def is_instruction(message: Message) -> bool:
    return message.role in INSTRUCTION_ROLES


def said(instruction: Message) -> tuple[str, str]:
    """What tells one instruction from another, whether it was sent as a string or as parts."""
    return instruction.role, text_of(instruction.content)


def _question_positions(messages: Sequence[Message]) -> set[int]:
    """The positions of the user's messages that began the last turn, and of the latest ones within it.

    What follows a result in the user's role may be a new demand, but also a screenshot that an agent adds.
    """
    first: list[int] = []
    latest: list[int] = []
    previous_role = None
    for position, message in enumerate(messages):
        if message.role == "user":
            if previous_role != "user":
                latest = []
            if previous_role in (None, "assistant"):
                first = latest
            latest.append(position)
        if not is_instruction(message):
            previous_role = message.role
    return {*first, *latest}


def _each_instruction_once(messages: Iterable[Message]) -> list[Message]:
    """The messages without those instructions that a later one repeats. Agents send some at every turn."""
    kept: dict[object, Message] = {}
    for position, message in enumerate(messages):
        key = said(message) if is_instruction(message) else position
        kept.pop(key, None)
        kept[key] = message
    return list(kept.values())
