"""The FastAPI application: routes, and the middleware around them."""

from functools import partial
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from app.api import playground, status, tokenize
from app.api.access import RequireKey
from app.api.chat import route as chat
from app.api.completions import route as completions
from app.api.errors import error_response
from app.api.messages import route as messages
from app.api.observe import Observe
from app.api.openapi import openapi_schema
from app.api.responses import route as responses
from app.api.routing import Direct
from app.errors import Refusal
from app.generation.service import Service

_ROUTERS = (
    chat.router,
    completions.router,
    responses.router,
    messages.router,
    tokenize.router,
    status.router,
    playground.router,
)


def create_app(service: Service) -> FastAPI:
    settings = service.settings
    app = FastAPI(
        title="Prefrontal",
        version=version("prefrontal"),
        summary="An OpenAI-compatible front-end for the vLLM engine, for models that reason and call tools.",
        root_path=settings.root_path,
        redoc_url=None,
        swagger_ui_oauth2_redirect_url=None,
        exception_handlers={Refusal: _refuse, HTTPException: _refuse_route},
    )
    app.state.service = service
    app.openapi = partial(openapi_schema, app, bool(service.keys))  # type: ignore[method-assign]
    for router in _ROUTERS:
        app.include_router(router)

    # The last one added is the outermost. A browser's preflight carries no key.
    app.add_middleware(Direct, routes=app.routes)
    if service.keys:
        app.add_middleware(RequireKey, keys=service.keys)
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=settings.allowed_methods,
            allow_headers=settings.allowed_headers,
            allow_credentials=settings.allow_credentials,
            expose_headers=["x-request-id", "x-request-adjusted", "retry-after"],
        )
    app.add_middleware(Observe, access_log=settings.access_log)
    return app


async def _refuse(request: Request, refusal: Refusal) -> Response:
    return error_response(request.scope, refusal)


async def _refuse_route(request: Request, error: HTTPException) -> Response:
    refusal = Refusal(
        f"{error.detail}. /docs lists the routes.", code="unknown_route", status=error.status_code
    )
    response = error_response(request.scope, refusal)
    response.headers.update(error.headers or {})
    return response
