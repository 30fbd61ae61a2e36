"""What a front-end needs to know of a pooling model, read from vLLM's configuration."""

from dataclasses import dataclass
from typing import Any

from vllm.config import ModelConfig
from vllm.transformers_utils.config import get_sentence_transformers_chat_template_kwargs


@dataclass(frozen=True)
class PoolingTraits:
    embedding_size: int
    # Whether it was trained so that the beginning of an embedding is one too.
    is_matryoshka: bool
    # A classifier's, by position. One with a single label is a cross-encoder.
    labels: list[str | None]
    lowercases: bool
    # Whether a query and a document are two segments. A language model reads them as one text.
    separates_pairs: bool
    has_token_types: bool
    # Set if sentence-transformers writes its pairs with a chat template: the variables that it gives it.
    score_template_kwargs: dict[str, Any] | None


def pooling_traits(model: ModelConfig) -> PoolingTraits | None:
    """None for a model that generates."""
    if model.runner_type != "pooling":
        return None
    config = model.hf_config
    return PoolingTraits(
        embedding_size=model.embedding_size,
        is_matryoshka=model.is_matryoshka,
        labels=[config.id2label.get(index) for index in range(config.num_labels)],
        lowercases=(model.encoder_config or {}).get("do_lower_case", False),
        separates_pairs=model.use_sep_token,
        has_token_types=(getattr(config, "type_vocab_size", None) or 0) > 1,
        score_template_kwargs=get_sentence_transformers_chat_template_kwargs(model.model, model.revision),
    )
