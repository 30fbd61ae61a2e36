"""The outermost middleware: a request id, one log line, counts, and no traceback for the client."""

import time
from collections.abc import Sequence

from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.api.http.auth import PROBES
from app.api.http.context import RequestContext, begin_context, new_id
from app.api.http.errors import error_response
from app.api.http.log_line import line_for
from app.errors import ApiError, internal_error
from app.generation.task import Caller
from app.keys import ANONYMOUS
from app.logs import log_failure, log_request
from app.metrics import HTTP_METRICS, REJECTIONS
from app.settings import Settings


class AccessLog:
    def __init__(self, app: ASGIApp, settings: Settings, routes: Sequence[BaseRoute]) -> None:
        self._app = app
        self._routes = routes
        self._writes_lines = settings.writes_access_log
        self._may_quote = settings.enable_log_requests
        self._max_quoted = settings.max_log_len
        self._unlogged = {
            path.removeprefix(settings.root_path) for path in settings.disable_access_log_for_endpoints
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        context = begin_context(scope)
        # None until the response has begun.
        headers: list[tuple[bytes, bytes]] | None = None

        async def send_with_id(message: Message) -> None:
            nonlocal headers
            if headers is None:
                context.status = int(message["status"])
                request_id = (b"x-request-id", context.caller.request_id.encode())
                headers = message["headers"] = [*message.get("headers", ()), request_id]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception as error:
            log_failure(f"handling request {context.caller.request_id!r}", error)
            # A response that has begun is left unfinished, and the server then breaks the connection.
            if headers is None:
                await error_response(scope, internal_error())(scope, receive, send_with_id)
        finally:
            if context.path not in PROBES:
                self._record(scope, context, int(dict(headers or ()).get(b"content-length", 0)))
            # The scope lasts as long as an idle connection does, and these hold the whole prompt.
            context.generation = context.batch = context.error = None

    def _record(self, scope: Scope, context: RequestContext, bytes_out: int) -> None:
        now, method, error = time.time(), scope["method"], context.error
        context.route = route = context.route or self._route_of(scope)
        seconds = max(now - context.caller.arrival, 0)
        bytes_in = int(context.headers.get(b"content-length", 0))
        HTTP_METRICS.note(method, route, context.status, seconds, bytes_in, bytes_out)
        # Routers poll /v1/models as they do a probe, so its 503 is no rejected request.
        if error and not (context.generation or context.batch) and route != "/v1/models":
            REJECTIONS.labels(error.reason).inc()
        if self._writes_lines and context.path not in self._unlogged:
            line = line_for(method, scope.get("client"), context, now)
            if error and self._may_quote:
                line["message"] = error.message[: self._max_quoted]
            log_request(line)

    def _route_of(self, scope: Scope) -> str | None:
        """For a request that was answered before it was routed, as one without a key is."""
        for route in self._routes:
            if route.matches(scope)[0] is not Match.NONE:
                return getattr(route, "path", None)
        return None


def note_unreadable(client: tuple[str, int] | None, error: ApiError, settings: Settings) -> None:
    """For bytes that never became a request, so that no middleware saw them."""
    REJECTIONS.labels(error.reason).inc()
    if settings.writes_access_log:
        now = time.time()
        context = RequestContext("", {}, Caller(ANONYMOUS, new_id(), now), error.status, error=error)
        log_request(line_for("", client, context, now))
