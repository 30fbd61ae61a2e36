"""The way from a conversation to token ids: measure, normalize, adapt, render, tokenize."""

import math
from array import array
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec.structs import replace

from app.json_types import JsonObject
from app.media.media_items import PlacedMedia
from app.prompt.bridging import Bridge, SampledStart
from app.prompt.chat_messages import Conversation, Message, count_calls, text_of
from app.prompt.history.adapt import tool_dict
from app.prompt.history.loaded_tools import place_tools
from app.prompt.history.normalize import normalize
from app.prompt.marker_escaping import ModelEscapers
from app.prompt.media_placeholders import Placeholders
from app.prompt.prefill import PrefillWriter, PromptEnding, read_prefill
from app.prompt.prompt_limits import (
    DEFAULT_LIMITS,
    LEFT_OUT,
    ConversationSizes,
    PromptError,
    PromptLimits,
    RenderLimiter,
    TooMuchWork,
)
from app.prompt.prompt_writer import PromptWriter, call_ids
from app.prompt.template.capabilities import TemplateCapabilities
from app.prompt.template.capability_detector import SAMPLE_CALL
from app.prompt.template.chat_template import (
    RESERVED_KWARGS,
    CodeRenderer,
    Rendering,
    check_kwargs,
    renderers_for,
)
from app.prompt.tokens.escaping import (
    ESCAPE_PREFIX,
    MAX_ESCAPE_LENGTH,
    Escaper,
    Spacer,
    unescape,
    with_zero_width_spaces,
)
from app.prompt.tokens.tokenizer import tokenizer_for
from parsers import Family, Vocabulary
from parsers.family import Reasoning, with_calls

# The event loop has time for this many characters, if it need not tokenize them.
_MAX_CHARACTERS_ON_LOOP = 2**19
# A renderer that tokenizes takes no limit, so longer texts are counted before it gets them.
_MAX_UNCOUNTED_CHARACTERS = 2**18
_NO_QUESTION = Message("user", "")
_NO_TEMPLATE = (
    "This model has no chat template. Start the server with --chat-template, or use /v1/completions."
)


@dataclass(slots=True)
class Prompt:
    """A finished prompt: its tokens, its text, and what the parser and the media processor need of it."""

    tokens: "array[int]"
    """Packed as the engine takes them: a long prompt is never a Python object for each token."""
    text: str
    tail: str = ""
    """What the prompt has already written of the assistant's turn."""
    past_calls: int = 0
    past_call_ids: Set[str] = frozenset()
    """The ids of those calls, both as the client sent them and as the prompt has them."""
    item_order: Sequence[int] = ()
    """The numbers in the marks of its media items, in the order of their placeholders."""
    spaced_tokens: "array[int] | None" = None
    """If it has media and typed control tokens: the same prompt, with a zero-width space in each of those."""
    media: Sequence[PlacedMedia] = ()
    """Its items, once the model's processor has put their tokens in place of the placeholders."""
    is_decoded: bool = False
    """Whether its text was made from its tokens."""

    @property
    def ids(self) -> list[int]:
        return self.tokens.tolist()


class PromptBuilder:
    """Makes one model's prompts. It examines the template once, and is then safe to use from any thread."""

    def __init__(
        self,
        tokenizer: Any,
        vocabulary: Vocabulary,
        family: Family,
        *,
        template: str | None,
        template_without_tools: str | None = None,
        renderer: CodeRenderer | None = None,
        trust_control_tokens: bool = False,
        default_kwargs: Mapping[str, Any] | None = None,
        content_format: str = "auto",
        placeholders: Placeholders | None = None,
    ) -> None:
        self._family = family = with_calls(family)
        self._tokenizer = tokenizer_for(tokenizer, vocabulary)
        # `bos_token` and the like. The operator may set these, but a client may not.
        named_tokens = dict(getattr(tokenizer, "special_tokens_map", {}))
        self._reserved_kwargs = RESERVED_KWARGS | named_tokens.keys()
        self._default_kwargs = dict(default_kwargs or {})
        check_kwargs(self._default_kwargs, RESERVED_KWARGS)

        renderers = renderers_for(tokenizer, template, renderer, template_without_tools)
        self._writers = [
            PromptWriter(each, family, self._default_kwargs, content_format) for each in renderers
        ]
        self.reads_effort = any(writer.thinking.reads_effort for writer in self._writers)

        self._vocabulary = vocabulary
        self._placeholders: set[str] = set()
        if placeholders:
            self._placeholders = placeholders.spellings(vocabulary.added)
            for writer in self._writers:
                writer.learn_media(placeholders, vocabulary.added)
        own_texts = [text for writer in self._writers for text in writer.own_texts()]
        escapers = partial(
            ModelEscapers, self._tokenizer, vocabulary, family, renderers, own_texts, self._placeholders
        )
        self._escapers = escapers(is_trusting=trust_control_tokens)
        # A renderer that tokenizes never sees a prefill's reasoning, so it can't keep that as text.
        self._prefill_escaper = None
        if any(each.writes_ids for each in renderers):
            self._prefill_escaper = Escaper(self._tokenizer.special)
            usual, self._escapers = self._escapers, escapers(is_trusting=True)
            if self._lets_through(usual.control_tokens):
                self._escapers = usual
            elif plain := usual.plain_placeholders - vocabulary.added.keys():
                self._escapers.for_media = Spacer(plain)

        self._closer = (family.reasoning or Reasoning()).closer.strip()
        self._exchange_tokens = {writer: writer.exchange_tokens(self._count) for writer in self._writers}
        self._prefill_writers = {
            writer: PrefillWriter(family.reasoning, family.header, partial(self._sample, writer))
            for writer in self._writers
            if family.reasoning
        }

    @property
    def capabilities(self) -> TemplateCapabilities:
        """What the template for requests with tools renders without help."""
        return self._writers[0].capabilities

    @property
    def control_tokens(self) -> Set[int]:
        """The special tokens and the markers, which a tool's result never holds."""
        return self._escapers.control_tokens

    @property
    def fits_tools(self) -> bool:
        """Whether that template rewrites schemas, so that each tool has to be checked."""
        return self._writers[0].tool_fitter.rewrites_schemas

    @property
    def cut_markers(self) -> set[str]:
        """The markers at which that template would cut a message."""
        return {marker for markers in self._writers[0].cut_markers.values() for marker in markers}

    def thinking_variables(self, thinking: bool | None, effort: str | None = None) -> JsonObject:
        """The template variables that switch thinking on or off and set its effort."""
        return dict(self._writers[0].thinking.variables(thinking, effort))

    def variables_in_history(
        self, conversation: Conversation, thinking: bool | None, effort: str | None
    ) -> JsonObject:
        """The variables for thinking, or none if they change only the generation prompt."""
        writer = self._writer_for(conversation)
        variables = writer.thinking.variables(thinking, effort)
        return variables if writer.changes_history(variables) else {}

    def has_placeholder(self, text: str) -> bool:
        """Whether the model's processor would take a part of this text for a media item's place."""
        return any(placeholder in text for placeholder in self._placeholders)

    def build(
        self,
        conversation: Conversation,
        *,
        thinking: bool | None = None,
        effort: str | None = None,
        limits: PromptLimits = DEFAULT_LIMITS,
        on_loop: bool = False,
        max_new: float = math.inf,
        scope: str = "",
        start: SampledStart | None = None,
    ) -> Prompt:
        """Make the prompt, or raise `PromptError`. Each `scope` has its own entries in every cache.

        With `on_loop`, a long rendering raises `TooMuchWork`. `max_new` is as for `PromptTokenizer.encode`.
        With `start`, the prompt begins with those tokens, and its text is only the rest. That may raise
        `NoBridge`.
        """
        writer = self._writer_for(conversation)
        if writer.renderer.writes_ids and max_new < math.inf:
            raise TooMuchWork
        sizes = ConversationSizes(conversation, self._closer)
        if on_loop and sizes.total > _MAX_CHARACTERS_ON_LOOP:
            raise TooMuchWork
        conversation = sizes.within(limits, self._exchange_tokens[writer])
        variables = writer.thinking.variables(thinking, effort)
        render = partial(self._render, writer, variables, scope=scope, cached_only=max_new < math.inf)

        def write(given: Conversation) -> Rendering:
            return (
                self._continue(writer, given, render, scope)
                if given.continue_final_message
                else render(given)
            )

        bridge = start and Bridge(start, write, self._family, self._vocabulary, self._tokenizer)
        with self._limiter(writer, sizes, limits, conversation.param, on_loop=on_loop).running():
            rendering = bridge.rendering(conversation) if bridge else write(conversation)
        text, tokens = self._tokenized(rendering, sizes, limits, max_new, scope)
        if not tokens and not bridge:
            raise PromptError("The chat template made an empty prompt of these messages.", conversation.param)
        known_ids = call_ids(conversation.messages) | conversation.dropped_call_ids
        prompt = Prompt(
            tokens,
            unescape(text),
            tail=(self._prefill_escaper or self._escapers.for_text).unescape_for_parser(rendering.tail or ""),
            past_calls=count_calls(conversation.messages),
            past_call_ids=known_ids | rendering.call_ids,
        )
        if conversation.has_media:
            self._prepare_for_media(prompt, rendering._replace(text=text), limits, scope)
        if bridge:
            prompt.tokens = bridge.joined(prompt.tokens)
            prompt.spaced_tokens = prompt.spaced_tokens and bridge.joined(prompt.spaced_tokens)
        return prompt

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Tokenize a short raw prompt, as the tokenizer itself would."""
        return self.encode_within(text, add_special_tokens, DEFAULT_LIMITS).tolist()

    def encode_markup(self, text: str) -> list[int]:
        """Tokenize a short text whose special tokens are meant as such. Mistral's `encode` reads none."""
        return self._tokenizer.encode(text).tolist()

    def encode_within(self, text: str, add_special_tokens: bool, limits: PromptLimits) -> "array[int]":
        """Tokenize a raw prompt of any length, or raise `PromptError`.

        With `limits.cut`, the result has at least the tokens that are to be kept.
        """
        fitted = limits.fitted(text)
        tokens = self._tokenizer.encode_raw(fitted, add_special_tokens=add_special_tokens, limits=limits)
        if len(text) > len(fitted) >= limits.max_characters and len(tokens) < limits.keep:
            raise limits.too_many_characters(len(text))
        return tokens

    def decode(self, ids: list[int]) -> str:
        """The text of these ids, special tokens included."""
        return self._tokenizer.backend.decode(ids)

    def _count(self, text: str, limits: PromptLimits = DEFAULT_LIMITS) -> int:
        return len(self._tokenizer.encode_raw(text, add_special_tokens=False, limits=limits))

    def _limiter(
        self,
        writer: PromptWriter,
        sizes: ConversationSizes,
        limits: PromptLimits,
        param: str,
        *,
        on_loop: bool,
    ) -> RenderLimiter:
        limiter = RenderLimiter(limits, min(sizes.total, limits.max_characters), param, on_loop=on_loop)
        if not limits.cut and not on_loop:
            count = partial(self._count, limits=limits)
            check_fit = partial(sizes.check_tokens, count, limits, self._exchange_tokens[writer])
            if writer.renderer.writes_ids and sizes.shown > _MAX_UNCOUNTED_CHARACTERS:
                check_fit()
            else:
                limiter.check_fit = check_fit
        return limiter

    def _tokenized(
        self, rendering: Rendering, sizes: ConversationSizes, limits: PromptLimits, max_new: float, scope: str
    ) -> tuple[str, "array[int]"]:
        """The text, still escaped, and its tokens. With `limits.cut`, a start or an end may be missing."""
        text, markers = rendering.text, self._escapers.markers
        has_hole = sizes.total > limits.max_characters and LEFT_OUT in text
        if has_hole and (not limits.cut or rendering.ids is not None):
            raise limits.too_many_characters(sizes.total)
        if rendering.ids is not None:
            if ESCAPE_PREFIX in text:
                return text, self._tokenizer.without_escapes(rendering.ids, self._vocabulary, markers)
            return text, array("i", rendering.ids)
        if has_hole:
            text = text.rpartition(LEFT_OUT)[2] if limits.cut == "left" else text.partition(LEFT_OUT)[0]
        if limits.cut and limits.fitting_characters < limits.max_characters:
            text = limits.fitted(text, extra=text.count(ESCAPE_PREFIX) * MAX_ESCAPE_LENGTH)
        tokens = self._tokenizer.encode(text, max_new, scope, limits=limits, markers=markers)
        if has_hole and len(tokens) < limits.keep:
            raise limits.too_many_characters(sizes.total)
        return text, tokens

    def _lets_through(self, controls: Set[int]) -> bool:
        """Whether a renderer that tokenizes makes any of these tokens out of a tool's result."""
        typed = " ".join(text for text, token in self._vocabulary.added.items() if token in controls)
        step = [Message("user", "a"), Message("assistant", None, tool_calls=[SAMPLE_CALL])]
        counts = []
        for result in ("a", typed):
            rendering = self._sample(
                self._writers[0], [*step, Message("tool", result, call_id=SAMPLE_CALL.id)], True
            )
            counts.append(sum(token in controls for token in rendering.ids or ()))
        return counts[1] > counts[0]

    def _prepare_for_media(
        self, prompt: Prompt, rendering: Rendering, limits: PromptLimits, scope: str
    ) -> None:
        """Add the items' order, and tokens in which the processor can't find a placeholder that was typed."""
        prompt.item_order = rendering.item_order
        if ESCAPE_PREFIX not in rendering.text:
            return
        escapers = self._escapers
        spaced_tokens = self._tokenizer.encode(
            with_zero_width_spaces(rendering.text), scope=scope, limits=limits, markers=escapers.markers
        )
        if any(prompt.text.count(text) > rendering.text.count(text) for text in escapers.plain_placeholders):
            prompt.tokens = spaced_tokens
        else:
            prompt.spaced_tokens = spaced_tokens

    def _writer_for(self, conversation: Conversation) -> PromptWriter:
        if not self._writers:
            raise PromptError(_NO_TEMPLATE, conversation.param)
        if conversation.tools:
            return self._writers[0]
        return self._writers[-1]

    def _escaper_for(self, conversation: Conversation) -> Escaper:
        return self._escapers.for_media if conversation.has_media else self._escapers.for_text

    def _continue(
        self,
        writer: PromptWriter,
        conversation: Conversation,
        render: Callable[[Conversation], Rendering],
        scope: str,
    ) -> Rendering:
        """Render a conversation whose final message is left open."""
        *earlier, final = conversation.messages
        prefill = read_prefill(final, self._family.reasoning)
        if prefill is None:
            rendering = render(conversation)
            # Only after a header does the parser take text for an answer, and a result may need none.
            if (
                final.role == "assistant"
                and text_of(final.content).strip()
                and not self._has_header(rendering)
            ):
                return rendering._replace(tail=self._family.header + (rendering.tail or ""))
            return rendering
        asked = replace(conversation, add_generation_prompt=True, continue_final_message=False)
        rendering = render(replace(asked, messages=earlier or [_NO_QUESTION]))
        # Some templates begin the assistant's turn only after another role's.
        if earlier and earlier[-1].role == "assistant" and not self._has_header(rendering):
            rendering = render(replace(asked, messages=[*earlier, _NO_QUESTION]))
        escaper = self._prefill_escaper or self._escaper_for(conversation)
        ending = self._prefill_writers[writer].ending(rendering.tail or "", prefill, escaper)
        ids = rendering.ids and self._ids_with_ending(rendering.ids, ending, scope)
        text = rendering.text.removesuffix(ending.removed) + ending.added
        return rendering._replace(text=text, tail=ending.tail, ids=ids)

    def _has_header(self, rendering: Rendering) -> bool:
        return self._family.header in (rendering.tail or "")

    def _ids_with_ending(self, ids: list[int], ending: PromptEnding, scope: str) -> list[int]:
        """Change the ending of ids that a renderer made. A token that reaches into removed text is redone."""
        end, dropped, removed = len(ids), b"", ending.removed.encode()
        while len(dropped) < len(removed):
            end -= 1
            dropped = self._vocabulary.pieces[ids[end]] + dropped
        text = dropped.removesuffix(removed).decode(errors="replace") + ending.added
        return [*ids[:end], *self._tokenizer.encode_continuation(text, scope)]

    def _sample(self, writer: PromptWriter, messages: list[Message], thinking: bool) -> Rendering:
        """Render a sample at start-up. The result is empty if the template refuses."""
        conversation = Conversation(messages, continue_final_message=messages[-1].role == "assistant")
        try:
            return self._render(writer, writer.thinking.variables(thinking, None), conversation)
        except PromptError:
            return Rendering("")

    def _render(
        self,
        writer: PromptWriter,
        thinking: JsonObject,
        conversation: Conversation,
        *,
        scope: str = "",
        cached_only: bool = False,
    ) -> Rendering:
        if conversation.documents and "documents" not in writer.renderer.variables:
            message = "This model's chat template takes no documents; put them in a message."
            raise PromptError(message, "documents")
        check_kwargs(conversation.template_kwargs, self._reserved_kwargs)
        opens_turn = conversation.add_generation_prompt and not conversation.continue_final_message
        escaper = self._escaper_for(conversation)
        try:
            conversation = place_tools(conversation)
            messages = normalize(conversation, escaper, self._family)
            tools = [escaper.json(tool_dict(tool)) for tool in conversation.tools]
            variables = {
                **self._default_kwargs,
                **escaper.json(conversation.template_kwargs),
                "documents": escaper.json(conversation.documents) or None,
                "add_generation_prompt": opens_turn,
                **thinking,
            }
            return writer.write(
                conversation, messages, tools, variables, escaper, scope=scope, cached_only=cached_only
            )
        except RecursionError:
            raise PromptError("The messages or tools are nested too deeply.", conversation.param) from None
