"""An unstreamed reply: the deltas of a stream, folded into one body."""

from starlette.types import Scope, Send

from app.api.replies.encoder import Encoder, encode
from app.api.replies.reply import Commit, Outcome, Reply
from app.generation.choice import Choice
from app.generation.delta import Delta, Transcript
from app.generation.generation import Generation
from app.work import in_thread

# A reply with more logprob entries than this is encoded in a thread.
_INLINE_ENTRIES = 512


class WholeReply(Reply):
    def __init__(self, generation: Generation, encoder: Encoder, commit: Commit | None = None) -> None:
        super().__init__(generation, encoder, commit)
        self._transcripts = [Transcript() for _ in generation.view.choices]

    def deliver(self, choice: Choice, deltas: list[Delta]) -> None:
        self._transcripts[choice.index].extend(deltas)

    async def respond(self, scope: Scope, send: Send) -> None:
        await self._wake.wait()
        if self._outcome is Outcome.CLIENT_LEFT:
            return
        if self._error:
            raise self._error
        if sum(len(transcript.entries) for transcript in self._transcripts) > _INLINE_ENTRIES:
            body = await in_thread(self._encode)
        else:
            body = self._encode()
        if self._commit:
            await self._commit(None)
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await self._send_status(send, headers)
        await send({"type": "http.response.body", "body": body})

    def _encode(self) -> bytes:
        reply = self._encoder.whole(self._transcripts)
        if transfer := self._encoder.generation.choices[0].kv_transfer:
            reply = {**reply, "kv_transfer_params": transfer}
        return encode(reply)
