"""Write what a template puts after a reply whose tokens are known: the *bridge* to the next reply.

A history that is rendered again seldom has the tokens that were sampled, so an exact history keeps those and
takes only what follows them from the template. The whole history is rendered, since a template may count its
calls or look back at them, but with a stand-in for the reply that ends in a mark:

    <|im_start|>assistant\\nMARK<|im_end|>\\n<|im_start|>user\\nAnd then?<|im_end|>\\n<|im_start|>assistant\\n
                               ^ sampled  ^ the bridge

The model has itself written some of what follows the mark, up to its last token. That token is sought only
in the template's own text, before the next message's, or a result could be skipped with it. A second
rendering, with a mark for that text, shows how far that is.
"""

import secrets
from array import array
from collections.abc import Callable, Sequence
from os.path import commonprefix
from typing import NamedTuple

from msgspec.structs import replace

from app.prompt.chat_messages import Conversation, Message
from app.prompt.history.normalize import pair_results
from app.prompt.prompt_limits import PromptError
from app.prompt.template.chat_template import Rendering
from app.prompt.tokens.tokenizer import PromptTokenizer
from parsers import Family, Vocabulary

# Random, so that no client can type them.
_REPLY_END = f"r{secrets.token_hex(10)}"
_NEXT_TEXT = f"n{secrets.token_hex(10)}"
_QUESTION = Message("user", "a")


class SampledStart(NamedTuple):
    """The tokens with which a prompt is to begin: an earlier prompt, and its reply."""

    tokens: "array[int]"
    # The positions of the messages that repeat the reply.
    span: range
    # Whether the last token is the one with which the model ends its turn.
    has_ended: bool


class NoBridge(Exception):
    """The template doesn't show where the reply ends and the rest of the history begins."""


class Bridge:
    """What follows `start` in one prompt. `render` writes any conversation with that prompt's variables."""

    def __init__(
        self,
        start: SampledStart,
        render: Callable[[Conversation], Rendering],
        family: Family,
        vocabulary: Vocabulary,
        tokenizer: PromptTokenizer,
    ) -> None:
        self._start = start
        self._render = render
        self._family = family
        self._vocabulary = vocabulary
        self._tokenizer = tokenizer
        last = vocabulary.pieces[start.tokens[-1]] if start.tokens[-1] < len(vocabulary.pieces) else b""
        text = last.decode(errors="replace")
        # The reply's last token, if it can be markup.
        self._last = text if text.strip() and vocabulary.added.get(text) == start.tokens[-1] else ""
        # A special token that is tokenized with the bridge, and then dropped. Without one, the bridge would
        # be taken for the start of a text, and would keep the white space that the last token may swallow.
        neutral = (each for each in tokenizer.special if each not in tokenizer.backend.strips_right)
        self._anchor = self._last if self._last in tokenizer.special else next(neutral, "")

    def rendering(self, conversation: Conversation) -> Rendering:
        """The bridge alone, or raise `NoBridge`. `joined` takes its tokens."""
        messages, span = conversation.messages, self._start.span
        end = next(
            (at for at in range(span.stop, len(messages)) if messages[at].role == "assistant"), len(messages)
        )
        stand_in, *following = pair_results(
            [_stand_in(messages[span.start : span.stop]), *messages[span.stop : end]]
        )
        earlier = messages[: span.start]
        own_text = self._own_text(conversation, [*earlier, stand_in], following)
        if own_text is None and stand_in.tool_calls[1:]:  # The template puts each result after its call.
            stand_in = _stand_in([replace(stand_in, tool_calls=stand_in.tool_calls[:1])])
            own_text = self._own_text(conversation, [*earlier, stand_in], following)
        history = [*earlier, stand_in, *following, *messages[end:]]
        whole = self._render(replace(conversation, messages=history))
        _, found, rest = whole.text.rpartition(_REPLY_END)
        if own_text is None or not found:
            raise NoBridge
        own_text = commonprefix([own_text, rest])  # noqa: RUF071
        text = rest[self._sampled_length(own_text, stand_in, conversation) :]
        ids = None if whole.ids is None else self._ending_of(whole.ids, text)
        return whole._replace(text=self._anchor + text, ids=ids)

    def joined(self, tokens: "array[int]") -> "array[int]":
        """The sampled tokens, and then those of the rendering."""
        anchor = self._tokenizer.special.get(self._anchor, -1)
        return self._start.tokens + tokens[tokens.index(anchor) + 1 if anchor in tokens[:2] else 0 :]

    def _own_text(
        self, conversation: Conversation, marked: list[Message], following: list[Message]
    ) -> str | None:
        """What the template writes between the mark and the next message's text. None if it has no such."""
        next_message = [replace(each, content=_NEXT_TEXT, loaded_tools=()) for each in following[:1]]
        _, found, rest = self._sample(conversation, [*marked, *next_message]).rpartition(_REPLY_END)
        own_text, has_next, _ = rest.partition(_NEXT_TEXT)
        return own_text if found and (has_next or not following) else None

    def _sampled_length(self, own_text: str, stand_in: Message, conversation: Conversation) -> int:
        """How much of the template's own text stands for what the model has written."""
        if self._last and self._last in own_text:
            return own_text.index(self._last) + len(self._last)
        # The reply was cut, or the model has another way to end its turn, as gpt-oss has `<|return|>`.
        turn_end = self._turn_end(conversation)
        length = self._markup_length(own_text, stand_in, turn_end)
        if turn_end and self._start.has_ended and own_text[length:].lstrip().startswith(turn_end):
            return own_text.index(turn_end, length) + len(turn_end)
        return length

    def _markup_length(self, own_text: str, stand_in: Message, turn_end: str) -> int:
        """The length of what closes the stand-in's calls."""
        if not stand_in.tool_calls:
            return 0
        written = self._family.write_calls(
            [(call.name, call.arguments, call.id) for call in stand_in.tool_calls]
        )
        closing, length = "".join(written.partition(_REPLY_END)[2].split()), 0
        while closing:
            piece = self._token_at(closing) or closing[0]
            if not own_text[length:].lstrip().startswith(piece):
                break
            length, closing = own_text.index(piece, length) + len(piece), closing.removeprefix(piece)
        if turn_end and turn_end in own_text:
            return own_text.index(turn_end) if closing else min(length, own_text.index(turn_end))
        # DeepSeek R1's template leaves out the last of the closers.
        if closing and not self._token_at(own_text[length:]):
            raise NoBridge
        return length

    def _turn_end(self, conversation: Conversation) -> str:
        """The token that closes a past answer. Some templates have none, and begin the next turn at once."""
        answer = Message("assistant", _REPLY_END)
        asked = self._sample(conversation, [_QUESTION, answer, Message("user", _NEXT_TEXT)])
        closed = self._sample(replace(conversation, add_generation_prompt=False), [_QUESTION, answer])
        token = self._token_at(asked.partition(_REPLY_END)[2])
        closers = closed.partition(_REPLY_END)[2], asked.partition(_NEXT_TEXT)[2]
        return token if token in map(self._token_at, closers) else ""

    def _token_at(self, text: str) -> str:
        """The added token with which a text begins, after any white space."""
        return max(filter(text.lstrip().startswith, self._vocabulary.added), key=len, default="")

    def _sample(self, conversation: Conversation, messages: list[Message]) -> str:
        """The prompt for these messages, or "" if the template refuses them."""
        sample = replace(conversation, messages=messages, continue_final_message=False)
        try:
            return self._render(sample).text
        except PromptError:
            return ""

    def _ending_of(self, ids: list[int], text: str) -> list[int]:
        """The anchor, and the last of a renderer's ids, which spell `text`. One that it cuts is redone."""
        start, missing, pieces = len(ids), text.encode(), self._vocabulary.pieces
        length = len(missing)
        while length and missing.endswith(pieces[ids[start - 1]], 0, length):
            start -= 1
            length -= len(pieces[ids[start]])
        if length and not pieces[ids[start - 1]].endswith(missing[:length]):
            raise NoBridge
        return [*self._tokenizer.encode_continuation(self._anchor + missing[:length].decode()), *ids[start:]]


def _stand_in(reply: Sequence[Message]) -> Message:
    """A message that ends in the mark. It keeps the names and ids of the calls, for their results."""
    calls = [replace(call, arguments={}, arguments_text=None) for each in reply for call in each.tool_calls]
    if not calls:
        return Message("assistant", _REPLY_END, extra=reply[-1].extra)
    calls[-1] = replace(calls[-1], arguments={"a": _REPLY_END})
    return Message("assistant", None, tool_calls=calls, extra=reply[-1].extra)
