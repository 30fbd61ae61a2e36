"""A generation as a response, or as its events."""

import time
from collections.abc import Iterator
from itertools import chain

from app.api.http.errors import openai_error
from app.api.replies.encoders import BlockEncoder
from app.api.responses.echo import echo
from app.api.responses.output_items import Events, Item, ItemEvents
from app.api.responses.request import ResponsesRequest
from app.errors import ApiError
from app.generation.delta import Block, Transcript
from app.generation.view import GenerationView
from app.json_types import JsonObject
from app.store.records import UNFINISHED
from logprobs import Entry
from parsers import Kind


class ResponsesEncoder(BlockEncoder):
    def __init__(self, request: ResponsesRequest, generation: GenerationView, stored: bool = False) -> None:
        super().__init__(generation)
        self.reply_id = f"resp_{generation.id}"
        self._request = request
        self._envelope = {"id": self.reply_id, "object": "response", "created_at": int(time.time())}
        self._echo = echo(request, generation, stored=stored)
        self._events = Events()
        self._output: list[JsonObject] = []
        self._open: ItemEvents | None = None
        self._completed_at: int | None = None

    def whole(self, transcripts: list[Transcript]) -> JsonObject:
        (transcript,) = transcripts
        for block in transcript.blocks:
            self._output.append(self._finished(self._item(block), is_last=block is transcript.blocks[-1]))
        return self.ended(None)

    def report_unstored(self) -> None:
        """Tell the client that the response is not stored after all. Call it before the first event."""
        self._echo["store"] = False
        self.generation.adjusted["store"] = "false"

    def queueing(self) -> bytes:
        """A background response has these events before its first step."""
        response = self.response("queued")
        created = self._events.frame("response.created", response=response)
        return created + self._events.frame("response.queued", response=response)

    def opening(self) -> bytes:
        response = self.response("in_progress")
        created = b""
        if not self._request.background:
            created = self._events.frame("response.created", response=response)
        return created + self._events.frame("response.in_progress", response=response)

    def open_block(self, block: Block) -> bytes:
        self._open = ItemEvents(self._item(block), len(self._output), self._events)
        return self._open.opening()

    def grow_block(self, text: str, entries: list[Entry] | None) -> bytes:
        assert self._open
        return self._open.grow(text, entries)

    def close_block(self, *, is_last: bool) -> bytes:
        assert self._open
        events, self._open = self._open, None
        self._output.append(self._finished(events.item, is_last=is_last))
        return events.closing(self._output[-1])

    def long_ending(self, error: ApiError | None) -> Iterator[bytes] | None:
        if self._open:  # The last event of a failure repeats its logprobs.
            self._open.defer_if_long()
        if self._events.deferred is None:
            return None
        frames = self.last_frames(error)  # Its events join those that are deferred.
        return chain([frames], *self._events.deferred)

    def closing(self) -> bytes:
        response = self.ended(None)
        return self._events.frame(f"response.{response['status']}", response=response)

    def failure(self, error: ApiError) -> bytes:
        frames = b"" if self.begun else self.opening()
        # The SDK's type for this event is flat, but the SDK raises only when it finds `error`.
        flat = {"code": error.code, "message": error.message, "param": error.param}
        frames += self._events.frame("error", **flat, **openai_error(error))
        return frames + self._events.frame("response.failed", response=self.ended(error))

    def ended(self, error: ApiError | None) -> JsonObject:
        """The response as the last event has it. It is the same however often it is asked for."""
        if error is None:
            # Codex and the Agents SDK give up on an incomplete response, so a bad call marks only its item.
            return self.response("incomplete" if self.choice.finish_reason == "length" else "completed")
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        return self.response("failed") | {"error": {"code": code, "message": error.message}}

    def response(self, status: str) -> JsonObject:
        response: JsonObject = {
            **self._envelope,
            "status": status,
            "completed_at": None,
            "error": None,
            "incomplete_details": None,
            "output": list(self._output),
            "usage": None,
        }
        if self._open:
            item = self._open.item
            response["output"].append(item.written("incomplete") | self.verdict(item.block))
        if status == "completed":
            self._completed_at = response["completed_at"] = self._completed_at or int(time.time())
            if self.choice.finish_reason == "bad_call":
                response["end_turn"] = False  # Codex then asks again, even if it has no call to answer.
        elif status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        if status not in UNFINISHED:
            response["usage"] = self._usage()
            if self.choice.content_fallback:
                response["content_fallback"] = True
        return response | self._echo

    def _item(self, block: Block) -> Item:
        return Item(block, self._request, self.generation)

    def _finished(self, item: Item, *, is_last: bool) -> JsonObject:
        block = item.block
        if block.kind is Kind.CALL:
            is_complete = block.is_runnable
        else:
            is_complete = not (is_last and self.choice.finish_reason == "length")
        return item.written("completed" if is_complete else "incomplete") | self.verdict(block)

    def _usage(self) -> JsonObject:
        usage = self.generation.usage
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
