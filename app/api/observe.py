"""The outermost middleware: a request id, one log line, counts, and no traceback for the client."""

import time
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.api.access import PROBES
from app.api.connection import SCOPE_KEY
from app.api.errors import error_response
from app.api.exchange import Exchange, begin_exchange
from app.errors import internal_error
from app.logs import log_failure, log_request
from app.metrics import HTTP_REQUESTS, REJECTIONS


class Observe:
    def __init__(self, app: ASGIApp, access_log: bool) -> None:
        self._app = app
        self._access_log = access_log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = begin_exchange(scope)
        started = False

        async def send_with_id(message: Message) -> None:
            nonlocal started
            if not started:
                started, exchange.status = True, message["status"]
                request_id = (b"x-request-id", exchange.caller.request_id.encode())
                message["headers"] = [*message.get("headers", ()), request_id]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception as error:
            log_failure("handling a request", error)
            # A response that has begun is left unfinished, and uvicorn then breaks the connection.
            if not started:
                await error_response(scope, internal_error())(scope, receive, send_with_id)
        finally:
            if exchange.path not in PROBES:
                self._record(scope, exchange)
            # The scope lasts as long as an idle connection does, and these hold the whole prompt.
            exchange.generation = exchange.refusal = None
            del scope[SCOPE_KEY]

    def _record(self, scope: Scope, exchange: Exchange) -> None:
        # The route's pattern, never the path that the client typed.
        route = getattr(scope.get("route"), "path", "other")
        HTTP_REQUESTS.labels(route, exchange.status).inc()
        if exchange.refusal and not exchange.generation and route != "/v1/models":
            REJECTIONS.labels(exchange.refusal.code or "invalid_request").inc()
        if self._access_log:
            log_request(_line(scope["method"], route, exchange))


def _line(method: str, route: str, exchange: Exchange) -> dict[str, Any]:
    caller, now = exchange.caller, time.time()
    line = {
        "time": round(now, 3),
        "request_id": caller.request_id,
        "method": method,
        "route": route,
        "status": exchange.status,
        "key": caller.key.name,
        "duration_ms": round((now - caller.arrival) * 1000, 1),
    }
    if exchange.refusal:
        line["error"] = exchange.refusal.code or "invalid_request"
    if generation := exchange.generation:
        usage = generation.usage
        line["prompt_tokens"], line["cached_tokens"] = usage.prompt_tokens, usage.cached_tokens
        line["completion_tokens"], line["reasoning_tokens"] = usage.completion_tokens, usage.reasoning_tokens
        unfinished = "error" if exchange.refusal else "abort"
        line["finish_reasons"] = sorted({choice.finish_reason or unfinished for choice in generation.choices})
        if generation.task.adjusted:
            line["adjusted"] = generation.task.adjusted
    return line
