"""A trainer's routes, as in vLLM: what the engine is, and updating its weights."""

from typing import TYPE_CHECKING, Annotated, Literal

from fastapi import APIRouter, Request
from pydantic import Field

from app.api.fields.request_body import RequestObject
from app.api.http.context import read_body
from app.api.http.routing import describe, failures
from app.api.limits import MAX_MEMBERS, MAX_OPTIONS, max_items
from app.api.ops.admin import controlled_engine
from app.engine.weight_state import MAX_PATH_BYTES, MAX_VERSION_LENGTH
from app.errors import ApiError
from app.json_types import JsonObject
from app.work import in_thread

if TYPE_CHECKING:
    from app.engine.client.weight_updates import WeightUpdates

router = APIRouter(tags=["Training"], responses=failures())

# It goes into replies and logs, so it has no control characters.
_NO_CONTROLS = r"^[^\x00-\x1f\x7f-\x9f]*$"
_Version = Annotated[str, Field(min_length=1, max_length=MAX_VERSION_LENGTH, pattern=_NO_CONTROLS)]
_Info = Annotated[JsonObject, max_items(MAX_OPTIONS)]
_Checksums = Annotated[dict[str, str], max_items(MAX_MEMBERS)]


class JoinTrainerRequest(RequestObject):
    init_info: _Info = Field(description="What the back end of --weight-transfer-config needs.")


class UpdateWeightsRequest(RequestObject):
    update_info: _Info | Annotated[list[_Info], max_items(MAX_OPTIONS)] = Field(
        description="For most back ends `names`, `dtype_names` and `shapes`. A list has one for each worker."
    )


class FinishUpdateRequest(RequestObject):
    weight_version: _Version | None = None
    baseline: _Checksums | None = Field(None, description="Checksums to compare the new weights with.")


class WeightVersionRequest(RequestObject):
    new_version: _Version


class CheckWeightsRequest(RequestObject):
    action: Literal["checksum", "reset", "compare"]
    baseline: _Checksums | None = None


class ReloadArguments(RequestObject, extra="forbid"):
    weights_path: str | None = Field(
        None, min_length=1, max_length=MAX_PATH_BYTES, description="A folder on the server."
    )
    is_checkpoint_format: Literal[True] = True


class WorkerCallRequest(RequestObject):
    # vLLM calls whatever method of the workers is named here.
    method: Literal["reload_weights"]
    args: Annotated[list[str], max_items(0)] = Field([])
    kwargs: ReloadArguments = ReloadArguments(weights_path=None)


@router.get("/server_info")
async def server_info(request: Request, config_format: Literal["text", "json"] = "text") -> JsonObject:
    """The engine's configuration, without anything that could be a secret."""
    return controlled_engine(request).describe(config_format)


@router.get("/get_world_size")
async def get_world_size(request: Request, include_dp: bool = True) -> dict[str, int]:
    """The number of workers, in all data-parallel engines or in one."""
    return {"world_size": controlled_engine(request).world_size(include_dp=include_dp)}


@router.post("/init_weight_transfer_engine", **describe(JoinTrainerRequest, None))
async def init_weight_transfer_engine(request: Request) -> JsonObject:
    """Connect the workers to a trainer. This returns when the trainer has joined them."""
    weights = _weights(request)
    await weights.join_trainer((await read_body(request, JoinTrainerRequest)).init_info)
    return {"message": "Weight transfer initialized"}


@router.post("/shutdown_weight_transfer_engine")
async def shutdown_weight_transfer_engine(request: Request) -> JsonObject:
    """Disconnect the workers from the trainer."""
    await _weights(request).leave_trainer()
    return {"message": "Weight transfer shut down"}


@router.post("/start_weight_update")
async def start_weight_update(request: Request) -> JsonObject:
    """Open an update of all the weights."""
    await _weights(request).start(for_draft=False)
    return {"message": "Weight update started"}


@router.post("/start_draft_weight_update")
async def start_draft_weight_update(request: Request) -> JsonObject:
    """Open an update of the draft model's weights."""
    await _weights(request).start(for_draft=True)
    return {"message": "Draft weight update started"}


@router.post("/update_weights", **describe(UpdateWeightsRequest, None))
async def update_weights(request: Request) -> JsonObject:
    """Receive tensors of the open update. This returns when the trainer has sent them."""
    weights = _weights(request)
    await weights.receive((await read_body(request, UpdateWeightsRequest)).update_info)
    return {"message": "Weights updated"}


@router.post("/finish_weight_update", **describe(FinishUpdateRequest, None))
async def finish_weight_update(request: Request) -> JsonObject:
    """Close the update, and serve from its weights."""
    weights = _weights(request)
    body = await read_body(request, FinishUpdateRequest, may_be_empty=True)
    await weights.finish(body.weight_version)
    comparison = {} if body.baseline is None else await _compare(weights, body.baseline)
    return {"message": "Weight update finished", **comparison}


@router.post("/update_weight_version", **describe(WeightVersionRequest, None))
async def update_weight_version(request: Request) -> JsonObject:
    """Give the weights a version, without changing them."""
    weights = _weights(request)
    version = (await read_body(request, WeightVersionRequest)).new_version
    await weights.set_version(version)
    return {"success": True, "new_version": version}


@router.get("/weight_info")
async def weight_info(request: Request) -> dict[str, str]:
    """The version of the weights that the engine has."""
    return {"weight_version": await _weights(request).version()}


@router.post("/weight_checker", **describe(CheckWeightsRequest, None))
async def weight_checker(request: Request) -> JsonObject:
    """Give a checksum of each tensor, compare those with a `baseline`, or `reset` the weights to zeros."""
    weights = _weights(request)
    body = await read_body(request, CheckWeightsRequest)
    if body.action == "reset":
        await weights.zero()
        return {"status": "reset"}
    if body.action == "checksum":
        return {"checksums": await weights.checksums()}
    if body.baseline is None:
        raise ApiError("baseline: The action `compare` needs one.", param="baseline")
    return await _compare(weights, body.baseline)


@router.post("/collective_rpc", **describe(WorkerCallRequest, None))
async def collective_rpc(request: Request) -> JsonObject:
    """Reload the weights from files, with the method `reload_weights`. No other method can be called."""
    engine = controlled_engine(request)
    body = await read_body(request, WorkerCallRequest)
    await engine.weights.reload(body.kwargs.weights_path)
    return {"results": [None] * engine.world_size(include_dp=False)}


def _weights(request: Request) -> "WeightUpdates":
    return controlled_engine(request).weights


async def _compare(weights: "WeightUpdates", baseline: dict[str, str]) -> JsonObject:
    checksums = await weights.checksums()
    mismatches = await in_thread(lambda: sorted({name for name, _ in checksums.items() ^ baseline.items()}))
    return {"match": not mismatches, "mismatches": mismatches}
