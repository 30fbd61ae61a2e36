"""What is known of one HTTP request as it passes through the server."""

import random
import re
import time
from dataclasses import dataclass

from starlette.types import Scope

from app.errors import Refusal
from app.generation.generation import Generation
from app.generation.task import Caller
from app.keys import ANONYMOUS

_SCOPE_KEY = "prefrontal.exchange"
_REQUEST_ID = re.compile(rb"[\x20-\x7e]{1,256}")
_TRACE_HEADERS = (b"traceparent", b"tracestate")
_LONGEST_TRACE_HEADER = 512


def new_id() -> str:
    return f"{random.getrandbits(128):032x}"


@dataclass(slots=True)
class Exchange:
    path: str
    headers: dict[bytes, bytes]
    caller: Caller
    # 499 is the usual mark for a client that left before it was answered.
    status: int = 499
    refusal: Refusal | None = None
    generation: Generation | None = None


def begin_exchange(scope: Scope) -> Exchange:
    headers = dict(scope["headers"])
    given = headers.get(b"x-request-id")
    caller = Caller(
        ANONYMOUS, given.decode() if given and _REQUEST_ID.fullmatch(given) else new_id(), time.time()
    )
    if b"traceparent" in headers:
        caller.trace_headers = {
            name.decode(): headers[name][:_LONGEST_TRACE_HEADER].decode("latin-1")
            for name in _TRACE_HEADERS
            if name in headers
        }
    exchange = scope[_SCOPE_KEY] = Exchange(scope["path"].removeprefix(scope["root_path"]), headers, caller)
    return exchange


def exchange_of(scope: Scope) -> Exchange:
    return scope[_SCOPE_KEY]
