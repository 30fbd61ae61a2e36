"""What the routes of the store have in common."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from fastapi import Depends, Query, Request, Response

from app.api import limits
from app.api.fields.parsing import check_weight
from app.api.http.context import context_of, service_of
from app.api.replies.adjusted import adjusted_headers
from app.api.replies.encoders import encode
from app.api.responses.history import NO_STORE, InputItem
from app.api.responses.listing import listed_page
from app.api.responses.stored_items import reasoning_named_in, references_in
from app.errors import ApiError
from app.store.records import ContextQuery, ItemPage, Paging, StoredContext, owner_of
from app.work import in_thread

if TYPE_CHECKING:
    from app.store.store import Store

# No JSON of this size is too heavy.
_LIGHT_BYTES = 2**18


class OwnStore(NamedTuple):
    """The store, and whose part of it the request may see."""

    store: "Store"
    owner: str


def own_store(request: Request) -> OwnStore:
    store = request.app.state.store
    if store is None:
        raise ApiError(f"This route needs a store. {NO_STORE}")
    return OwnStore(store, owner_of(context_of(request.scope).caller.key))


async def recall(
    request: Request,
    given: Sequence[InputItem],
    field: str,
    *,
    previous_response_id: str = "",
    conversation_id: str = "",
    needs_history: bool = True,
) -> StoredContext:
    """Load what a request refers to. It has the limits that it would have if the client had sent it."""
    has_history = bool(previous_response_id or conversation_id)
    references = references_in(given, field)
    reasoning = reasoning_named_in(given, field, has_history=has_history)
    if not (references or reasoning or (has_history and needs_history)):
        return StoredContext()
    wanted = ContextQuery(
        max_items=limits.MAX_MESSAGES - len(given),
        max_bytes=service_of(request).settings.max_body_bytes,
        previous_response_id=previous_response_id,
        conversation_id=conversation_id,
        needs_history=needs_history,
        references=references,
        optional_references=reasoning,
    )
    store, owner = own_store(request)
    recalled = await store.load_context(owner, wanted)
    # This size decides whether later work on the request leaves the event loop.
    context_of(request.scope).caller.body_bytes += recalled.size
    if recalled.size > _LIGHT_BYTES:
        await in_thread(_check_weight, recalled, wanted.max_bytes)
    return recalled


def _check_weight(recalled: StoredContext, max_body_bytes: int) -> None:
    """Each item has passed this alone, but a history of them may be too costly to decode."""
    try:
        items = (*recalled.earlier, *recalled.referenced.values())
        check_weight(b",".join(item.prompt_json for item in items), max_body_bytes)
    except ApiError as error:
        message = f"{error.message} That counts the stored items. Begin a shorter history."
        raise ApiError(message, code=error.code, status=error.status) from None


async def _paging(
    request: Request,
    after: Annotated[str, Query(description="The id of the item before the page.")] = "",
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> Paging:
    return Paging(after, limit, order, max_bytes=service_of(request).settings.max_body_bytes)


PagingQuery = Annotated[Paging, Depends(_paging)]


def json_response(request: Request, value: Any) -> Response:
    return _response(request, encode(value))


async def large_response(request: Request, make: Callable[[], Any]) -> Response:
    """For a value that holds stored items. It is made and encoded in a thread."""
    return _response(request, await in_thread(lambda: encode(make())))


async def page_response(request: Request, page: ItemPage) -> Response:
    return await large_response(request, lambda: listed_page(page))


def _response(request: Request, body: bytes) -> Response:
    # An item has what the request that made it included, and nothing can be added later.
    asks_for_more = "include" in request.query_params or "include[]" in request.query_params
    headers = adjusted_headers({"include": "null"} if asks_for_more else {})
    return Response(body, headers=headers, media_type="application/json")
