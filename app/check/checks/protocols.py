"""The APIs beside chat. Each is asked once, and Responses is told to store nothing."""

from typing import Any

from msgspec import Struct

from app.check.findings import Fault, Refusal, Skipped, quoted
from app.check.replies import NO_NUMBER
from app.check.subject import THINKING_OFF, Subject

_GREETING = "Say hello."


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


async def completions(subject: Subject) -> str:
    """This is all that a model without a chat template can be asked."""
    request = subject.request(
        "/v1/completions", prompt="One, two, three,", max_tokens=8, logprobs=0, temperature=0
    )
    (choice,) = (await subject.client.fetch(request, _Continuations)).choices
    scores = choice.logprobs
    if not scores.tokens or len(scores.tokens) != len(scores.token_logprobs):
        raise Fault(f"{len(scores.tokens)} tokens have {len(scores.token_logprobs)} logprobs.", request)
    if any(value is None or value <= NO_NUMBER for value in scores.token_logprobs):
        raise Fault("A token's logprob is NaN or -inf, so the logits are broken.", request)
    return f"A raw prompt goes on with {quoted(choice.text)}."


async def responses(subject: Subject) -> str:
    fields = {"input": _GREETING, "max_output_tokens": 4, "store": False, "reasoning": {"effort": "none"}}
    return await _compare_with_chat(subject, "/v1/responses", fields)


async def messages(subject: Subject) -> str:
    fields = {"messages": [{"role": "user", "content": _GREETING}], "max_tokens": 4, **THINKING_OFF}
    return await _compare_with_chat(subject, "/v1/messages", fields)


async def _compare_with_chat(subject: Subject, path: str, fields: dict[str, Any]) -> str:
    chat = await subject.ask(_GREETING, 1)
    request = subject.request(path, **fields)
    try:
        usage = (await subject.client.fetch(request, _Counted)).usage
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
