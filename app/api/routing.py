"""Routes that take the request and return a response, and nothing else."""

from typing import Any

from fastapi import APIRouter, Request
from fastapi.routing import APIRoute
from starlette.types import Receive, Scope, Send


class _DirectRoute(APIRoute):
    """Skips FastAPI's search for parameters and dependencies, which is a tenth of a short request's cost."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.app = self._call_endpoint

    async def _call_endpoint(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self.endpoint(Request(scope, receive))
        await response(scope, receive, send)


def direct_router(tag: str) -> APIRouter:
    return APIRouter(tags=[tag], route_class=_DirectRoute)
