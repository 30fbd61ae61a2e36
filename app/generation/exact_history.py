"""Gives a history the very tokens that were sampled for it, and remembers its reply for the next one.

The latest turn of the history that is remembered holds all that came before it, so the prompt is that turn's
prompt and reply, and then a bridge. `app/rollouts` finds the turn, and `app/prompt/bridging.py` writes the
bridge.
"""

from array import array
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs

from app.engine.kv_transfer import prompt_digest
from app.errors import ApiError
from app.generation.delta import fallback_content
from app.generation.served_model import ServedModel
from app.generation.task import Task
from app.media.media_items import MediaError
from app.prompt import Conversation, Message, Prompt
from app.prompt.bridging import NoBridge, SampledStart
from app.rollouts.fingerprints import Fingerprint
from app.rollouts.sampled_turns import HistoryQuery, NewTurn, Recalled, Rollouts, Turn
from app.work import in_thread


class PastReply(NamedTuple):
    """A reply as its client will send it back."""

    message: Message
    # That of its last output item, in a protocol that has such ids.
    item_id: str = ""


class SampledReply(NamedTuple):
    """What the engine has written for one choice."""

    id: str
    tokens: "array[int]"
    # Whether the model ended its turn, and whether a token limit cut it.
    has_ended: bool
    is_cut: bool


class ExactHistory:
    """One conversation, from the search for its sampled tokens to the remembering of its replies."""

    _fingerprint: Fingerprint

    def __init__(self, rollouts: Rollouts, model: ServedModel, owner: str) -> None:
        # What `x-request-adjusted` says, once the prompt has been made.
        self.adjusted: dict[str, object] = {}
        self._rollouts = rollouts
        self._model = model
        self._owner = owner
        self._recalled: Recalled | None = None
        # The history's turns, without one that is to be continued.
        self._past_turns = 0
        # The prompt with a placeholder for each media item, and its length once those are expanded.
        self._tokens = array("i")
        self._length = 0

    async def recall(self, conversation: Conversation, task: Task, thinking: bool | None) -> None:
        """Look the conversation up. It is the task's, as the template will get it but for its media."""
        model, (*earlier, final) = self._model, conversation.messages
        continues = conversation.continue_final_message and final.role == "assistant"

        def fingerprint_of(given: Conversation) -> tuple[Fingerprint, HistoryQuery]:
            variables = model.prompts.variables_in_history(given, thinking, task.thinking.effort)
            fingerprint = Fingerprint(given, (self._owner, task.cache_salt, model.prompt_format, variables))
            return fingerprint, fingerprint.query(task.item_ids, continues=continues)

        self._fingerprint, query = await in_thread(fingerprint_of, conversation)
        self._past_turns = len(query.places) - continues
        if query.places:
            self._recalled = await self._rollouts.recall_turn(query)
        if continues and final.reasoning and not final.content and self._sampled_turns <= self._past_turns:
            # The reply may have had the content fallback, which is left out of a prefill.
            as_given = structs.replace(final, content=fallback_content(final.reasoning))
            _, query = await in_thread(
                fingerprint_of, structs.replace(conversation, messages=[*earlier, as_given])
            )
            self._recalled = await self._rollouts.recall_turn(query)

    @property
    def _sampled_turns(self) -> int:
        """How many of the history's turns the recalled tokens cover."""
        return self._recalled.match.number + 1 if self._recalled else 0

    def prompt(
        self, build: Callable[[SampledStart | None], Prompt], expand: Callable[[Prompt], Prompt]
    ) -> Prompt:
        """The prompt. `build` makes one from its sampled start, and `expand` gives one its media's tokens."""
        made = self._extended(self._recalled, build, expand) if self._recalled else None
        if made is None:
            self._recalled = None
            prompt = build(None)
            made = prompt, expand(prompt)
        self._tokens, self._length = made[0].tokens, len(made[1].tokens)
        if self._sampled_turns < self._past_turns:
            self.adjusted = {"exact_history": "rendered"}
        elif self._recalled and self._recalled.match.is_ambiguous:
            self.adjusted = {"exact_history": "ambiguous"}
        return made[1]

    async def remember(
        self, prompt: Prompt, sampled: SampledReply, read_back: Callable[[], PastReply]
    ) -> None:
        """Keep a reply to `prompt`. If that fails, the reply is still sound, and the next one is told."""
        if len(prompt.tokens) != self._length or not sampled.tokens:  # The prompt has been truncated.
            return
        if new := await in_thread(self._new_turn, prompt, sampled, read_back):
            with suppress(ApiError):
                await self._rollouts.remember_turn(self._owner, new)

    def _extended(
        self,
        recalled: Recalled,
        build: Callable[[SampledStart | None], Prompt],
        expand: Callable[[Prompt], Prompt],
    ) -> tuple[Prompt, Prompt] | None:
        """The prompt that begins with the recalled tokens, if there can be one: as built, and expanded."""
        (turn, number, _), tokens = recalled.match, array("i", recalled.tokens)
        try:
            if number == self._past_turns:  # The model goes on with a reply that was cut.
                tail = (turn.tail or b"").decode() + self._model.decode(tokens[-turn.reply_length :])
                prompt = replace(build(None), tokens=tokens, tail=tail, spaced_tokens=None)
            else:
                prompt = build(SampledStart(tokens, self._fingerprint.spans[number], turn.has_ended))
            prompt = replace(prompt, text=self._model.decode(prompt.tokens), is_decoded=True)
            expanded = expand(prompt)
        except (NoBridge, MediaError):
            return None
        # An image may have been left out since, or the model's processor may have tokenized the text anew.
        return (prompt, expanded) if _digest(expanded, turn.length) == turn.digest else None

    def _new_turn(
        self, prompt: Prompt, sampled: SampledReply, read_back: Callable[[], PastReply]
    ) -> NewTurn | None:
        model, parent, reply = self._model, self._recalled, read_back()
        # The model's processor would put a later prompt's image into such a reply.
        if model.media and model.prompts.has_placeholder(model.decode(sampled.tokens)):
            return None
        place, clues = self._fingerprint.with_reply(*reply, parent.match.turn.clues if parent else b"")
        whole = replace(prompt, tokens=prompt.tokens + sampled.tokens)
        turn = Turn(
            id=sampled.id,
            place=place,
            clues=clues,
            digest=_digest(whole, len(whole.tokens)),
            length=len(whole.tokens),
            reply_length=len(sampled.tokens),
            has_ended=sampled.has_ended,
            tail=prompt.tail.encode() if sampled.is_cut and not reply.message.tool_calls else None,
        )
        tokens = (self._tokens + sampled.tokens).tobytes()
        if parent is None:
            return NewTurn(turn, tokens, None, 0)
        return NewTurn(turn, tokens, parent.match.turn.id, len(parent.tokens))


def _digest(prompt: Prompt, length: int) -> str:
    """A digest of a prompt's first tokens, and of the media among them."""
    hashes = [item.hash for item in prompt.media if item.offset < length]
    return prompt_digest(prompt.tokens[:length], None, hashes)
