"""The check of keys and origins. It stands before the router, so a new route is closed unless listed here."""

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from app.api.http.context import context_of
from app.api.http.errors import error_response
from app.api.http.origins import OriginCheck
from app.api.http.rate_headers import with_rate_headers
from app.errors import ApiError
from app.generation.service import Service
from app.keys import ANONYMOUS, Key, find_key
from app.work import commit

PROBES = frozenset({"/health", "/ready", "/ping", "/metrics", "/load", "/version"})
_STATIC_FILES = "/playground/"
_NEEDED = "A valid API key is needed, as `Authorization: Bearer KEY` or `x-api-key: KEY`."


class CheckAccess:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service
        self._origins = OriginCheck(service.settings, has_keys=bool(service.keys))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        context = context_of(scope)
        key = self._find(context.headers) if self._service.keys else None
        if key is None:
            method, is_static = scope.get("method", "GET"), context.path.startswith(_STATIC_FILES)
            error = self._origins.refusal(method, context.headers, is_static=is_static)
            if error is None and self._service.keys and not _is_open(context.path):
                error = ApiError(_NEEDED, code="invalid_api_key", status=401)
            if error:
                await error_response(scope, error)(scope, receive, send)
                return
        elif not _is_open(context.path):
            context.caller.key = key
            if key.requests_per_minute or key.tokens_per_minute:
                send = with_rate_headers(send, self._service.admission.rates, key)
        await self._app(scope, receive, send)

    def _find(self, headers: dict[bytes, bytes]) -> Key | None:
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        bearer = token.strip() if scheme.lower() == b"bearer" else b""
        keys = self._service.keys  # They are replaced when the key file changes.
        return find_key(keys, bearer) or find_key(keys, headers.get(b"x-api-key", b""))


def require_admin(request: Request) -> None:
    """For routes that change the server for everyone. On a server without keys, anyone may.

    Such a change goes on to its end if its client leaves.
    """
    key = context_of(request.scope).caller.key
    if key is not ANONYMOUS and not key.admin:
        message = "This route needs a key that is marked `admin` in --api-key-file."
        raise ApiError(message, code="admin_key_required", status=403)
    commit()


def _is_open(path: str) -> bool:
    # The playground's page and files hold nothing of the server's. The page asks for a key.
    return path in PROBES or path == "/" or path.startswith(_STATIC_FILES)
