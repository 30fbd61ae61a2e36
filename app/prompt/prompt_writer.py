"""Write a history as prompt text with one renderer.

The parser must know whether the reply starts inside a reasoning block, and only the prompt can say: one
template ends with `<think>`, another with an empty block, a third with neither. But the end of the prompt
can't simply be searched for tags, since a user may have typed one. The parser is given only the text that
follows the history, and that is found in one of two ways.

Most templates end with `if add_generation_prompt`. `ChatTemplate` makes them print a mark there, and a check
at start-up confirms that the tail follows it. For the others, this module renders the history again with a
random word after the last thing that the client wrote. What follows the word is the template's own text. The
word may change how the template goes on, so only as much of that text counts as the real prompt also ends
with.
"""

import secrets
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import product

from msgspec.structs import replace

from app.json_types import JsonObject
from app.prompt.chat_messages import INSTRUCTION_ROLES, Conversation, HistoryCall, Message, TextPart
from app.prompt.history.adapt import adapt_history, message_dicts
from app.prompt.history.custom_roles import custom_roles, fit_roles, roles_taken, taking
from app.prompt.history.loaded_tools import write_loaded_tools
from app.prompt.history.normalize import normalize
from app.prompt.marker_escaping import CutMarkers, RenderHistory, escape_cut_markers, find_cut_markers
from app.prompt.media_placeholders import MEDIA_ROLES, MediaForms, Placeholders, find_media_forms, item_order
from app.prompt.prompt_limits import PromptError
from app.prompt.template.capabilities import LoadingForm, TemplateCapabilities
from app.prompt.template.capability_detector import CapabilityDetector
from app.prompt.template.chat_template import ChatTemplate, Renderer, Rendering
from app.prompt.template.thinking_variables import ThinkingVariables
from app.prompt.tokens.escaping import Escaper, unescape
from app.prompt.tools.tool_fitting import ToolFitter
from parsers import Family
from parsers.derivation.input_format import InputFormat, sample_messages
from parsers.family import Reasoning

# Random, so that no client can type them.
_HISTORY_END = f"H{secrets.token_hex(10)}"
_MESSAGE_END = f"C{secrets.token_hex(10)}"
# How much of each end of a long text is kept when a history is rendered again to find the tail.
_KEPT_END = 2**16
_MAX_REASON_LENGTH = 500
_NO_ESCAPER = Escaper([])


class PromptWriter:
    """Writes prompts with one renderer, which it examines at start-up. `defaults` are template kwargs."""

    def __init__(self, renderer: Renderer, family: Family, defaults: JsonObject, content_format: str) -> None:
        self.renderer = renderer
        self._family = family
        detector = CapabilityDetector(renderer, family, defaults)
        detected = detector.capabilities()
        self.capabilities = detected.preferring(content_format)
        self._with_tools = self.capabilities if detected.parts_with_tools else detected.preferring("string")
        self.thinking = ThinkingVariables(detector.sample_prompt, renderer.variables, family)
        self._reports_tail = _reports_tail(renderer, detector)
        self.tool_fitter = ToolFitter(detector.tool_prompt)
        self._defaults = {**defaults, "documents": None, "add_generation_prompt": True}
        self._changes_history: dict[str, bool] = {}
        self.cut_markers = self._find_cut_markers()
        self.media_forms: MediaForms | None = None
        takes_strings = isinstance(renderer, ChatTemplate) and "user" in detected.string_roles
        self._spells_media = content_format == "string" and takes_strings

    def learn_media(self, placeholders: Placeholders, added_tokens: Collection[str]) -> None:
        """Find out how the renderer gets media. Called once, for a model that takes any."""
        if isinstance(self.renderer, ChatTemplate):
            self.media_forms = find_media_forms(placeholders, added_tokens, self._render_sample)
        else:
            self.media_forms = MediaForms(set(product(MEDIA_ROLES, placeholders.media)), placeholders.spell)

    def exchange_tokens(self, count: Callable[[str], int]) -> int:
        """The fewest tokens that a past question and its answer take, beside their texts."""
        question, answer = Message("user", "a"), Message("assistant", "a")
        two, three = (count(self._render_sample([question, answer] * past + [question])) for past in (2, 3))
        return max(three - two - 4, 0) if two else 0

    def own_texts(self) -> list[str]:
        """What the renderer is known to write around messages, or to look for in them."""
        call = HistoryCall("moor", {"berth": "jetty", "fathoms": 2}, "call_0")
        step = [Message("assistant", "a", "a", [call]), Message("tool", "a", call_id=call.id)]
        turn = [Message("user", "a"), *step, Message("assistant", "a", "a")]
        # A template may put a marker together, as from `'<|' + role + '|>'`.
        samples = [[Message("system", "a"), *turn, *turn[:end]] for end in (1, 3)]
        return [*(self.renderer.texts or ()), *map(self._render_sample, samples)]

    def changes_history(self, thinking: JsonObject) -> bool:
        """Whether these variables for thinking change a prompt before its generation prompt."""

        def histories(variables: JsonObject) -> list[str]:
            question, variables = Message("user", "a"), {**variables, "add_generation_prompt": False}
            samples = [question], [Message("system", "a"), question]
            return [self._render_sample(messages, variables=variables) for messages in samples]

        key = repr(thinking)
        if key not in self._changes_history:
            usual = self.thinking.variables(None, None)
            is_alike = all(written := histories(thinking)) and written == histories(usual)
            self._changes_history[key] = thinking != usual and not is_alike
        return self._changes_history[key]

    def _find_cut_markers(self) -> CutMarkers:
        # A renderer that tokenizes would tokenize the escapes.
        if self.renderer.writes_ids:
            return {}
        block = self._family.reasoning or Reasoning()
        candidates = [*self.renderer.searched, block.opener.strip(), block.closer.strip()]
        return find_cut_markers(candidates, self.renderer.erased, self._render_sample)

    def _render_sample(
        self,
        messages: list[Message],
        media_forms: MediaForms | None = None,
        variables: JsonObject | None = None,
    ) -> str:
        """The prompt, or "" when the template refuses. Without `variables`, thinking is on."""
        if variables is None:
            variables = self.thinking.variables(True, None)
        messages = normalize(Conversation(messages), _NO_ESCAPER, self._family)
        capabilities = taking(self.capabilities, custom_roles(messages))
        adapted, _ = adapt_history(messages, [], capabilities, self._family)
        attempt = self._attempt(capabilities, [], self._defaults | variables)
        attempt.media_forms = media_forms
        try:
            return unescape(attempt.render(adapted).text)
        except Exception:
            return ""

    def write(
        self,
        conversation: Conversation,
        messages: list[Message],
        tools: list[JsonObject],
        variables: JsonObject,
        escaper: Escaper,
        *,
        scope: str = "",
        cached_only: bool = False,
    ) -> Rendering:
        """Adapt and render a conversation, or raise `PromptError` with the template's reason.

        `messages`, `tools` and `variables` are those of the conversation, escaped by `escaper`. `scope` and
        `cached_only` are as for `ToolFitter.fit`.
        """
        failures: list[str] = []
        for history, capabilities in self._ways_to_try(messages, tools, escaper):
            fitted = tools
            if capabilities.tools:
                fitted = self.tool_fitter.fit(tools, scope=scope, cached_only=cached_only)
            # A template that rewrites schemas may skip some of one, which only text keeps whole.
            form = LoadingForm.TEXT if self.tool_fitter.rewrites_schemas else capabilities.loading
            history, referenced = write_loaded_tools(history, tools, form, escaper)
            adapted, shown_tools = adapt_history(history, [*fitted, *referenced], capabilities, self._family)
            adapted = escape_cut_markers(adapted, self.cut_markers, self._family)
            attempt = self._attempt(capabilities, shown_tools, variables)
            if conversation.has_media and (forms := self.media_forms):
                as_text = self._spells_media or (shown_tools and not capabilities.parts_with_tools)
                attempt.media_forms = forms.spelled_out() if as_text else forms
            try:
                rendering = self._finish(attempt, adapted, conversation)
            except PromptError:
                raise
            # A template is a program, and any exception may come out of it.
            except Exception as error:
                failures.append(str(error) or type(error).__name__)
                continue
            order = item_order(adapted) if conversation.has_media else ()
            # Calls that were written as text are only in `messages`, and renewed ids only in `adapted`.
            ids = call_ids([*messages, *adapted])
            return rendering._replace(item_order=order, call_ids=ids)
        reason = unescape(failures[0])[:_MAX_REASON_LENGTH]
        raise PromptError(f"The chat template can't render this request: {reason}", conversation.param)

    def _ways_to_try(
        self, messages: list[Message], tools: list[JsonObject], escaper: Escaper
    ) -> Iterator[tuple[list[Message], TemplateCapabilities]]:
        """The detected capabilities and then ever fewer, since samples can't cover every history."""
        capabilities = self._with_tools if tools else self.capabilities
        if roles := custom_roles(messages):
            if taken := roles_taken(roles, self._render_sample, escaper, capabilities.result_role):
                yield fit_roles(messages, taken), taking(capabilities, taken)
            messages = fit_roles(messages, ())
        yield messages, capabilities
        yield messages, capabilities.plainest()
        if tools and capabilities.tools:
            yield messages, capabilities.without_tools()
            yield messages, capabilities.plainest().without_tools()

    def _attempt(
        self, capabilities: TemplateCapabilities, tools: list[JsonObject], variables: JsonObject
    ) -> "_Attempt":
        if tools or capabilities.needs_tool_list:
            return _Attempt(self.renderer, capabilities, {**variables, "tools": tools})
        return _Attempt(self.renderer, capabilities, {**variables, "tools": None})

    def _finish(self, attempt: "_Attempt", messages: list[Message], conversation: Conversation) -> Rendering:
        if conversation.continue_final_message:
            return attempt.continue_final_message(messages)
        rendering = attempt.render(messages)
        if self._reports_tail:
            return rendering
        tail = _find_tail(rendering.text, messages, lambda history: attempt.render(history).text)
        return rendering._replace(tail=tail)


@dataclass(slots=True)
class _Attempt:
    """A renderer with all that it needs but the messages."""

    renderer: Renderer
    capabilities: TemplateCapabilities
    variables: JsonObject
    media_forms: MediaForms | None = None

    def render(self, messages: list[Message], **more_variables: object) -> Rendering:
        dicts = message_dicts(messages, self.capabilities)
        if self.media_forms:
            dicts = self.media_forms.unmarked(dicts)
        return self.renderer.render(dicts, self.variables | more_variables)

    def continue_final_message(self, messages: list[Message]) -> Rendering:
        """Render the history with its final message left open, and find that message's tail."""
        *earlier, final = messages
        if final.tool_calls:
            raise PromptError("A message with tool calls can't be continued.", "continue_final_message")
        rendering = self._render_open_ended(earlier, final)
        if final.role != "assistant":
            return rendering._replace(tail="")
        tail = _tail_after(
            rendering.text, earlier, lambda history: self._render_open_ended(history, final).text
        )
        return rendering._replace(tail=tail)

    def _render_open_ended(self, earlier: list[Message], final: Message) -> Rendering:
        """A prompt that stops where the final message's text does.

        Templates always close a message, so a word is put at its end and the prompt is cut there.
        """
        if self.renderer.writes_ids:
            return self.render([*earlier, final], continue_final_message=True)
        closed = self.render([*earlier, _with_suffix(final, _MESSAGE_END + " ")]).text
        text, found, rest = closed.rpartition(_MESSAGE_END)
        if not found:
            message = "The chat template leaves out the final message, so it can't be continued."
            raise PromptError(message, "continue_final_message")
        if not rest.startswith(" "):
            # A template that trimmed our space would have trimmed the message's own.
            text = text.rstrip()
        return Rendering(text)


def call_ids(messages: Iterable[Message]) -> set[str]:
    """The ids of all the calls in these messages."""
    return {call.id for message in messages for call in message.tool_calls if call.id}


def _reports_tail(renderer: Renderer, input_format: InputFormat) -> bool:
    """Whether the tail that the renderer reports is exactly what a generation prompt adds."""
    for roles in (["user"], ["user", "assistant", "user"], ["user", "assistant", "tool"]):
        messages = sample_messages(*roles)
        history = input_format.render(messages, add_generation_prompt=False)
        if not history:
            continue
        rendering = renderer.render(input_format.formatted(messages), input_format.variables)
        if rendering.tail is None or rendering.text != history + rendering.tail:
            return False
        if roles == ["user"] and not rendering.tail:
            return False
    return True


def _find_tail(text: str, messages: list[Message], render: RenderHistory) -> str:
    """What `text` has after the history. It is what `render` gave for `messages`."""
    # Fast path: the last exchange is enough for most templates. Not rendering the rest again
    # halves the time for an agent's history (over 5 ms less with Mistral Medium 3.5's template).
    # A template may refuse the shorter history in any way.
    with suppress(Exception):
        after = _after_history(_last_exchange(messages), render)
        if after is not None and text.endswith(after):
            return after
    return _tail_after(text, messages, render)


def _tail_after(text: str, history: list[Message], render: RenderHistory) -> str:
    """The end of `text` that `render` writes after all of `history`."""
    return _shared_ending(text, _after_history(history, render) or "")


def _with_suffix(message: Message, suffix: str) -> Message:
    if isinstance(message.content, list):
        *earlier, last = message.content
        return replace(message, content=[*earlier, TextPart(last.text + suffix)])
    return replace(message, content=(message.content or "") + suffix)


def _after_history(messages: list[Message], render: RenderHistory) -> str | None:
    """What the template writes after a word at the history's end. None if it leaves the word out."""
    messages = [_shortened(message) for message in messages]
    if messages and messages[-1].role in ("user", "tool"):
        marked = [*messages[:-1], _with_suffix(messages[-1], _HISTORY_END)]
    else:
        marked = [*messages, Message("user", _HISTORY_END)]
    _, found, after = render(marked).rpartition(_HISTORY_END)
    return after if found else None


def _shortened(message: Message) -> Message:
    """The message without the middle of a long text, each copy of which would take memory."""

    def short(text: str) -> str:
        return text if len(text) <= 2 * _KEPT_END else text[:_KEPT_END] + text[-_KEPT_END:]

    if isinstance(message.content, list):
        return replace(message, content=[TextPart(short(part.text)) for part in message.content])
    if message.content and len(message.content) > 2 * _KEPT_END:
        return replace(message, content=short(message.content))
    return message


def _last_exchange(messages: list[Message]) -> list[Message]:
    """The system message, the last question, and the last step taken since."""
    last_positions = {message.role: position for position, message in enumerate(messages)}
    question = last_positions.get("user", 0)
    step = max(question + 1, last_positions.get("assistant", 0))
    exchange = [messages[question], *messages[step:]]
    if question > 0 and messages[0].role in INSTRUCTION_ROLES:
        return [messages[0], *exchange]
    return exchange


def _shared_ending(first: str, second: str) -> str:
    """The longest text that both end with. A continued message can be long, so its size is bisected."""
    shortest, longest = 0, len(second)
    while shortest < longest:
        size = (shortest + longest + 1) // 2
        if first.endswith(second[-size:]):
            shortest = size
        else:
            longest = size - 1
    return first[len(first) - shortest :]
