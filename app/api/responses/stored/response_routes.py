"""The routes of a response that is stored."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request, Response

from app.api.http.openapi import describe
from app.api.http.reply_schemas import DeletedResponse, ItemList, ResponseObject
from app.api.responses.stored.event_stream import StoredEventStream
from app.api.responses.stored.routing import (
    PagingQuery,
    json_response,
    large_response,
    own_store,
    page_response,
)
from app.store.records import Cursor

router = APIRouter(tags=["Stored responses"], prefix="/v1/responses")

_StartingAfter = Annotated[
    int, Query(ge=-1, le=2**53, description="With `stream`, the last sequence number that the client has.")
]


@router.get("/{response_id}", **describe(None, ResponseObject, streams=True))
async def retrieve_response(
    request: Request, response_id: str, stream: bool = False, starting_after: _StartingAfter = -1
) -> Response:
    """The response as it is now or, with `stream`, the events of a background response."""
    store, owner = own_store(request)
    if not stream:
        return await _stored_response(request, response_id)
    settings = await store.settings_for_events(owner, response_id)
    return StoredEventStream(request, store, Cursor(response_id, starting_after), settings, {})


@router.delete("/{response_id}", **describe(None, DeletedResponse))
async def delete_response(request: Request, response_id: str) -> Response:
    """Later responses of its chain keep its items. A background response that still runs is stopped."""
    store, owner = own_store(request)
    await store.delete_response(owner, response_id)
    return json_response(request, {"id": response_id, "object": "response.deleted", "deleted": True})


@router.post("/{response_id}/cancel", **describe(None, ResponseObject))
async def cancel_response(request: Request, response_id: str) -> Response:
    """Stop a background response. One that has ended comes back as it is."""
    store, owner = own_store(request)
    await store.cancel_response(owner, response_id)
    return await _stored_response(request, response_id)


@router.get("/{response_id}/input_items", **describe(None, ItemList))
async def list_input_items(request: Request, response_id: str, paging: PagingQuery) -> Response:
    """The items that the response answered, those of its chain or its conversation included."""
    store, owner = own_store(request)
    return await page_response(request, await store.input_items(owner, response_id, paging))


@router.post("/compact", include_in_schema=False)
async def not_served() -> None:
    """This route of OpenAI's would be taken for a response's id, and get a 405. Clients look for a 404."""
    raise HTTPException(404)


async def _stored_response(request: Request, response_id: str) -> Response:
    store, owner = own_store(request)
    response = await store.response(owner, response_id)
    return await large_response(request, lambda: response)
