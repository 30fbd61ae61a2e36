"""What a front-end needs to know of the model, read from vLLM's configuration."""

from typing import Any

from vllm.config import VllmConfig
from vllm.renderers import renderer_from_config

from app.engine.device import describe_device
from app.engine.logits import Processors
from app.engine.renderers import VllmRenderer, code_renderer
from app.settings import Settings
from parsers import Vocabulary


class Checkpoint:
    def __init__(self, config: VllmConfig, settings: Settings) -> None:
        model = config.model_config
        self.renderer = renderer_from_config(config)
        self.tokenizer: Any = self.renderer.get_tokenizer()
        self.source: str = model.model
        self.names: list[str] = settings.served_model_name or [model.served_model_name]
        self.architectures: list[str] = model.architectures or []
        self.vocab_size: int = model.get_vocab_size()
        self.dtype = str(model.dtype).removeprefix("torch.")
        self.device = describe_device(settings.device)
        self.processors = Processors(settings.logits_processor)
        # From `generation_config.json`, under vLLM's --generation-config and --override-generation-config.
        self.defaults: dict[str, Any] = model.get_diff_sampling_param()
        self.default_max_tokens: int | None = self.defaults.get("max_tokens")
        # As in vLLM, the operator's own max_new_tokens is a cap, where the model's is a default.
        self.max_tokens_cap: int | None = (
            model.override_generation_config.get("max_new_tokens")
            if model.generation_config in ("auto", "vllm")
            else self.default_max_tokens
        )

    def code_renderer(self, vocabulary: Vocabulary) -> VllmRenderer | None:
        return code_renderer(self.renderer, vocabulary)
