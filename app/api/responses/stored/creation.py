"""`POST /v1/responses` on a server that has a store."""

from functools import partial

from fastapi import Request, Response

from app.api.http.body import work_on_body
from app.api.replies.response import GenerationResponse
from app.api.responses.encoder import ResponsesEncoder
from app.api.responses.request import ResponsesRequest
from app.api.responses.stored.background import BackgroundResponse
from app.api.responses.stored.foreground import ForegroundResponse
from app.api.responses.stored.resent_history import whole_history
from app.api.responses.stored.routing import own_store, recall
from app.api.responses.stored_items import duplicates_in, for_storing, with_referenced
from app.errors import ApiError
from app.generation.task import Task
from app.store.records import ResponseInput, StoredContext


async def respond_with_store(request: Request, body: ResponsesRequest) -> Response:
    """A request that stores nothing and refers to nothing doesn't touch the database."""
    _check_fields(body)
    own = own_store(request)
    recalled = await _recall(request, body)
    task, prompted = await work_on_body(request, partial(_read, body, recalled, own.owner))
    if prompted is None:
        return GenerationResponse(request, task, partial(ResponsesEncoder, body), stream=body.stream)
    if body.background:
        return BackgroundResponse(request, task, body, own, prompted)
    return ForegroundResponse(request, task, body, own, prompted)


async def recalled_task(request: Request, body: ResponsesRequest) -> Task:
    """The task that `respond_with_store` would run."""
    _check_fields(body)
    recalled = await _recall(request, body)
    return await work_on_body(request, partial(_task, body, recalled))


def _check_fields(body: ResponsesRequest) -> None:
    if body.named_conversation and not body.conversation_id:
        raise ApiError("conversation.id is empty.", param="conversation.id")
    if body.previous_response_id and body.conversation_id:
        raise ApiError("Give previous_response_id or conversation, not both.", param="previous_response_id")
    if body.background and not body.store:
        raise ApiError(
            "A background response is read from the store, so it needs store: true.", param="store"
        )


async def _recall(request: Request, body: ResponsesRequest) -> StoredContext:
    return await recall(
        request,
        body.input_items,
        "input",
        previous_response_id=body.previous_response_id,
        conversation_id=body.conversation_id,
    )


def _task(body: ResponsesRequest, recalled: StoredContext) -> Task:
    earlier = [item.decoded for item in recalled.earlier]
    own = with_referenced(body.input_items, "input", recalled)
    body.set_items(earlier, own, duplicates_in(own, recalled.earlier))
    task = body.task()
    if _is_kept(body):
        task.adjusted.pop("store", None)
    return task


def _is_kept(body: ResponsesRequest) -> bool:
    return bool(body.store or body.conversation_id) and not body.is_prefill_leg


def _read(body: ResponsesRequest, recalled: StoredContext, owner: str) -> tuple[Task, ResponseInput | None]:
    """The task, and the items to be stored if there are any."""
    given = body.input_items
    task = _task(body, recalled)
    if not _is_kept(body):
        return task, None
    if not (body.previous_response_id or body.conversation_id or recalled.referenced):
        return task, whole_history(owner, given)
    # A conversation lists its items too, so their ids must not change on the way into a history.
    items = for_storing(
        given, "input", recalled, final_ids=bool(body.conversation_id), skipped=body.duplicates
    )
    return task, ResponseInput(recalled, items, body.conversation_id)
