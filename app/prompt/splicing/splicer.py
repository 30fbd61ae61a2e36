"""Splices the prompts of one template, for the requests that allow it."""

import contextlib
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, partial

from app.cache import SizedCache
from app.json_types import JsonObject
from app.prompt.errors import PromptError
from app.prompt.messages import Conversation
from app.prompt.splicing.last_prompts import LastPrompt, Lookup
from app.prompt.splicing.probe import splices_exactly
from app.prompt.splicing.seam import find_seam
from app.prompt.splicing.splice import Rendered, Splice, splice
from app.prompt.template.chat_template import ChatTemplate
from app.prompt.template.renderer import Rendering
from app.prompt.template.traits import Traits
from app.prompt.tokens.tokenizer import PromptTokenizer

# Less than this is rendered whole in no more time than the two short conversations take.
_FEWEST_MESSAGES = 6
_SHORTEST_TEXT = 4096

# As `splice.Render`, but it raises `PromptError` if the template refuses the conversation.
StrictRender = Callable[[Conversation, int], Rendering]


@dataclass(slots=True)
class Reuse:
    """What one request gets from its conversation's last prompt, and leaves for the next."""

    lookup: Lookup
    spliced: Splice | None

    def tokens(self, tokenizer: PromptTokenizer, most_new: float, scope: str) -> "array[int] | None":
        last, spliced = self.lookup.found, self.spliced
        if not (last and spliced):
            return None
        return tokenizer.with_ending(last.tokens, spliced.old_ending, spliced.new_ending, most_new, scope)

    def keep(self, rendered: Rendered, tokens: "array[int]") -> None:
        if len(rendered.text) >= _SHORTEST_TEXT:
            with contextlib.suppress(UnicodeEncodeError):
                self.lookup.keep(rendered, tokens)


class Splicer:
    """`render` is for the probe."""

    def __init__(
        self, template: ChatTemplate, traits: Traits, render: StrictRender, cache: SizedCache[LastPrompt]
    ) -> None:
        self._clock_formats = template.clock_formats
        self._traits = traits
        self._render_probe = render
        self._cache = cache

    @cached_property
    def suits_template(self) -> bool:
        if self._clock_formats is None:
            return False
        return splices_exactly(partial(_render_or_none, self._render_probe), self._traits)

    def reuse(
        self, conversation: Conversation, variables: JsonObject, scope: str, render: StrictRender
    ) -> Reuse | None:
        """None if this request has no use for the cache."""
        # Media are numbered from the newest, so their marks change all through the history.
        if conversation.has_media or conversation.continue_final_message:
            return None
        if len(conversation.messages) < _FEWEST_MESSAGES or not self.suits_template:
            return None
        # A prompt that has yesterday's date in it is of no use today.
        clock = [datetime.now().strftime(format) for format in self._clock_formats or ()]
        try:
            lookup = Lookup(self._cache, conversation, (scope, variables, clock))
        except UnicodeEncodeError:
            return None
        if lookup.found is None:
            return Reuse(lookup, None)
        return Reuse(lookup, self._splice(lookup.found, conversation, render))

    def _splice(self, last: LastPrompt, conversation: Conversation, render: StrictRender) -> Splice | None:
        messages = conversation.messages
        seam = find_seam(last.rendered.conversation.messages, messages, last.position, self._traits)
        # What follows the seam is rendered twice.
        if seam is None or seam < len(messages) / 2:
            return None
        return splice(last.rendered, conversation, seam, partial(_render_or_none, render))


def _render_or_none(render: StrictRender, conversation: Conversation, calls_before: int) -> Rendering | None:
    try:
        rendering = render(conversation, calls_before)
    except PromptError:
        return None
    return None if rendering.is_fallback else rendering
