"""vLLM's renderers, for models that ship code in place of a chat template."""

import copy
import logging
from typing import Any, NamedTuple

from vllm.config import DeviceConfig, ModelConfig, VllmConfig
from vllm.renderers import ChatParams, renderer_from_config

from parsers import Vocabulary


class _Format(NamedTuple):
    variables: frozenset[str]
    # These keep typed special tokens as text while they tokenize, which their text alone wouldn't show.
    writes_ids: bool


_FORMATS = {
    "DeepseekV32Renderer": _Format(frozenset({"thinking"}), False),
    "DeepseekV4Renderer": _Format(frozenset({"thinking", "reasoning_effort"}), False),
    "DeepseekV41Renderer": _Format(frozenset({"thinking", "reasoning_effort"}), True),
    "InklingRenderer": _Format(frozenset({"reasoning_effort"}), True),
    "KimiK3Renderer": _Format(frozenset({"thinking", "thinking_effort"}), True),
    "MistralRenderer": _Format(frozenset({"reasoning_effort"}), True),
}


class VllmRenderer:
    """One of vLLM's renderers, as an `app.prompt.CodeRenderer`."""

    def __init__(self, renderer: Any, vocabulary: Vocabulary) -> None:
        self._renderer = renderer
        self._pieces = vocabulary.pieces
        self.name = type(renderer).__name__
        self.variables, self.writes_ids = _FORMATS[self.name]
        # Mistral's logs a traceback, with the messages in it, for each conversation that it refuses.
        logging.getLogger("vllm.renderers.mistral").setLevel(logging.CRITICAL)

    def render(
        self, messages: list[dict[str, Any]], variables: dict[str, Any]
    ) -> tuple[str, list[int] | None]:
        kwargs = {name: value for name, value in variables.items() if value is not None}
        # vLLM edits calls and tools in place.
        messages, kwargs = copy.deepcopy((messages, kwargs))
        params = ChatParams(chat_template_kwargs={**kwargs, "tokenize": self.writes_ids})
        _, prompt = self._renderer.render_messages(messages, params)
        if not self.writes_ids:
            return prompt["prompt"], None
        ids = list(prompt["prompt_token_ids"])
        return b"".join(map(self._pieces.__getitem__, ids)).decode(errors="replace"), ids


def code_renderer(renderer: Any, vocabulary: Vocabulary) -> VllmRenderer | None:
    """Wrap what `renderer_from_config` gave. None when the model is rendered by a chat template."""
    return VllmRenderer(renderer, vocabulary) if type(renderer).__name__ in _FORMATS else None


def load_renderer(model: str, **model_options: Any) -> Any:
    """vLLM's renderer for a model, with its `tokenizer` and `model_config`. It needs no weights or device."""
    config = ModelConfig(model, **model_options)
    return renderer_from_config(VllmConfig(model_config=config, device_config=DeviceConfig("cpu")))
