"""A generation as a response, or as its events."""

import time

from app.api.blocks import BlockEncoder
from app.api.errors import openai_error
from app.api.exchange import new_id
from app.api.responses.echo import echo
from app.api.responses.events import Events, ItemEvents
from app.api.responses.output import Item
from app.api.responses.request import ResponsesRequest
from app.api.turns import Json
from app.errors import Refusal
from app.generation.delta import Block, Transcript
from app.generation.generation import Generation
from logprobs import Entry


class ResponsesEncoder(BlockEncoder):
    def __init__(self, request: ResponsesRequest, generation: Generation) -> None:
        super().__init__(generation)
        self._request = request
        self._envelope = {"id": f"resp_{new_id()}", "object": "response", "created_at": int(time.time())}
        self._echo = echo(request, generation)
        self._event = Events()
        self._output: list[Json] = []
        self._open: ItemEvents | None = None

    def whole(self, transcripts: list[Transcript]) -> Json:
        blocks = transcripts[0].blocks
        for block in blocks:
            self._output.append(self._item(block).written(_status(self.truncated and block is blocks[-1])))
        return self._response(_status(self.truncated))

    def opening(self) -> bytes:
        response = self._response("in_progress")
        return b"".join(
            self._event(f"response.{name}", response=response) for name in ("created", "in_progress")
        )

    def open_block(self, block: Block) -> bytes:
        self._open = ItemEvents(self._item(block), len(self._output), self._event)
        return self._open.opening()

    def grow_block(self, text: str, entries: list[Entry] | None) -> bytes:
        assert self._open
        return self._open.grow(text, entries)

    def close_block(self, cut: bool) -> bytes:
        assert self._open
        events, self._open = self._open, None
        self._output.append(events.item.written(_status(cut)))
        return events.closing(self._output[-1])

    def closing(self) -> bytes:
        status = _status(self.truncated)
        return self._event(f"response.{status}", response=self._response(status))

    def failure(self, refusal: Refusal) -> bytes:
        frames = b"" if self.begun else self.opening()
        if self._open:
            self._output.append(self._open.item.written("incomplete"))
        # The SDK's type for this event is flat, but the SDK raises only when it finds `error`.
        flat = {"code": refusal.code, "message": refusal.message, "param": refusal.param}
        frames += self._event("error", **flat, **openai_error(refusal))
        code = "server_error" if refusal.status >= 500 else "invalid_prompt"
        failed = self._response("failed") | {"error": {"code": code, "message": refusal.message}}
        return frames + self._event("response.failed", response=failed)

    def _item(self, block: Block) -> Item:
        return Item(block, self._request, self.generation.model.speller)

    def _response(self, status: str) -> Json:
        ended = status != "in_progress"
        return {
            **self._envelope,
            "status": status,
            "completed_at": int(time.time()) if status == "completed" else None,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": self._output,
            "usage": self._usage() if ended else None,
            **({"content_fallback": True} if ended and self.choice.content_fallback else {}),
            **self._echo,
        }

    def _usage(self) -> Json:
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
