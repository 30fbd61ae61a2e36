"""The model under check, and the way in which every check asks it something."""

from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from app.check.chat_replies import ReplyReader, SeenReply
from app.check.http_client import CheckClient, Refusal, SentRequest, Skipped, frames

# A model's defaults may hold a penalty. Logprobs are taken before it, and would not explain its choices.
_GREEDY = {"temperature": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
THINKING_ON = {"thinking": {"type": "enabled"}}
THINKING_OFF = {"thinking": {"type": "disabled"}}
# No model finishes reasoning about this within a small budget.
PUZZLE = "How many prime numbers lie between 700 and 900? Think it through step by step."

# For a model that reasons: its budget, and the room for that and for the markers around it.
_BUDGET = 8
_REASONING_ROOM = 32


class PoorAnswer(Exception):
    """The server kept its promises, but the model didn't do as it was asked."""


class SeenCard(Struct):
    """A member of `/v1/models`."""

    id: str
    max_model_len: int | None = None
    family: str | None = None
    parent: str | None = None
    tasks: tuple[str, ...] = ("generate",)
    input_modalities: tuple[str, ...] = ("text",)


@dataclass(frozen=True)
class ModelBehaviour:
    """What the model's card doesn't say about it, and a first reply shows."""

    always_reasons: bool
    # How many `top_logprobs` to ask for. `--max-logprobs` may allow few.
    alternatives: int


class CheckedModel:
    """The model under check. It writes chat requests that suit the model, and reads their replies."""

    def __init__(self, client: CheckClient, card: SeenCard) -> None:
        self.client = client
        self.card = card
        self._behaviour: ModelBehaviour | None = None
        self._thinking_reply: SeenReply | None = None

    def request(self, path: str, **fields: Any) -> SentRequest:
        """A request to any route, for this model."""
        return SentRequest(path, {"model": self.card.id, **fields})

    async def ask(self, prompt: str | list[Any], max_tokens: int, **fields: Any) -> SeenReply:
        """Send a `question`, and read its reply."""
        return await self.send(await self.question(prompt, max_tokens, **fields))

    async def question(self, prompt: str | list[Any], max_tokens: int, **fields: Any) -> SentRequest:
        """A greedy chat request with little or no reasoning, and with `max_tokens` left for the answer."""
        behaviour = await self.behaviour()
        fields = THINKING_OFF | fields
        if behaviour.always_reasons or fields["thinking"] == THINKING_ON["thinking"]:
            fields["thinking_budget"] = _BUDGET
            max_tokens += _REASONING_ROOM
        if fields.get("logprobs"):
            fields["top_logprobs"] = behaviour.alternatives
        return self.chat_request(prompt, max_tokens, **fields)

    def chat_request(self, prompt: str | list[Any], max_tokens: int, **fields: Any) -> SentRequest:
        """A greedy chat request that says nothing about thinking but what `fields` do."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if fields.get("stream"):
            fields["stream_options"] = {"include_usage": True}
        if fields.get("logprobs"):  # The server's flags may make the default another.
            fields.setdefault("logprobs_scope", "answer")
        fields = _GREEDY | fields
        return self.request("/v1/chat/completions", messages=messages, max_tokens=max_tokens, **fields)

    async def send(self, request: SentRequest) -> SeenReply:
        """Send a chat request, and read its reply, whole or streamed."""
        assert request.body
        reader = ReplyReader(request)
        async with self.client.open(request) as response:
            if request.body.get("stream"):
                await reader.read_stream(frames(response))
            else:
                reader.read(await response.aread())
        return reader.finish(response.headers.get("x-request-adjusted", ""))

    async def thinking_reply(self) -> SeenReply:
        """The first tokens of a reply with thinking on. It is asked for once."""
        if self._thinking_reply is None:
            await self.behaviour()  # This skips a model that has no chat template.
            request = self.chat_request(PUZZLE, 12, thinking_budget=_BUDGET, stream=True, **THINKING_ON)
            self._thinking_reply = await self.send(request)
        return self._thinking_reply

    async def behaviour(self) -> ModelBehaviour:
        """How the model behaves. The first call asks it, and skips the check if it has no chat template."""
        if self._behaviour is None:
            self._behaviour = await self._learn_behaviour()
        return self._behaviour

    async def _learn_behaviour(self, alternatives: int = 5) -> ModelBehaviour:
        # Without a budget, the answer reserve would close the reasoning of so short a reply at once.
        fields = THINKING_OFF | {"thinking_budget": _BUDGET, "logprobs": True, "top_logprobs": alternatives}
        try:
            reply = await self.send(self.chat_request(PUZZLE, 12, **fields))
        except Refusal as refusal:
            if refusal.param == "logprobs" and alternatives:
                return await self._learn_behaviour(alternatives // 2)
            if "no chat template" in str(refusal):
                raise Skipped("The model has no chat template.") from None
            raise
        return ModelBehaviour(always_reasons=reply.reasoning_tokens > 0, alternatives=alternatives)
