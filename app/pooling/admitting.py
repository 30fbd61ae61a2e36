"""The way in for a pooling task: can the model do it, and is there room."""

from functools import partial

from app.generation.abilities import routes_of, unserved_route
from app.generation.service import Service
from app.generation.task import Caller
from app.pooling.batch import PoolingBatch
from app.pooling.model import PoolingModel
from app.pooling.planning import PoolingPlanner
from app.pooling.task import PoolingTask

_ACTIONS = {"/v1/embeddings": "embed", "/classify": "classify", "/score": "score or rerank"}
# A batch has this many steps' worth of sequences in the engine, which then never waits for the front-end.
_STEPS_AHEAD = 2


def admit(service: Service, task: PoolingTask, caller: Caller) -> PoolingBatch:
    """The result holds its place from now on, until it ends or is closed."""
    model, engine = service.serving()
    lora = service.adapter_for(task.model)
    if task.route not in routes_of(model, engine):
        raise unserved_route(model, engine, _ACTIONS[task.route])
    assert isinstance(model, PoolingModel)
    joins_pairs = task.route == "/score" and engine.model_task == "classify"
    priority = caller.key.granted_priority(task.priority)
    if task.priority not in (0, priority):
        task.adjusted["priority"] = priority
    task.priority = priority
    rank = caller.chosen_rank(engine.ranks)
    planner = PoolingPlanner(
        task, caller, model, engine.max_model_len, service.settings, joins_pairs, lora, rank
    )
    service.mode.check_takes_requests()
    window = min(
        len(planner.params),
        service.admission.sequence_limit(caller.key),
        _STEPS_AHEAD * (engine.max_num_seqs or service.settings.max_n),
    )
    ticket = service.admission.admit(caller.key, window)
    batch = PoolingBatch(planner, engine, ticket, window, partial(_forget, service))
    service.batches[batch.view.id] = batch
    return batch


def _forget(service: Service, batch_id: str) -> None:
    del service.batches[batch_id]
    service.recovery.forget(batch_id)
