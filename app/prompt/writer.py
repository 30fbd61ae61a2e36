"""Write a history as prompt text with one renderer, and find where the assistant's turn starts."""

import secrets
from contextlib import suppress

from app.prompt.guard import unmask, well_formed
from app.prompt.history import History, text_of
from app.prompt.probing import Prober, turns
from app.prompt.repair import repair
from app.prompt.thinking import Thinking
from app.prompt.types import Json, PromptError, Renderer, Rendering
from parsers import Family

_HISTORY_END = f"H{secrets.token_hex(10)}"
_CONTINUE = f"C{secrets.token_hex(10)}"


class Writer:
    def __init__(self, renderer: Renderer, family: Family, defaults: Json) -> None:
        self.renderer = renderer
        self._family = family
        prober = Prober(renderer, family, defaults)
        self.traits = prober.traits()
        self._finds_tail = prober.finds_tail()
        self.thinking = Thinking(
            lambda extra: prober.render(turns("user"), **extra), renderer.variables, family
        )

    def write(self, history: History, variables: Json, continuing: bool) -> Rendering:
        """Probes can't try every order of roles, so a refused history gets a second try as plain turns."""
        refusals = []
        for traits in (self.traits, None):
            messages, tools = repair(
                history, variables["tools"], traits or self.traits.plainest(), self._family
            )
            try:
                return self._write(messages, {**variables, "tools": tools}, continuing)
            except PromptError:
                raise
            # A template is a program, and any exception may come out of it.
            except Exception as error:
                refusals.append(str(error) or type(error).__name__)
        reason = well_formed(unmask(refusals[0]))[:500]
        raise PromptError(f"The chat template can't render this request: {reason}", "messages")

    def _write(self, messages: list[Json], variables: Json, continuing: bool) -> Rendering:
        if continuing:
            return self._continue(messages, variables)
        rendering = self.renderer.render(messages, variables)
        if self._finds_tail:
            return rendering
        return rendering._replace(tail=self._tail(rendering.text, messages, variables))

    def _tail(self, text: str, messages: list[Json], variables: Json) -> str:
        """Render again to see what follows the history. For most templates the last exchange is enough."""
        with suppress(Exception):
            marked = self.renderer.render(_with_history_end(_last_exchange(messages)), variables).text
            _, found, after = marked.rpartition(_HISTORY_END)
            if found and text.endswith(after):
                return after
        return _shared_ending(text, self.renderer.render(_with_history_end(messages), variables).text)

    def _continue(self, messages: list[Json], variables: Json) -> Rendering:
        *earlier, final = messages
        if "tool_calls" in final:
            raise PromptError("A message with tool calls can't be continued.", "continue_final_message")
        if self.renderer.writes_ids:
            variables = {**variables, "continue_final_message": True}
        rendering = self._open_ended(earlier, final, variables)
        if final["role"] != "assistant":
            return rendering._replace(tail="")
        after = self._open_ended(_with_history_end(earlier), final, variables).text
        return rendering._replace(tail=_shared_ending(rendering.text, after))

    def _open_ended(self, earlier: list[Json], final: Json, variables: Json) -> Rendering:
        if self.renderer.writes_ids:
            return self.renderer.render([*earlier, final], variables)
        rendered = self.renderer.render([*earlier, _extended(final, _CONTINUE + " ")], variables).text
        text, found, rest = rendered.rpartition(_CONTINUE)
        if not found:
            message = "The chat template leaves out the final message, so it can't be continued."
            raise PromptError(message, "continue_final_message")
        # A template that trimmed our space would have trimmed the message's own.
        return Rendering(text if rest.startswith(" ") else text.rstrip())


def _extended(message: Json, suffix: str) -> Json:
    content = message["content"]
    if isinstance(content, str):
        return {**message, "content": content + suffix}
    return {**message, "content": [*content[:-1], {"type": "text", "text": content[-1]["text"] + suffix}]}


def _last_exchange(messages: list[Json]) -> list[Json]:
    """The system message, the last question, and the last step taken since."""
    last = {message["role"]: at for at, message in enumerate(messages)}
    asked = last.get("user", 0)
    first = messages[:1] if asked and messages[0]["role"] in ("system", "developer") else []
    return [*first, messages[asked], *messages[max(asked + 1, last.get("assistant", 0)) :]]


def _with_history_end(messages: list[Json]) -> list[Json]:
    """The same history, with a word of ours as the last thing that a client wrote."""
    if messages and messages[-1]["role"] in ("user", "tool"):
        return [*messages[:-1], _extended(messages[-1], _HISTORY_END)]
    as_parts = any(
        message["role"] == "user" and message["content"] != text_of(message) for message in messages
    )
    content = [{"type": "text", "text": _HISTORY_END}] if as_parts else _HISTORY_END
    return [*messages, {"role": "user", "content": content}]


def _shared_ending(text: str, marked: str) -> str:
    """As much of what follows the history in `marked` as `text` also ends with."""
    _, found, after = marked.rpartition(_HISTORY_END)
    shortest, longest = 0, len(after) if found else 0
    while shortest < longest:
        size = (shortest + longest + 1) // 2
        shortest, longest = (size, longest) if text.endswith(after[-size:]) else (shortest, size - 1)
    return text[len(text) - shortest :]
