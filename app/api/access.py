"""The key check. It stands before the router, so a new route is closed unless it is listed here."""

from starlette.types import ASGIApp, Receive, Scope, Send

from app.api.errors import error_response
from app.api.exchange import exchange_of
from app.errors import Refusal
from app.keys import Key, find_key

PROBES = frozenset({"/health", "/ready", "/metrics"})
# The playground's page and files hold nothing of the server's; the page asks for a key.
_PLAYGROUND, _PLAYGROUND_FILES = "/", "/playground/"


class RequireKey:
    def __init__(self, app: ASGIApp, keys: list[Key]) -> None:
        self._app = app
        self._keys = keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, app = exchange_of(scope), self._app
        path = exchange.path
        if not (path in PROBES or path == _PLAYGROUND or path.startswith(_PLAYGROUND_FILES)):
            if key := self._find(exchange.headers):
                exchange.caller.key = key
            else:
                message = "A valid API key is needed, as `Authorization: Bearer KEY` or `x-api-key: KEY`."
                app = error_response(scope, Refusal(message, code="invalid_api_key", status=401))
        await app(scope, receive, send)

    def _find(self, headers: dict[bytes, bytes]) -> Key | None:
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        bearer = token.strip() if scheme.lower() == b"bearer" else b""
        return find_key(self._keys, bearer) or find_key(self._keys, headers.get(b"x-api-key", b""))
