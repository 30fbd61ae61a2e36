"""The operator's own middleware, from --middleware.

As in vLLM, it stands outside the key check and CORS, and the last one named is the outermost. Only the access
log is outside it, so what it answers or raises is logged like anything else.
"""

import importlib
import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

from fastapi import FastAPI
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.api.http.context import adopt_request_id, context_of, update_context
from app.api.http.frame_writers import SOCKET_EXTENSION
from app.errors import StartupError, one_line


def add_operators_middleware(app: FastAPI, names: Sequence[str]) -> None:
    """Import and add each named middleware. Raises `StartupError` for one that can't be loaded."""
    app.add_middleware(_Inside)
    for name in names:
        app.add_middleware(_load(name))
    app.add_middleware(_Outside)


def _load(name: str) -> Any:
    module, _, attribute = name.replace(":", ".").rpartition(".")
    if not module:
        raise StartupError(f"--middleware {name}: give it as module.object.")
    try:
        found = getattr(importlib.import_module(module), attribute)
    except Exception as error:
        raise StartupError(f"--middleware {name}: {one_line(error)}. Is it on PYTHONPATH?") from None
    if inspect.isclass(found):
        return partial(_construct, name, found)
    if inspect.iscoroutinefunction(found):
        return partial(BaseHTTPMiddleware, dispatch=found)
    raise StartupError(f"--middleware {name}: it must be a class or an async function.")


def _construct(name: str, middleware: type, app: ASGIApp) -> ASGIApp:
    try:
        return middleware(app)
    except Exception as error:
        raise StartupError(f"--middleware {name}: {one_line(error)}.") from None


class _Inside:
    """Takes the request as the middleware has left it, and sends all of the response through it."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        # The key check must see the path that will be routed.
        context = update_context(scope)
        (scope.get("extensions") or {}).pop(SOCKET_EXTENSION, None)
        started = False

        async def send_with_id(message: Message) -> None:
            nonlocal started
            if not started:
                started = True
                context.status = message["status"]
                request_id = (b"x-request-id", context.caller.request_id.encode())
                message["headers"] = [*message.get("headers", ()), request_id]
            await send(message)

        await self._app(scope, receive, send_with_id)
        if not started:
            # The client has left. Starlette would take a missing response for a failure.
            await Response(status_code=499)(scope, receive, send_with_id)


class _Outside:
    """Makes an `x-request-id` that the middleware has set the request's id. The access log adds it again."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_without_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = []
                for name, value in message.get("headers", ()):
                    if name.lower() == b"x-request-id":
                        adopt_request_id(context_of(scope), value)
                    else:
                        headers.append((name, value))
                message["headers"] = headers
            await send(message)

        await self._app(scope, receive, send_without_id)
