"""The routes that change the server are off, as in vLLM, until a variable turns them on."""

import os

from fastapi import Request

from app.api.http.auth import require_admin
from app.errors import ApiError


def require_switch(request: Request, variable: str) -> None:
    """Raises unless the variable is on, and the caller may change the server."""
    if os.environ.get(variable, "").strip().lower() not in ("1", "true"):
        raise switched_off(f"{variable}=1")
    require_admin(request)


def switched_off(switch: str) -> ApiError:
    return ApiError(
        f"This route needs a server that was started with {switch}.", code="route_off", status=404
    )
