"""An unstreamed reply: the deltas of a stream, folded into one body."""

from typing import Any

from starlette.types import Scope, Send

from app.api.replies.adjusted import adjusted_headers
from app.api.replies.encoders import Encoder, encode
from app.api.replies.large_json import LargeJsonResponse
from app.api.replies.reply import Commit, Outcome, Reply
from app.generation.choice import Choice
from app.generation.delta import Delta, Transcript
from app.generation.generation import Generation
from app.work import in_thread

# A reply with more logprob entries, or with more tokens in its prompts and outputs, is encoded in threads.
_INLINE_ENTRIES = 512
_INLINE_TOKENS = 2**16


class WholeReply(Reply):
    def __init__(self, generation: Generation, encoder: Encoder, commit: Commit | None = None) -> None:
        super().__init__(generation, encoder, commit)
        self._transcripts = [Transcript(encoder.entry_place) for _ in generation.view.choices]

    def deliver(self, choice: Choice, deltas: list[Delta]) -> None:
        self._transcripts[choice.index].extend(deltas)

    async def respond(self, scope: Scope, send: Send) -> None:
        await self._wake.wait()
        if self._outcome is Outcome.CLIENT_LEFT:
            return
        if self._error:
            raise self._error
        if self._is_large():
            value = await in_thread(self._value)
            await self._save()
            await LargeJsonResponse(value, adjusted_headers(self._generation.view.adjusted)).send(scope, send)
            return
        body = encode(self._value())
        await self._save()
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await self._send_status(send, headers)
        await send({"type": "http.response.body", "body": body})

    def _is_large(self) -> bool:
        view = self._generation.view
        output_tokens = sum(len(choice.token_ids) for choice in view.choices)
        if view.task.sampling.logprobs is not None and output_tokens > _INLINE_ENTRIES:
            return True
        tokens = output_tokens + sum(len(choice.prompt.tokens) for choice in view.choices)
        return tokens > _INLINE_TOKENS or view.choices[0].prompt_scores is not None

    def _value(self) -> Any:
        reply = self._encoder.whole(self._transcripts)
        if transfer := self._encoder.generation.choices[0].kv_transfer:
            return {**reply, "kv_transfer_params": transfer}
        return reply

    async def _save(self) -> None:
        if self._commit:
            await self._commit(None)
