"""The one logits processor that vLLM loads from us, on a GPU worker and on the CPU executor alike."""

from vllm.config import VllmConfig
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor, LogitsProcRequestState

from app.engine import patches
from app.engine.plugins.logits.logits_editor import LogitsEditor
from app.engine.processor_registry import PROCESSORS_KEY
from app.engine.sampling_options import MAX_LOGPROB_TOKEN_IDS
from app.processors import load_processors
from parsers import Vocabulary


class LogitsHook(LogitsEditor, LogitsProcessor):
    """A `LogitsEditor` that is made from vLLM's configuration."""

    def __init__(self, vllm_config: VllmConfig, req_states: LogitsProcRequestState) -> None:
        assert isinstance(vllm_config.additional_config, dict)
        processors = load_processors(vllm_config.additional_config.get(PROCESSORS_KEY, ()))
        vocabulary = Vocabulary.from_tokenizer(cached_tokenizer_from_config(vllm_config.model_config))
        super().__init__(processors, vocabulary, req_states, vllm_config.num_speculative_tokens)
        if not 0 <= vllm_config.model_config.max_logprobs <= MAX_LOGPROB_TOKEN_IDS:
            patches.fill_wide_logprobs_without_kernel()


patches.allow_masks_beside(LogitsHook)
