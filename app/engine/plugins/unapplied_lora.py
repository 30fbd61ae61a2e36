"""Refuses a LoRA adapter that would not do what it was trained to.

A worker of vLLM's gives each of its LoRA layers the adapter's weights of that name, and ignores the rest.
The adapter then loads, and requests for it get the base model, or a model that nobody has trained.

No worker can tell by itself, since under pipeline parallelism it has only some of the layers. So the engine
core asks all of them what they had no layer for. Weights that are in every answer are not applied.
"""

from collections.abc import Callable, Collection
from itertools import chain
from typing import Any

from vllm.v1.executor import Executor

from app.engine import patches
from app.logs import logger

# For each module whose weights are not applied, why not.
Unapplied = dict[str, str]

OUTSIDE_TARGETS = "are outside --lora-target-modules"
_EMBEDDINGS = "need --enable-lora-embedding-modules"
_ENCODER = "need --enable-tower-connector-lora, and a model that supports it"
_NO_LAYER = "match no layer of the model that takes LoRA"
_MAX_NAMED = 8


def check_workers(executor: Executor, adapter_id: int) -> None:
    """Check what the executor's workers together apply of an adapter that they hold."""
    ask: Callable[..., tuple[Unapplied, bool]] = _ask_worker  # vLLM's annotation leaves no room for `args`.
    answers = executor.collective_rpc(ask, args=(adapter_id,))
    if not any(answers):  # An executor without workers, such as one that replays scripts, has no layers.
        return
    first, *others = (unapplied for unapplied, _ in answers)
    unapplied = {name: cause for name, cause in first.items() if all(name in other for other in others)}
    check_applied(unapplied, applies_any=any(applies_any for _, applies_any in answers))


def check_applied(unapplied: Unapplied, *, applies_any: bool) -> None:
    """Raise `ValueError` unless all weights apply, or just the part that `--lora-target-modules` names."""
    by_cause: dict[str, list[str]] = {}
    for name, cause in unapplied.items():
        by_cause.setdefault(cause, []).append(name)
    causes = "; ".join(
        f"its weights for {_listed(names, cause)} {cause}" for cause, names in by_cause.items()
    )
    if by_cause and (not applies_any or by_cause.keys() - {OUTSIDE_TARGETS}):
        raise ValueError(f"{causes}, so they would have no effect")
    if by_cause:
        logger.warning("An adapter is applied only in part: %s.", causes)


def has_effect(weights: Any) -> bool:
    """Whether a module's weights change its output. Those that training never reached are still zero."""
    return weights.lora_b is None or bool(weights.lora_b.any())


def _listed(names: Collection[str], cause: str) -> str:
    """Name some modules in a message: by their last part where a flag takes that, or else one in full."""
    if cause in (OUTSIDE_TARGETS, _EMBEDDINGS):
        return ", ".join(sorted({name.rpartition(".")[2] for name in names})[:_MAX_NAMED])
    return min(names) + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def _ask_worker(worker: Any, adapter_id: int) -> tuple[Unapplied, bool]:
    """What a worker leaves out, and whether it applies anything. Its weights are packed as its layers."""
    manager = patches.lora_manager(worker)
    adapter = manager.get_adapter(adapter_id)
    # A fused layer's parts stay in the adapter if it has them under a pooling model's shorter names.
    layers = chain(manager.modules, *manager.packed_modules.values())
    applied = {id(patches.lora_weights_for(manager, adapter, layer)) for layer in layers}
    applied_names = {name for name, weights in adapter.loras.items() if id(weights) in applied}
    unapplied = {
        name: _cause(manager, name)
        for name, weights in adapter.loras.items()
        # peft keeps a part of fused experts under `base_layer`, which vLLM merges into the rest.
        if name.removesuffix(".base_layer") not in applied_names and has_effect(weights)
    }
    return unapplied, bool(applied_names)


def _cause(manager: Any, name: str) -> str:
    """Why a worker has no layer for the module of this name."""
    from vllm.lora.utils import is_in_target_modules  # It imports all of vLLM's layers.

    if not is_in_target_modules(name, manager.lora_config.target_modules, manager.packed_modules_mapping):
        return OUTSIDE_TARGETS
    if name.rpartition(".")[2] in manager.disabled_embedding_modules:
        return _EMBEDDINGS
    skips_encoder = manager.supports_mm and not manager.supports_tower_connector_lora
    if skips_encoder and name.startswith((*manager.mm_mapping.tower_model, *manager.mm_mapping.connector)):
        return _ENCODER
    return _NO_LAYER
