"""Routes that take the request and return a response, and a short way to them."""

from collections.abc import Iterable

from fastapi import APIRouter, Request
from fastapi.routing import APIRoute
from starlette.routing import BaseRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from app.api.errors import error_response
from app.api.exchange import exchange_of
from app.errors import Refusal


class _DirectRoute(APIRoute):
    pass


def direct_router(tag: str) -> APIRouter:
    """For POST endpoints whose only parameter is the request."""
    return APIRouter(tags=[tag], route_class=_DirectRoute)


class Direct:
    """Calls those endpoints without FastAPI's layers for dependencies, which they have no use for."""

    def __init__(self, app: ASGIApp, routes: Iterable[BaseRoute]) -> None:
        self._app = app
        self._routes = {route.path: route for route in routes if isinstance(route, _DirectRoute)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = self._routes.get(exchange_of(scope).path)
        if route is None or scope["method"] != "POST":
            return await self._app(scope, receive, send)
        scope["route"] = route
        try:
            response = await route.endpoint(Request(scope, receive))
            await response(scope, receive, send)
        except Refusal as refusal:
            await error_response(scope, refusal)(scope, receive, send)
