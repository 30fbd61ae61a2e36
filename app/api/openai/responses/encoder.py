"""A generation as a response, or as its events."""

import time

from app.api.http.errors import openai_error
from app.api.openai.responses.echo import echo
from app.api.openai.responses.events import Events, ItemEvents
from app.api.openai.responses.output import Item
from app.api.openai.responses.request import ResponsesRequest
from app.api.replies.blocks import BlockEncoder
from app.errors import ApiError
from app.generation.delta import Block, Transcript
from app.generation.view import GenerationView
from app.json_types import JsonObject
from app.store.records import UNFINISHED
from logprobs import Entry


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
            written = self._item(block).written(_status(self.is_cut(block, transcript)))
            self._output.append(written | self.verdict(block))
        return self.ended(None)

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

    def close_block(self, *, cut: bool) -> bytes:
        assert self._open
        events, self._open = self._open, None
        self._output.append(events.item.written(_status(cut)) | self.verdict(events.item.block))
        return events.closing(self._output[-1])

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
            return self.response(_status(self.truncated))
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
            response["output"].append(self._open.item.written("incomplete"))
        if status == "completed":
            self._completed_at = response["completed_at"] = self._completed_at or int(time.time())
        elif status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        if status not in UNFINISHED:
            response["usage"] = self._usage()
            if self.choice.content_fallback:
                response["content_fallback"] = True
        return response | self._echo

    def _item(self, block: Block) -> Item:
        return Item(block, self._request, self.generation)

    def _usage(self) -> JsonObject:
        usage = self.generation.usage
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }


def _status(cut: bool) -> str:
    return "incomplete" if cut else "completed"
