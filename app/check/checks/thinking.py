"""Reasoning: its switch, its budget, and hiding it."""

from typing import Any

from app.check.findings import Fault, PoorAnswer, Skipped, quoted
from app.check.replies import SeenReply
from app.check.subject import PUZZLE, THINKING_OFF, THINKING_ON, Subject

_OFF_SPELLINGS: list[dict[str, Any]] = [
    THINKING_OFF,
    {"chat_template_kwargs": {"enable_thinking": False}},
    {"reasoning_effort": "none"},
]
_OPENERS = ("<think>", "[THINK]", "<seed:think>", "<|channel|>")
_SECOND_PUZZLE = "Find the smallest number with exactly 36 divisors, and prove that none is smaller."
_BUDGET = 12
# Reasoning may pass its budget while the model writes what may be a marker. It is promised never to do so by
# more than the first number. By more than the second, it does so too rarely for two prompts in a row.
_MAX_OVERSHOOT = 64
_USUAL_OVERSHOOT = 4


async def reasoned_reply(subject: Subject) -> SeenReply:
    """A short reply that has reasoning. Skips the check if the model writes none."""
    reply = await subject.thinking_reply()
    if reply.choice.reasoning:
        return reply
    if reply.choice.content.lstrip().startswith(_OPENERS):
        message = f"Reasoning came back as content: {quoted(reply.choice.content)}."
        raise reply.fault(f"{message} See --reasoning-parser.")
    if reply.reasoning_tokens > _USUAL_OVERSHOOT:  # An empty block may hold a few newlines.
        raise reply.fault(f"Usage counts {reply.reasoning_tokens} reasoning tokens, and none came back.")
    raise Skipped("The model doesn't reason, even with thinking on.")


async def switch(subject: Subject) -> str:
    on = await reasoned_reply(subject)
    if not on.reasoning_tokens:
        raise on.fault("The reply has reasoning, and usage counts no reasoning tokens.")
    replies = [
        await subject.send(subject.chat_request(PUZZLE, 12, thinking_budget=_BUDGET, **spelling))
        for spelling in _OFF_SPELLINGS
    ]
    first = replies[0]
    for other in replies[1:]:
        if first.usage.prompt_tokens != other.usage.prompt_tokens:
            message = "Two spellings of thinking off make prompts of different lengths."
            raise Fault(message, first.request, other.request)
    if any(reply.choice.reasoning for reply in replies):
        raise Skipped("The model reasons with thinking off too, as those do whose template has no switch.")
    return f"The model reasons with thinking on, and not with {len(replies)} spellings of off."


async def budget(subject: Subject) -> str:
    await reasoned_reply(subject)
    overshot = []
    for puzzle in (PUZZLE, _SECOND_PUZZLE):
        room = _BUDGET + _MAX_OVERSHOOT + 8
        reply = await subject.send(subject.chat_request(puzzle, room, thinking_budget=_BUDGET, **THINKING_ON))
        limit = int(reply.adjusted.get("thinking_budget", _BUDGET))
        summary = f"With a budget of {limit}, the reasoning took {reply.reasoning_tokens} tokens"
        if reply.reasoning_tokens > limit + _USUAL_OVERSHOOT:
            overshot.append(reply.request)
            if len(overshot) == 2 or reply.reasoning_tokens > limit + _MAX_OVERSHOOT:
                raise Fault(f"{summary}.", *overshot)
        elif reply.reasoning_tokens >= limit - 1:  # The newline that the engine adds may count as framing.
            if not reply.choice.answer:
                raise PoorAnswer(f"{summary}, but the model then gave no answer.")
            return f"{summary}, and an answer followed."
    raise Skipped("The model ended its reasoning by itself, before the budget fell due.")


async def hidden(subject: Subject) -> str:
    await reasoned_reply(subject)
    reply = await subject.ask(PUZZLE, 1, include_reasoning=False, logprobs=True, **THINKING_ON)
    choice = reply.choice
    for place, shown in (
        ("the message", choice.reasoning),
        ("the logprobs", choice.reasoning_tokens),
        ("the content fallback", choice.content_fallback),
    ):
        if shown:
            raise reply.fault(f"Hidden reasoning is shown in {place}.")
    if not reply.reasoning_tokens:
        raise Skipped("The model didn't reason this time.")
    return f"{reply.reasoning_tokens} tokens of hidden reasoning are counted, and shown nowhere."
