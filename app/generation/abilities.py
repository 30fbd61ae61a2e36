"""Which routes the served model can answer, and the 400 for the others."""

from typing import TYPE_CHECKING

from app.errors import ApiError
from app.generation.model import ServedModel

if TYPE_CHECKING:
    from app.engine.client.engine import Engine


def routes_of(model: ServedModel, engine: "Engine") -> list[str]:
    """Without their aliases. The first is the model's main one."""
    if engine.model_task == "generate":
        return ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"]
    if engine.model_task == "embed":
        return ["/v1/embeddings", "/rerank", "/score"]
    assert model.checkpoint.pooling
    if len(model.checkpoint.pooling.labels) == 1:
        return ["/rerank", "/score", "/classify"]
    return ["/classify"]


def require_generation(model: ServedModel, engine: "Engine") -> None:
    if engine.model_task != "generate":
        raise unserved_route(model, engine, "generate text")


def unserved_route(model: ServedModel, engine: "Engine", action: str) -> ApiError:
    routes = ", ".join(routes_of(model, engine))
    message = f"The model {model.name!r} can't {action}. It serves {routes}."
    return ApiError(message, param="model", code="unsupported_route")
