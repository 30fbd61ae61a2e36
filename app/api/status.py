"""What probes, routers and Prometheus ask: health, readiness, the model list and metrics."""

from typing import Literal

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import BaseModel

from app.api.openapi import failures
from app.api.reply import service_of
from app.metrics import render_metrics

router = APIRouter(tags=["Status"])


class Status(BaseModel):
    status: Literal["ok"] = "ok"


class ModelCard(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "prefrontal"
    root: str
    max_model_len: int
    family: str


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelCard]


@router.get("/health")
async def health() -> Status:
    """200 for as long as the process runs: while loading, restarting and draining too."""
    return Status()


@router.get("/ready", responses=failures())
async def ready(request: Request) -> Status:
    """200 only while the model can serve."""
    service_of(request).serving()
    return Status()


@router.get("/v1/models", responses=failures())
async def list_models(request: Request) -> ModelList:
    """The served model under each of its names; 503 unless it can serve."""
    model, engine = service_of(request).serving()
    cards = [
        ModelCard(
            id=name,
            created=model.created,
            root=model.checkpoint.source,
            max_model_len=engine.max_model_len,
            family=model.family.name,
        )
        for name in model.checkpoint.names
    ]
    return ModelList(data=cards)


@router.get("/v1/models/{name:path}", responses=failures())
async def retrieve_model(name: str, request: Request) -> ModelCard:
    model, _ = service_of(request).serving()
    model.check_name(name)
    return next(card for card in (await list_models(request)).data if card.id == (name or model.name))


@router.get("/metrics", response_class=Response)
async def metrics(request: Request) -> Response:
    """Prometheus metrics, under vLLM's names and our own."""
    service = service_of(request)
    service.flush_metrics()
    page = render_metrics(service.ready, service.admission.sequences, service.admission.preparing)
    return Response(page, media_type=CONTENT_TYPE_PLAIN_0_0_4)
