"""Write a history as prompt text with one renderer, repairing what that renderer can't take."""

import secrets
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass

from app.json_types import JsonObject
from app.prompt.errors import PromptError
from app.prompt.history.dicts import message_dicts
from app.prompt.history.normalize import normalize
from app.prompt.history.quotes import Cuts, hide_quotes
from app.prompt.history.repair import repair
from app.prompt.media import MediaForms, Placeholders, find_media_forms, item_order
from app.prompt.messages import Conversation, HistoryCall, Message
from app.prompt.tail import find_tail, tail_after, with_suffix
from app.prompt.template.capabilities import TemplateCapabilities
from app.prompt.template.chat_template import ChatTemplate
from app.prompt.template.cuts import find_cuts
from app.prompt.template.probe import Prober
from app.prompt.template.renderer import Renderer, Rendering
from app.prompt.template.thinking_variables import ThinkingVariables
from app.prompt.tokens.control_tokens import Escaper, unmask, well_formed
from app.prompt.tools.fitting import ToolFitter
from parsers import Family
from parsers.family import Reasoning

# Random, so that no client can type it.
_MESSAGE_END = f"C{secrets.token_hex(10)}"
_MAX_REASON_LENGTH = 500
_NO_MASK = Escaper([])


def call_ids(messages: Iterable[Message]) -> set[str]:
    return {call.id for message in messages for call in message.tool_calls if call.id}


class Writer:
    def __init__(self, renderer: Renderer, family: Family, defaults: JsonObject, content_format: str) -> None:
        self.renderer = renderer
        self._family = family
        prober = Prober(renderer, family, defaults)
        self.capabilities = prober.capabilities().preferring(content_format)
        self.thinking = ThinkingVariables(prober.sample_prompt, renderer.variables, family)
        self._reports_tail = prober.reports_tail()
        self.tool_fitter = ToolFitter(prober.tool_prompt)
        self._probe_variables = {**defaults, "documents": None, "add_generation_prompt": True}
        self._probe_variables |= self.thinking.variables(True, None)
        self.cuts = self._find_cuts()
        self.media_forms: MediaForms | None = None

    def learn_media(self, placeholders: Placeholders, added_tokens: Collection[str]) -> None:
        """For a model that takes media."""
        if isinstance(self.renderer, ChatTemplate):
            self.media_forms = find_media_forms(placeholders, added_tokens, self._render_probe)
        else:
            # vLLM's renderers would try to load a media part themselves.
            self.media_forms = MediaForms((), placeholders.spell)

    def exchange_tokens(self, count: Callable[[str], int]) -> int:
        """The fewest tokens that a past question and its answer take, beside their texts."""
        question, answer = Message("user", "a"), Message("assistant", "a")
        two, three = (count(self._render_probe([question, answer] * past + [question])) for past in (2, 3))
        return max(three - two - 4, 0) if two else 0

    def own_texts(self) -> list[str]:
        """What the renderer is known to write around messages, or to look for in them."""
        call = HistoryCall("moor", {"berth": "jetty", "fathoms": 2}, "call_0")
        step = [Message("assistant", "a", "a", [call]), Message("tool", "a", call_id=call.id)]
        turn = [Message("user", "a"), *step, Message("assistant", "a", "a")]
        # A template may put a marker together, as from `'<|' + role + '|>'`.
        samples = [[Message("system", "a"), *turn, *turn[:end]] for end in (1, 3)]
        return [*(self.renderer.texts or ()), *map(self._render_probe, samples)]

    def _find_cuts(self) -> Cuts:
        # A renderer that tokenizes would tokenize the masks.
        if self.renderer.writes_ids:
            return {}
        block = self._family.reasoning or Reasoning()
        candidates = [*self.renderer.searched, block.opener.strip(), block.closer.strip()]
        return find_cuts(candidates, self.renderer.erased, self._render_probe)

    def _render_probe(self, messages: list[Message], media_forms: MediaForms | None = None) -> str:
        """The prompt, or "" when the template refuses."""
        messages = normalize(Conversation(messages), _NO_MASK, self._family)
        repaired, _ = repair(messages, [], self.capabilities, self._family)
        attempt = self._attempt(self.capabilities, [], self._probe_variables)
        attempt.media_forms = media_forms
        try:
            return unmask(attempt.render(repaired).text)
        except Exception:
            return ""

    def write(
        self,
        conversation: Conversation,
        messages: list[Message],
        tools: list[JsonObject],
        variables: JsonObject,
        *,
        scope: str = "",
        cached_only: bool = False,
    ) -> Rendering:
        """`messages`, `tools` and `variables` are those of the conversation, masked.

        `scope` and `cached_only` are as for `ToolFitter.fit`.
        """
        failures: list[str] = []
        for capabilities in self._traits_to_try(tools):
            fitted = tools
            if capabilities.tools:
                fitted = self.tool_fitter.fit(tools, scope=scope, cached_only=cached_only)
            repaired, shown_tools = repair(messages, fitted, capabilities, self._family)
            repaired = hide_quotes(repaired, self.cuts, self._family)
            attempt = self._attempt(capabilities, shown_tools, variables)
            if conversation.has_media:
                attempt.media_forms = self.media_forms
            try:
                rendering = self._finish(attempt, repaired, conversation)
            except PromptError:
                raise
            # A template is a program, and any exception may come out of it.
            except Exception as error:
                failures.append(str(error) or type(error).__name__)
                continue
            order = item_order(repaired) if conversation.has_media else ()
            # Calls that were written as text are only in `messages`, and renewed ids only in `repaired`.
            ids = call_ids([*messages, *repaired])
            return rendering._replace(item_order=order, call_ids=ids)
        reason = well_formed(unmask(failures[0]))[:_MAX_REASON_LENGTH]
        raise PromptError(f"The chat template can't render this request: {reason}", conversation.param)

    def _traits_to_try(self, tools: list[JsonObject]) -> Iterator[TemplateCapabilities]:
        """Probes can't try every history and every schema, so what is refused gets further tries."""
        yield self.capabilities
        yield self.capabilities.plainest()
        if tools and self.capabilities.tools:
            yield self.capabilities.without_tools()
            yield self.capabilities.plainest().without_tools()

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
        tail = find_tail(rendering.text, messages, lambda history: attempt.render(history).text)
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
        *earlier, final = messages
        if final.tool_calls:
            raise PromptError("A message with tool calls can't be continued.", "continue_final_message")
        rendering = self._render_open_ended(earlier, final)
        if final.role != "assistant":
            return rendering._replace(tail="")
        tail = tail_after(
            rendering.text, earlier, lambda history: self._render_open_ended(history, final).text
        )
        return rendering._replace(tail=tail)

    def _render_open_ended(self, earlier: list[Message], final: Message) -> Rendering:
        """A prompt that stops where the final message's text does.

        Templates always close a message, so a word is put at its end and the prompt is cut there.
        """
        if self.renderer.writes_ids:
            return self.render([*earlier, final], continue_final_message=True)
        closed = self.render([*earlier, with_suffix(final, _MESSAGE_END + " ")]).text
        text, found, rest = closed.rpartition(_MESSAGE_END)
        if not found:
            message = "The chat template leaves out the final message, so it can't be continued."
            raise PromptError(message, "continue_final_message")
        if not rest.startswith(" "):
            # A template that trimmed our space would have trimmed the message's own.
            text = text.rstrip()
        return Rendering(text)
