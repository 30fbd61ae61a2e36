"""Loading and unloading LoRA adapters at run time, by vLLM's routes and in its words."""

from fastapi import Request
from fastapi.responses import PlainTextResponse
from pydantic import Field

from app.api.fields.nulls import RequestObject
from app.api.http.body import read_body
from app.api.http.context import service_of
from app.api.http.openapi import describe
from app.api.ops.controls import router
from app.api.ops.switches import require_switch
from app.lora_adapters import Loader
from app.lora_module import AdapterName, AdapterPath, LoraModule


class LoadAdapterRequest(RequestObject):
    lora_name: AdapterName
    lora_path: AdapterPath = Field(description="A folder on the server, or a Hugging Face name.")
    load_inplace: bool = Field(False, description="Replace an adapter of the same name.")
    is_3d_lora_weight: bool = False


class UnloadAdapterRequest(RequestObject):
    lora_name: AdapterName


@router.post("/v1/load_lora_adapter", response_class=PlainTextResponse, **describe(LoadAdapterRequest, None))
async def load_lora_adapter(request: Request) -> PlainTextResponse:
    """When this returns, every front-end serves the adapter."""
    loader = _loader(request)
    body = await read_body(request, LoadAdapterRequest)
    module = LoraModule(name=body.lora_name, path=body.lora_path, is_3d_lora_weight=body.is_3d_lora_weight)
    await loader.load(module, may_replace=body.load_inplace)
    return PlainTextResponse(f"Success: LoRA adapter '{module.name}' added successfully.")


@router.post(
    "/v1/unload_lora_adapter", response_class=PlainTextResponse, **describe(UnloadAdapterRequest, None)
)
async def unload_lora_adapter(request: Request) -> PlainTextResponse:
    """Replies that have begun are finished with the adapter."""
    loader = _loader(request)
    body = await read_body(request, UnloadAdapterRequest)
    await loader.unload(body.lora_name)
    return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")


def _loader(request: Request) -> Loader:
    require_switch(request, "VLLM_ALLOW_RUNTIME_LORA_UPDATING")
    service = service_of(request)
    model, engine = service.serving()
    return Loader(service.adapters, model.checkpoint, engine)
