"""Plain replies: streams, logprobs, stop strings and several choices."""

from app.check.findings import Fault, PoorAnswer, Skipped, quoted
from app.check.replies import NO_NUMBER, RatedToken, SeenChoice, SeenReply
from app.check.rounding import EVERY_TOKEN, part_at_near_tie
from app.check.subject import Subject

# A model is sure of such answers, so ties are rare. The first has characters that take several tokens.
_COPY = "Repeat exactly: The café in 東京 sells 🦀 for 12 €."
_COUNT = "Count from one to twenty, in words."
_PROMPTS = (_COPY, _COUNT, "List the days of the week.")
_BRACKETS = frozenset("<>[]◁▷")
# Two samples of a text with a lower logprob are the same less than once in a million times.
_TOO_UNLIKELY_TWICE = -14


async def stream(subject: Subject) -> str:
    for prompt in _PROMPTS:
        whole = await subject.ask(prompt, 24, **EVERY_TOKEN)
        streamed = await subject.ask(prompt, 24, stream=True, **EVERY_TOKEN)
        if not part_at_near_tie(whole, streamed):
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


async def logprobs(subject: Subject) -> str:
    reply = await subject.ask(_COPY, 24, stream=True, logprobs=True)
    alternatives = (await subject.habits()).alternatives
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


def _spell(tokens: list[RatedToken], text: str) -> bool:
    """The first and the last token may also hold framing, or a part of a marker."""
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


def _joined(tokens: list[RatedToken]) -> str:
    return b"".join(bytes(token.bytes) for token in tokens).decode(errors="replace")


async def stop(subject: Subject) -> str:
    """The stop string is cut from the model's own answer, so that any model writes it."""
    free = await subject.ask(_COUNT, 16, **EVERY_TOKEN)
    answer = free.choice.answer
    if len(answer) < 8:
        raise Skipped(f"The model's answer is too short to stop: {quoted(answer)}.")
    middle = len(answer) // 2
    string = answer[middle - 2 : middle + 3]
    expected = answer.partition(string)[0]
    ties = 0
    for is_streamed in (False, True):
        reply = await subject.ask(_COUNT, 16, stop=[string], stream=is_streamed, **EVERY_TOKEN)
        content, reason = reply.choice.content, reply.choice.finish_reason
        if string in content:
            raise reply.fault(f"The answer holds its stop string {string!r}: {quoted(content)}.")
        if part_at_near_tie(free, reply):
            ties += 1
        elif (content, reason) != (expected, "stop"):
            message = f"At {string!r} the answer should stop as {quoted(expected)}"
            raise Fault(
                f"{message}, but it is {quoted(content)}, with {reason!r}.", free.request, reply.request
            )
    if ties == 2:
        raise Skipped("The model took another way at a near tie, and so may not have met the stop string.")
    return f"The answer ends just before {string!r}."


async def choices(subject: Subject) -> str:
    sampling = {"temperature": 1.5, "top_p": 1, "top_k": 0, "min_p": 0, "seed": 7}
    reply = await subject.ask("Invent a story.", 16, n=3, stream=True, logprobs=True, **sampling)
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
