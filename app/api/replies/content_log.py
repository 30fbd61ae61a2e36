"""What is logged of an admitted request: its ids and, if the operator asks, what went in and came out."""

import time
from typing import Any

from app.api.http.context import RequestContext
from app.api.replies.encoders import Encoder, outcome_mark
from app.errors import ApiError
from app.generation.choice import Choice
from app.generation.delta import Delta, Transcript
from app.generation.generation import Generation
from app.generation.view import GenerationView
from app.json_types import JsonObject
from app.logs import log_request
from app.pooling.batch import PoolingBatch
from app.pooling.pooling_prompts import PoolingTask
from app.prompt.chat_messages import Conversation, Message, text_of
from app.prompt.media_placeholders import with_media_named
from app.settings import Settings
from parsers import Kind

# They differ only in their last number, and a batch has thousands.
_MAX_ENGINE_IDS = 8
_FIELDS = {
    Kind.REASONING: "reasoning",
    Kind.CONTENT: "content",
    Kind.CALL: "call",
    Kind.ARGUMENTS: "arguments",
}


def note_admitted(
    context: RequestContext, generation: Generation, encoder: Encoder, settings: Settings, *, stream: bool
) -> None:
    """Call it before the generation starts."""
    view = generation.view
    context.model = view.model_name
    context.reply_id = encoder.reply_id
    context.engine_ids = list(map(generation.sequence_id, view.choices[:_MAX_ENGINE_IDS]))
    if not settings.enable_log_requests:
        return
    ids = {"request_id": view.request_id, "reply_id": encoder.reply_id}
    log_event("request", ids, _about_request(view, settings.max_log_len))
    if settings.enable_log_outputs:
        logs_deltas = stream and settings.enable_log_deltas
        generation.observe(_OutputLog(view, ids, settings.max_log_len, logs_deltas))


def note_admitted_batch(
    context: RequestContext, batch: PoolingBatch, task: PoolingTask, settings: Settings
) -> None:
    """The same for a pooling model. Its vectors are never logged."""
    inputs = [*task.queries, *task.inputs]
    context.model = batch.view.model_name
    context.engine_ids = list(map(batch.sequence_id, range(min(batch.size, _MAX_ENGINE_IDS))))
    if settings.enable_log_requests:
        prompts = [_as_text(each.content)[: settings.max_log_len] for each in inputs]
        about = {"model": context.model, "prompts": prompts}
        log_event("request", {"request_id": context.caller.request_id}, about)


def log_event(event: str, ids: JsonObject, fields: JsonObject) -> None:
    log_request({"time": round(time.time(), 3), "event": event, **ids, **fields})


def _about_request(view: GenerationView, most: int | None) -> JsonObject:
    task = view.task
    params = task.sampling.model_dump(mode="json", exclude_defaults=True)
    params |= {"n": task.n, "max_tokens": view.max_tokens}
    if task.stop:
        params["stop"] = list(task.stop)
    about: JsonObject = {"model": view.model_name, "params": params}
    if not isinstance(task.prompt, Conversation):
        return about | {"prompts": [choice.prompt.text[:most] for choice in view.choices[:: task.n]]}
    if task.prompt.tools:
        about["tools"] = [tool.name for tool in task.prompt.tools]
    return about | {"prompts": [_as_text(task.prompt)[:most]]}


def _as_text(given: Conversation | str | list[int]) -> str:
    if not isinstance(given, Conversation):
        return str(given)
    # The rendered prompt may hold reasoning that was hidden from the client, and came back encoded.
    return "\n".join(map(_without_reasoning, given.messages))


def _without_reasoning(message: Message) -> str:
    calls = [f"{call.name}({call.arguments_text or call.arguments})" for call in message.tool_calls]
    # An item that the model gets is only a mark by now, and no client may learn what those look like.
    text = with_media_named(text_of(message.content))
    return " ".join(filter(None, [f"{message.role}:", text, *calls]))


class _OutputLog:
    """A generation's observer. It logs each choice when that ends, however it ends."""

    def __init__(self, view: GenerationView, ids: JsonObject, most: int | None, logs_deltas: bool) -> None:
        self._ids = ids
        self._most = most
        self._logs_deltas = logs_deltas
        self._hides_reasoning = bool(view.task.thinking.hidden)
        self._unfinished = {choice.index: Transcript() for choice in view.choices}

    def deliver(self, choice: Choice, deltas: list[Delta]) -> None:
        deltas = [
            Delta(delta.kind, delta.text, outcome=delta.outcome)
            for delta in deltas
            if not (delta.kind is Kind.REASONING and self._hides_reasoning)
        ]
        self._unfinished[choice.index].extend(deltas)
        if self._logs_deltas:
            for delta in deltas:
                if delta.text:
                    self._log("delta", choice.index, {_FIELDS[delta.kind]: delta.text[: self._most]})
        if choice.finish_reason:
            self._log_output(choice.index, choice.finish_reason)

    def end(self, error: ApiError | None) -> None:
        for index in list(self._unfinished):
            self._log_output(index, "error" if error else "abort")

    def _log_output(self, index: int, finish_reason: str) -> None:
        transcript, most = self._unfinished.pop(index), self._most
        output: dict[str, Any] = {"content": transcript.text(Kind.CONTENT)[:most]}
        if reasoning := transcript.text(Kind.REASONING):
            output["reasoning"] = reasoning[:most]
        if calls := transcript.calls:
            output["tool_calls"] = [
                {"name": call.name, "arguments": call.text[:most], **outcome_mark(call.outcome)}
                for call in calls
            ]
        self._log("output", index, output | {"finish_reason": finish_reason})

    def _log(self, event: str, index: int, fields: JsonObject) -> None:
        log_event(event, self._ids, {"index": index, **fields})
