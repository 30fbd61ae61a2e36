"""Checks of plain replies: streams, logprobs, stop strings, choices, images, the other APIs and a burst."""

import asyncio
from base64 import b64encode
from collections.abc import Coroutine, Iterable
from io import BytesIO
from time import monotonic
from typing import Any, TypeVar

from msgspec import Struct
from PIL import Image

from app.check.chat_replies import (
    EVERY_TOKEN,
    NO_NUMBER,
    LogprobEntry,
    SeenChoice,
    SeenReply,
    diverge_at_near_tie,
)
from app.check.checked_model import THINKING_OFF, CheckedModel, PoorAnswer
from app.check.http_client import Fault, Refusal, Skipped, quoted

# A model is sure of such answers, so ties are rare. The first has characters that take several tokens.
_COPY = "Repeat exactly: The café in 東京 sells 🦀 for 12 €."
_COUNT = "Count from one to twenty, in words."
_PROMPTS = (_COPY, _COUNT, "List the days of the week.")
_BRACKETS = frozenset("<>[]◁▷")
# Two samples of a text with a lower logprob are the same less than once in a million times.
_TOO_UNLIKELY_TWICE = -14

# No model writes one of these unless it is in its prompt.
_CODES = [str(pow(7, 11 + at, 899_981) + 100_000) for at in range(16)]
# A server that takes longer for one request gets a smaller burst, which it can finish within the timeout.
_SLOW_SECONDS = 5
_SMALL_BURST = 4

_GREETING = "Say hello."
_COLOUR_QUESTION = "What color is this image? Answer in one word."
_COLOURS = ("red", "blue")

_Done = TypeVar("_Done")


class _Scores(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]


class _Continuation(Struct):
    text: str
    logprobs: _Scores


class _Continuations(Struct):
    choices: tuple[_Continuation]


class _Counts(Struct):
    input_tokens: int
    output_tokens: int
    # Messages leaves these out of `input_tokens`.
    cache_read_input_tokens: int | None = None


class _Counted(Struct):
    usage: _Counts


async def stream(model: CheckedModel) -> str:
    """Check that a greedy stream equals the whole reply."""
    for prompt in _PROMPTS:
        whole = await model.ask(prompt, 24, **EVERY_TOKEN)
        streamed = await model.ask(prompt, 24, stream=True, **EVERY_TOKEN)
        if not diverge_at_near_tie(whole, streamed):
            _compare(whole, streamed)
            return f"A stream equals the whole reply, over {whole.usage.completion_tokens} tokens."
    return f"A stream equals the whole reply up to a near tie, for each of {len(_PROMPTS)} prompts."


def _compare(whole: SeenReply, streamed: SeenReply) -> None:
    for name, one, other in (
        ("content", whole.choice.content, streamed.choice.content),
        ("reasoning", whole.choice.reasoning, streamed.choice.reasoning),
        ("finish_reason", whole.choice.finish_reason, streamed.choice.finish_reason),
        ("usage", whole.usage, streamed.usage),
    ):
        if one != other:
            message = f"For the same tokens, the {name} is {one!r} whole and {other!r} streamed."
            raise Fault(message, whole.request, streamed.request)


async def logprobs(model: CheckedModel) -> str:
    """Check that the logprobs spell the text, and that a greedy run takes the likeliest tokens."""
    reply = await model.ask(_COPY, 24, stream=True, logprobs=True)
    alternatives = (await model.behaviour()).alternatives
    _check_spelling(reply, reply.choice)
    if not reply.choice.answer:
        raise PoorAnswer("The model wrote no answer.")
    for token in reply.choice.tokens:
        if token.logprob <= NO_NUMBER:
            raise reply.fault(f"The logprob of {token.token!r} is NaN or -inf, so the logits are broken.")
        if len(token.top_logprobs) != alternatives:
            raise reply.fault(
                f"{token.token!r} has {len(token.top_logprobs)} alternatives of {alternatives}."
            )
        for other in token.top_logprobs:
            if other.logprob > token.logprob + 1e-3:
                raise reply.fault(f"A greedy run took {token.token!r}, though {other.token!r} was likelier.")
    return f"{len(reply.choice.tokens)} entries spell the answer, and each is the likeliest token."


def _check_spelling(reply: SeenReply, choice: SeenChoice) -> None:
    for name, text, tokens in (
        ("answer", choice.answer, choice.tokens),
        ("reasoning", choice.reasoning, choice.reasoning_tokens),
    ):
        if not _spell(tokens, text):
            raise reply.fault(
                f"The logprobs spell {quoted(_joined(tokens))}, and the {name} is {quoted(text)}."
            )


def _spell(tokens: list[LogprobEntry], text: str) -> bool:
    """Whether the tokens spell the text. The first and the last may also hold framing or part of a marker."""
    if not text.strip():
        return not _joined(tokens).strip()
    before, found, after = _joined(tokens).partition(text.strip())
    if not found:
        return False
    for surplus, token in ((before.strip(), tokens[0]), (after.strip(), tokens[-1])):
        is_part_of_marker = not _BRACKETS.isdisjoint(surplus) and len(surplus) < len(_joined([token]))
        if surplus and not is_part_of_marker:
            return False
    return True


def _joined(tokens: list[LogprobEntry]) -> str:
    return b"".join(bytes(token.bytes) for token in tokens).decode(errors="replace")


async def stop(model: CheckedModel) -> str:
    """Check that an answer ends just before a stop string.

    The stop string is cut from the model's own answer, so that any model writes it.
    """
    free = await model.ask(_COUNT, 16, **EVERY_TOKEN)
    answer = free.choice.answer
    if len(answer) < 8:
        raise Skipped(f"The model's answer is too short to stop: {quoted(answer)}.")
    middle = len(answer) // 2
    string = answer[middle - 2 : middle + 3]
    expected = answer.partition(string)[0]
    ties = 0
    for is_streamed in (False, True):
        reply = await model.ask(_COUNT, 16, stop=[string], stream=is_streamed, **EVERY_TOKEN)
        content, reason = reply.choice.content, reply.choice.finish_reason
        if string in content:
            raise reply.fault(f"The answer holds its stop string {string!r}: {quoted(content)}.")
        if diverge_at_near_tie(free, reply):
            ties += 1
        elif (content, reason) != (expected, "stop"):
            message = f"At {string!r} the answer should stop as {quoted(expected)}"
            raise Fault(
                f"{message}, but it is {quoted(content)}, with {reason!r}.", free.request, reply.request
            )
    if ties == 2:
        raise Skipped("The model took another way at a near tie, and so may not have met the stop string.")
    return f"The answer ends just before {string!r}."


async def choices(model: CheckedModel) -> str:
    """Check that `n` gives that many choices, sampled apart and each with its own logprobs."""
    sampling = {"temperature": 1.5, "top_p": 1, "top_k": 0, "min_p": 0, "seed": 7}
    reply = await model.ask("Invent a story.", 16, n=3, stream=True, logprobs=True, **sampling)
    expected = reply.adjusted.get("n", "3")
    if str(len(reply.choices)) != expected:
        raise reply.fault(f"The reply has {len(reply.choices)} choices, and should have {expected}.")
    for choice in reply.choices:
        _check_spelling(reply, choice)
    listed = sum(len(choice.tokens) + len(choice.reasoning_tokens) for choice in reply.choices)
    if reply.usage.completion_tokens < listed:
        raise reply.fault(
            f"The choices have {listed} tokens, and usage counts {reply.usage.completion_tokens}."
        )
    if len(reply.choices) == 1:
        raise Skipped("The server or the key allows one sequence at a time, and n was clamped to 1.")
    are_same = len({choice.answer for choice in reply.choices}) == 1
    if are_same and sum(token.logprob for token in reply.choice.tokens) < _TOO_UNLIKELY_TWICE:
        raise reply.fault("All choices are the same unlikely text, so they were not sampled apart.")
    clamp = ", to which n was clamped," if "n" in reply.adjusted else ""
    return f"{expected} choices{clamp} stream side by side, each with its own logprobs."


async def burst(model: CheckedModel) -> str:
    """Check that many streams at once all finish, and that none gets another's text."""
    requests = [
        await model.question(f"Repeat exactly: The ship has {code} boxes.", 16, stream=True, **EVERY_TOKEN)
        for code in _CODES
    ]
    began = monotonic()
    alone = await model.send(requests[0])
    if monotonic() - began > _SLOW_SECONDS:
        requests = requests[:_SMALL_BURST]
    replies = await all_at_once(map(model.send, requests))
    diverge_at_near_tie(alone, replies[0])
    wrong_answers = []
    for code, reply in zip(_CODES, replies, strict=False):
        text = reply.choice.reasoning + reply.choice.content
        if code not in text:
            wrong_answers.append(reply.choice.answer)
        for other, request in zip(_CODES, requests, strict=False):
            if other != code and other in text:
                message = f"Sent at the same time, one request got the number of another: {quoted(text)}."
                raise Fault(message, reply.request, request)
    summary = f"{len(replies)} streams at once all finish, and none has another's text"
    if len(wrong_answers) > len(replies) / 2:
        raise PoorAnswer(f"{summary}. Asked to repeat a number, the model wrote {quoted(wrong_answers[0])}.")
    return f"{summary}."


async def all_at_once(work: Iterable[Coroutine[Any, Any, _Done]]) -> list[_Done]:
    """Run coroutines concurrently. The first exception cancels the others, and is raised."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(each) for each in work]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


async def completions(model: CheckedModel) -> str:
    """Check that a raw prompt gets tokens with real logprobs.

    This is all that a model without a chat template can be asked.
    """
    request = model.request(
        "/v1/completions", prompt="One, two, three,", max_tokens=8, logprobs=0, temperature=0
    )
    (choice,) = (await model.client.fetch(request, _Continuations)).choices
    scores = choice.logprobs
    if not scores.tokens or len(scores.tokens) != len(scores.token_logprobs):
        raise Fault(f"{len(scores.tokens)} tokens have {len(scores.token_logprobs)} logprobs.", request)
    if any(value is None or value <= NO_NUMBER for value in scores.token_logprobs):
        raise Fault("A token's logprob is NaN or -inf, so the logits are broken.", request)
    return f"A raw prompt goes on with {quoted(choice.text)}."


async def responses(model: CheckedModel) -> str:
    """Check that Responses makes a prompt of the same length as chat does."""
    fields = {"input": _GREETING, "max_output_tokens": 4, "store": False, "reasoning": {"effort": "none"}}
    return await _compare_with_chat(model, "/v1/responses", fields)


async def messages(model: CheckedModel) -> str:
    """Check that Messages makes a prompt of the same length as chat does."""
    fields = {"messages": [{"role": "user", "content": _GREETING}], "max_tokens": 4, **THINKING_OFF}
    return await _compare_with_chat(model, "/v1/messages", fields)


async def _compare_with_chat(model: CheckedModel, path: str, fields: dict[str, Any]) -> str:
    chat = await model.ask(_GREETING, 1)
    request = model.request(path, **fields)
    try:
        usage = (await model.client.fetch(request, _Counted)).usage
    except Refusal as refusal:
        if refusal.status == 404:  # A gateway may pass on only some routes.
            raise Skipped(f"This address doesn't serve {path}.") from None
        raise
    length = usage.input_tokens + (usage.cache_read_input_tokens or 0)
    if length != chat.usage.prompt_tokens:
        message = f"One message makes {length} prompt tokens here, and {chat.usage.prompt_tokens} in chat."
        raise Fault(message, request, chat.request)
    if not usage.output_tokens:
        raise Fault("The reply has no output tokens.", request)
    return f"{path} answers, from a prompt as long as chat's."


async def images(model: CheckedModel) -> str:
    """Check that images reach the model, by showing it a red and a blue one."""
    if "image" not in model.card.input_modalities:
        raise Skipped("The model takes no images.")
    blind = await model.ask(_COLOUR_QUESTION, 1)
    red, blue = [await model.ask(_showing(colour), 12, **EVERY_TOKEN) for colour in _COLOURS]
    added = red.usage.prompt_tokens - blind.usage.prompt_tokens
    if added <= 0:
        raise Fault("An image adds no token to the prompt.", red.request, blind.request)
    if _are_alike(red, blue):
        message = (
            "A red and a blue image give the same tokens and logprobs, so the model doesn't get each one."
        )
        raise Fault(message, red.request, blue.request)
    for colour, reply in zip(_COLOURS, (red, blue), strict=True):
        if colour not in reply.choice.answer.lower():
            raise PoorAnswer(
                f"The images reach the model, but it calls a {colour} one {quoted(reply.choice.answer)}."
            )
    return f"The model tells a red image from a blue one, at {added} tokens each."


def _showing(colour: str) -> list[dict[str, Any]]:
    png = BytesIO()
    Image.new("RGB", (112, 112), colour).save(png, "PNG", optimize=True)
    image = {"url": f"data:image/png;base64,{b64encode(png.getvalue()).decode()}"}
    parts = [{"type": "image_url", "image_url": image}, {"type": "text", "text": _COLOUR_QUESTION}]
    return [{"role": "user", "content": parts}]


def _are_alike(first: SeenReply, second: SeenReply) -> bool:
    """Whether two replies have the same tokens and, but for rounding, the same logprobs.

    Even if a model writes the same, another picture moves its logprobs.
    """
    for one, other in zip(first.choice.tokens, second.choice.tokens, strict=False):
        if not one.is_same(other) or abs(one.logprob - other.logprob) > 0.01:
            return False
        alternatives = zip(one.top_logprobs, other.top_logprobs, strict=False)
        if any(abs(own.logprob - theirs.logprob) > 0.25 for own, theirs in alternatives):
            return False
    return True
