"""Fits the engine's arguments to a pooling model, once vLLM has read the model's configuration."""

from vllm.config import ModelConfig
from vllm.engine.arg_utils import EngineArgs

from app.engine.device import describe_device
from app.engine.processor_registry import LOGITS_HOOK, PROCESSORS_KEY
from app.errors import StartupError

# These number their positions from after the padding token's id, so the last rows of their table are spare.
_OFFSET_POSITIONS = frozenset({"camembert", "roberta", "xlm-roberta"})


def fit_to_pooling(args: EngineArgs, model: ModelConfig) -> None:
    if model.runner_type != "pooling":
        return
    _refuse_unserved(args, model)
    # vLLM's workers refuse to start with a logits processor, and ours was added for every model.
    args.logits_processors = model.logits_processors = None
    _leave_out_spare_positions(model)

    # Most poolers raise if a step holds only a part of a prompt. vLLM lets each of these flags cause that.
    is_on_cpu = describe_device("auto").fallback
    if is_on_cpu or not model.is_prefix_caching_supported:
        args.enable_prefix_caching = False
    if is_on_cpu or not model.is_chunked_prefill_supported:
        args.enable_chunked_prefill = False
        args.long_prefill_token_threshold = 0
    if is_on_cpu:
        args.max_num_batched_tokens = max(args.max_num_batched_tokens or 0, model.max_model_len)


def _refuse_unserved(args: EngineArgs, model: ModelConfig) -> None:
    pooler = model.pooler_config
    has_processors = PROCESSORS_KEY in args.additional_config or set(model.logits_processors or ()) - {
        LOGITS_HOOK
    }
    unserved = {
        "A logits processor": has_processors,
        "enable_chunked_processing in --pooler-config": pooler.enable_chunked_processing,
        "max_embed_len in --pooler-config": pooler.max_embed_len,
        # Its pairs are written by code in its class, which only a worker loads.
        "The architecture JinaVLForRanking": model.architecture == "JinaVLForRanking",
    }
    for what, is_given in unserved.items():
        if is_given:
            raise StartupError(f"{what} is not supported for a pooling model.")


def _leave_out_spare_positions(model: ModelConfig) -> None:
    """vLLM may take the whole table for the context, and then a prompt that fills it kills the engine."""
    config = model.hf_config
    is_absolute = getattr(config, "position_embedding_type", "absolute") == "absolute"
    if config.model_type in _OFFSET_POSITIONS and is_absolute:
        positions = config.max_position_embeddings - config.pad_token_id - 1
        model.max_model_len = min(model.max_model_len, positions)
