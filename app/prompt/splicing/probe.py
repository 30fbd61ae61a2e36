"""Find out whether splicing gives a template's own prompts, by trying it on a few sessions."""

from collections.abc import Iterator, Sequence
from itertools import count

from app.prompt.messages import Conversation, Message, Tool, ToolCall, count_calls, last_assistant_positions
from app.prompt.splicing.seam import find_seam
from app.prompt.splicing.splice import Render, Rendered, splice
from app.prompt.template.traits import Traits

# What each request adds: `a` an answer and a question, `s` a step, `S` a step with two calls and text.
# Each kind follows each other, and the first call of a turn comes both with and without earlier calls.
_VARIED = ("a", "a", "s", "S", "s", "a", "a", "s", "S", "S", "a", "S", "a")
# For a template that treats the last so many turns or steps in a way of their own.
_LONG = ("a" * 24, "a", "s" * 24, "s")
_PARAMETERS = {"type": "object", "properties": {"berth": {"type": "string"}}}
_TOOLS = [Tool(name, f"To {name} a ship.", _PARAMETERS) for name in ("moor", "tow", "berth", "launch")]


def splices_exactly(render: Render, traits: Traits) -> bool:
    sessions: tuple[tuple[Iterator[list[Message]], list[Tool]], ...] = (
        (_requests(_VARIED, reasons=True), _TOOLS),
        (_requests(_VARIED, reasons=False), []),
        (_requests(_LONG, reasons=True), _TOOLS),
    )
    return all(_splices_session(requests, tools, render, traits) for requests, tools in sessions)


def _splices_session(
    requests: Iterator[list[Message]], tools: list[Tool], render: Render, traits: Traits
) -> bool:
    earlier = None
    for messages in requests:
        conversation = Conversation(messages, tools)
        whole = render(conversation, 0)
        if earlier and (seam := _seam(earlier, conversation, traits)):
            spliced = splice(earlier, conversation, seam, render)
            if spliced and (not whole or (spliced.rendered.text, spliced.tail) != (whole.text, whole.tail)):
                return False
        earlier = Rendered(conversation, whole.text, count_calls(messages)) if whole else None
    return True


def _seam(earlier: Rendered, conversation: Conversation, traits: Traits) -> int | None:
    old = earlier.conversation.messages
    return find_seam(old, conversation.messages, next(last_assistant_positions(old)), traits)


def _requests(session: Sequence[str], *, reasons: bool) -> Iterator[list[Message]]:
    words = (f"quoin{number}" for number in count())
    messages = [Message("system", next(words)), Message("user", next(words))]
    for kinds in session:
        for kind in kinds:
            messages += _exchange(kind, words, next(words) if reasons else None)
        yield list(messages)


def _exchange(kind: str, words: Iterator[str], reasoning: str | None) -> list[Message]:
    if kind == "a":
        return [Message("assistant", next(words), reasoning), Message("user", next(words))]
    tools, text = (_TOOLS[1:3], next(words)) if kind == "S" else (_TOOLS[:1], None)
    calls = [ToolCall(tool.name, {"berth": next(words)}, next(words)) for tool in tools]
    results = [Message("tool", next(words), call_id=call.id) for call in calls]
    return [Message("assistant", text, reasoning, calls), *results]
