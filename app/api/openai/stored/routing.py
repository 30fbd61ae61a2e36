"""What the routes of the store have in common."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from fastapi import Depends, Query, Request, Response

from app.api.http.context import context_of, service_of
from app.api.openai.responses.history import NO_STORE
from app.api.openai.stored.listing import listed_page
from app.api.replies.adjusted import adjusted_headers
from app.api.replies.encoder import encode
from app.errors import ApiError
from app.store.records import ItemPage, Paging, owner_of
from app.work import in_thread

if TYPE_CHECKING:
    from app.store.store import Store


class OwnStore(NamedTuple):
    """The store, and whose part of it the request may see."""

    store: "Store"
    owner: str


def own_store(request: Request) -> OwnStore:
    store = request.app.state.store
    if store is None:
        raise ApiError(f"This route needs a store. {NO_STORE}")
    return OwnStore(store, owner_of(context_of(request.scope).caller.key))


async def _paging(
    request: Request,
    after: Annotated[str, Query(description="The id of the item before the page.")] = "",
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> Paging:
    return Paging(after, limit, order, most_bytes=service_of(request).settings.max_body_bytes)


PagingQuery = Annotated[Paging, Depends(_paging)]


def json_response(request: Request, value: Any) -> Response:
    return _response(request, encode(value))


async def page_response(request: Request, page: ItemPage) -> Response:
    return _response(request, await in_thread(lambda: encode(listed_page(page))))


def _response(request: Request, body: bytes) -> Response:
    # An item has what the request that made it included, and nothing can be added later.
    asks_for_more = "include" in request.query_params or "include[]" in request.query_params
    headers = adjusted_headers({"include": "null"} if asks_for_more else {})
    return Response(body, headers=headers, media_type="application/json")
