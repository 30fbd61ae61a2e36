"""An operator's control of the engine and of LoRA adapters, by vLLM's routes."""

import os
from typing import TYPE_CHECKING, Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field

from app.api.fields.request_body import RequestObject
from app.api.http.auth import require_admin
from app.api.http.context import read_body, service_of
from app.api.http.routing import describe, failures
from app.api.limits import MAX_OPTIONS, max_items
from app.engine.controls import Activity, PauseMode
from app.errors import ApiError
from app.json_types import JsonObject
from app.logs import logger
from app.lora_adapters import Loader
from app.settings import AdapterName, AdapterPath, LoraModule

if TYPE_CHECKING:
    from app.engine.client.engine import Engine
    from app.engine.controls import Controls


router = APIRouter(tags=["Administration"], responses=failures())

DEV_MODE = "VLLM_SERVER_DEV_MODE"

_Steps = Annotated[int, Field(ge=0, lt=2**31)]
_Names = Annotated[list[str], max_items(MAX_OPTIONS)]


class ProfileRequest(RequestObject):
    # It becomes part of a file's name.
    profile_prefix: str | None = Field(None, pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$")
    delay_iterations: _Steps | None = None
    max_iterations: _Steps | None = None
    profiler_kwargs: Annotated[dict[str, bool | _Steps | str | _Names], max_items(MAX_OPTIONS)] | None = None


class LoadAdapterRequest(RequestObject):
    lora_name: AdapterName
    lora_path: AdapterPath = Field(description="A folder on the server, or a Hugging Face name.")
    load_inplace: bool = Field(False, description="Replace an adapter of the same name.")
    is_3d_lora_weight: bool = False


class UnloadAdapterRequest(RequestObject):
    lora_name: AdapterName


@router.post("/reset_prefix_cache")
async def reset_prefix_cache(
    request: Request, reset_running_requests: bool = False, reset_external: bool = False
) -> dict[str, bool]:
    """Empty the prefix cache.

    `success` is false while requests hold blocks, unless they are to be reset too.
    """
    controls = _controls(request)
    done = await controls.reset_prefix_cache(running_too=reset_running_requests, external_too=reset_external)
    return {"success": done}


@router.post("/reset_mm_cache", response_class=Response)
async def reset_mm_cache(request: Request) -> Response:
    """Empty the engine's cache of processed media."""
    await _controls(request).reset_mm_cache()
    return Response()


@router.post("/reset_encoder_cache", response_class=Response)
async def reset_encoder_cache(request: Request) -> Response:
    """Empty the cache of encoded media, and the prefix cache. Running requests are computed again."""
    await _controls(request).reset_encoder_cache()
    return Response()


@router.post("/pause")
async def pause(request: Request, mode: PauseMode = "abort", clear_cache: bool = True) -> dict[str, str]:
    """Stop the scheduler.

    Requests in flight are ended (`abort`), finished (`wait`), or held along with new ones (`keep`).
    """
    await _controls(request).pause(mode, clear_cache=clear_cache)
    logger.info("The engine is paused")
    return {"status": "paused"}


@router.post("/resume")
async def resume(request: Request) -> dict[str, str]:
    """Go on after a pause."""
    await _controls(request).resume()
    logger.info("The engine is resumed")
    return {"status": "resumed"}


@router.get("/is_paused")
async def is_paused(request: Request) -> dict[str, bool]:
    """Whether the engine is paused. As in vLLM, one that sleeps is paused too."""
    return {"is_paused": _is_stopped(request)}


@router.post("/sleep")
async def sleep(
    request: Request,
    level: Annotated[int, Query(ge=0, le=2)] = 1,
    mode: PauseMode = "abort",
    reset_connector: bool = True,
) -> JsonObject:
    """Put the engine to sleep.

    Level 0 only stops the scheduler. Level 1 also frees the GPU's memory, under --enable-sleep-mode. Level 2
    discards the weights too, and nothing is served until they have been updated.
    """
    await _controls(request).sleep(level, mode, reset_connector=reset_connector)
    logger.info("The engine is asleep")
    return {"status": "sleeping", "level": level}


@router.post("/wake_up")
async def wake_up(
    request: Request,
    tags: Annotated[list[Literal["weights", "kv_cache", "scheduling"]] | None, Query()] = None,
) -> JsonObject:
    """Wake the engine. With `tags`, only those parts wake. Requests are served once all have."""
    is_awake = await _controls(request).wake_up(tags)
    if is_awake:
        logger.info("The engine is awake")
    return {"status": "awake" if is_awake else "sleeping", "tags": tags}


@router.get("/is_sleeping")
async def is_sleeping(request: Request) -> dict[str, bool]:
    """Whether the engine sleeps. As in vLLM, one that is paused counts as sleeping."""
    return {"is_sleeping": _is_stopped(request)}


@router.post("/start_profile", response_class=Response, **describe(ProfileRequest, None))
async def start_profile(request: Request) -> Response:
    """Start to profile the workers, as --profiler-config says."""
    controls = _profiler_controls(request)
    body = await read_body(request, ProfileRequest, may_be_empty=True)
    await controls.start_profile(
        body.profile_prefix, body.delay_iterations, body.max_iterations, body.profiler_kwargs
    )
    return Response()


@router.post("/stop_profile", response_class=Response)
async def stop_profile(request: Request) -> Response:
    """Stop profiling. This returns when the profile has been written."""
    await _profiler_controls(request).stop_profile()
    return Response()


@router.post("/v1/load_lora_adapter", response_class=PlainTextResponse, **describe(LoadAdapterRequest, None))
async def load_lora_adapter(request: Request) -> PlainTextResponse:
    """Load a LoRA adapter. When this returns, every front-end serves it."""
    loader = _loader(request)
    body = await read_body(request, LoadAdapterRequest)
    module = LoraModule(name=body.lora_name, path=body.lora_path, is_3d_lora_weight=body.is_3d_lora_weight)
    await loader.load(module, may_replace=body.load_inplace)
    return PlainTextResponse(f"Success: LoRA adapter '{module.name}' added successfully.")


@router.post(
    "/v1/unload_lora_adapter", response_class=PlainTextResponse, **describe(UnloadAdapterRequest, None)
)
async def unload_lora_adapter(request: Request) -> PlainTextResponse:
    """Unload a LoRA adapter. Replies that have begun are finished with it."""
    loader = _loader(request)
    body = await read_body(request, UnloadAdapterRequest)
    await loader.unload(body.lora_name)
    return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")


def is_switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "true")


def controlled_engine(request: Request) -> "Engine":
    """The engine, for a route that needs vLLM's switch and an admin's key."""
    _require_switch(request, DEV_MODE)
    return service_of(request).serving()[1]


def _controls(request: Request) -> "Controls":
    return controlled_engine(request).controls


def _is_stopped(request: Request) -> bool:
    _controls(request)
    return service_of(request).mode.activity is not Activity.RUNNING


def _profiler_controls(request: Request) -> "Controls":
    model, engine = service_of(request).serving()
    if not model.checkpoint.has_profiler:
        raise _switched_off("--profiler-config")
    require_admin(request)
    return engine.controls


def _loader(request: Request) -> Loader:
    _require_switch(request, "VLLM_ALLOW_RUNTIME_LORA_UPDATING")
    service = service_of(request)
    model, engine = service.serving()
    return Loader(service.adapters, model.checkpoint, engine)


def _require_switch(request: Request, variable: str) -> None:
    """Raises unless the variable is on, and the caller may change the server."""
    if not is_switched_on(variable):
        raise _switched_off(f"{variable}=1")
    require_admin(request)


def _switched_off(switch: str) -> ApiError:
    return ApiError(
        f"This route needs a server that was started with {switch}.", code="route_off", status=404
    )
