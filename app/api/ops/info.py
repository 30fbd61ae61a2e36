"""What routers and benchmark tools ask of a vLLM server, in its shapes."""

from dataclasses import asdict
from importlib.metadata import version

from fastapi import Request, Response
from msgspec import json
from pydantic import BaseModel, Field

from app.api.http.context import service_of
from app.api.http.openapi import failures
from app.api.ops.status import router
from app.json_types import JsonObject
from app.work import in_thread


class Versions(BaseModel):
    version: str = Field(description="vLLM's.")
    prefrontal: str


class Load(BaseModel):
    server_load: int = Field(description="The sequences in flight, in all front-ends.")


_VERSIONS = Versions(version=version("vllm"), prefrontal=version("prefrontal"))


@router.get("/version")
async def show_version() -> Versions:
    return _VERSIONS


@router.get("/load")
async def show_load(request: Request) -> Load:
    return Load(server_load=service_of(request).admission.sequences)


@router.get("/kv_event_sources", responses=failures())
async def kv_event_sources(request: Request) -> dict[int, JsonObject]:
    """Where each data-parallel rank publishes its KV events, under --kv-events-config."""
    _, engine = service_of(request).serving()
    return {rank: asdict(source) for rank, source in engine.kv_event_sources().items()}


@router.get("/tokenizer_info", responses=failures(), response_model=JsonObject)
async def tokenizer_info(request: Request) -> Response:
    """The tokenizer's configuration, with the chat template that this server uses."""
    model, _ = service_of(request).serving()
    tokenizer = model.checkpoint.tokenizer
    options = getattr(tokenizer, "init_kwargs", {})
    # Those that end in _file are paths on the server.
    info = {name: value for name, value in options.items() if not name.endswith("_file")}
    info["tokenizer_class"] = type(tokenizer).__name__
    if model.template:
        info["chat_template"] = model.template
    # An added token is an object whose `str` is its text.
    content = await in_thread(lambda: json.encode(info, enc_hook=str))
    return Response(content, media_type="application/json")
