"""How each of vLLM's renderers is served, and which models can't be served at all.

`vllm serve` picks a renderer by the model's tokenizer mode, and so decides how messages become a prompt. We
follow it: either a chat template writes the prompts, or the renderer's own code does. A renderer that has no
place here stops the start, since a chat template in its stead would give wrong prompts with no error.
"""

from typing import NamedTuple

from vllm.config import ModelConfig
from vllm.platforms import current_platform
from vllm.renderers.registry import RENDERER_REGISTRY
from vllm.tokenizers.registry import tokenizer_args_from_config

from app.errors import StartupError


class RenderingCode(NamedTuple):
    """What has to be known of a renderer that writes prompts with code, and not with a chat template."""

    # The family that reads the model's output. Mistral's depends on the tokenizer.
    family: str | None
    # The template kwargs that it reads.
    variables: tuple[str, ...]
    # Whether its ids are used in place of its text. Some keep a user's special tokens as text while they
    # tokenize, which their text alone wouldn't show.
    writes_ids: bool = True
    # Whether it can leave the final message open, for a prefill.
    continues: bool = True
    # The fields of a request that it may tell the model of.
    request_fields: tuple[str, ...] = ()
    # Whether it runs a template that --chat-template gives.
    takes_template: bool = False
    # If it drops an image from a tool's result: the placeholder, which it is then given as text.
    image_in_result: str | None = None


_EFFORT = "reasoning_effort"

# By the name of the class in `vllm.renderers`.
CODE_RENDERERS = {
    "cohere.CohereRenderer": RenderingCode(
        "cohere", ("cohere_format", "documents", "enable_thinking"), writes_ids=False, takes_template=True
    ),
    "deepseek_v32.DeepseekV32Renderer": RenderingCode("deepseek_v32", ("thinking",), writes_ids=False),
    "deepseek_v4.DeepseekV4Renderer": RenderingCode(
        "deepseek_v4", ("thinking", _EFFORT), writes_ids=False, image_in_result="<｜deepseek_image｜>"
    ),
    "deepseek_v4.DeepseekV41Renderer": RenderingCode("deepseek_v41", ("thinking", _EFFORT)),
    "ergo.ErgoRenderer": RenderingCode("ergo", ("thinking",)),
    "inkling.InklingRenderer": RenderingCode(
        "inkling", (_EFFORT,), continues=False, request_fields=("tool_choice", "parallel_tool_calls")
    ),
    "kimi_k3.KimiK3Renderer": RenderingCode(
        "kimi_k3",
        ("thinking", "thinking_effort"),
        continues=False,
        request_fields=("tool_choice", "response_format"),
    ),
    "mistral.MistralRenderer": RenderingCode(None, (_EFFORT,), request_fields=("response_format",)),
    "qwen4.Qwen4Renderer": RenderingCode("qwen_xml", ("enable_thinking", _EFFORT), continues=False),
}
# HYV4's differs only in giving the model's own template text in place of parts.
TEMPLATE_RENDERERS = frozenset({"hf.HfRenderer", "hy_v4.HYV4Renderer"})
UNSERVED_MODES = {
    "kimi_audio": "Kimi-Audio is for transcription, and those routes aren't served",
    "terratorch": "a TerraTorch model takes and gives tensors, not text",
    "unlimited_ocr2": (
        "Unlimited-OCR 2 needs its pages laid out with control tokens in a message's text, "
        "and those stay text here"
    ),
}


def rendering_code(renderer: type) -> RenderingCode | None:
    """What is known of this renderer's code, or None if a chat template writes the prompts."""
    path = f"{renderer.__module__}.{renderer.__name__}"
    name = path.removeprefix("vllm.renderers.")
    if name not in CODE_RENDERERS and name not in TEMPLATE_RENDERERS:
        raise StartupError(
            f"vLLM writes this model's prompts with {path}, which Prefrontal doesn't know, so they might be "
            "wrong. Use `vllm serve` for this model."
        )
    return CODE_RENDERERS.get(name)


def renderer_mode(model: ModelConfig) -> str:
    """The name under which vLLM finds this model's renderer. No tokenizer is loaded."""
    mode, *_ = tokenizer_args_from_config(model)
    if mode == "hf" and getattr(model.hf_text_config, "unlimited_ocr2", False):
        return "unlimited_ocr2"
    return str(mode)


def check_model(model: ModelConfig) -> None:
    """Raise `StartupError` for a model that can't be served rightly. It needs only the configuration."""
    mode = renderer_mode(model)
    if reason := UNSERVED_MODES.get(mode) or _why_not_generated(model):
        raise StartupError(f"Prefrontal doesn't serve it: {reason}. Use `vllm serve` for this model.")
    rendering_code(RENDERER_REGISTRY.load_renderer_cls(mode))
    if model.runner_type == "generate" and current_platform.uses_standalone_cpu_model_runner():
        raise StartupError(
            "Without Triton, vLLM's CPU build runs no logits processor on this kind of CPU, and thinking "
            "budgets and the answer reserve need one. Install Triton for CPUs, or use `vllm serve`."
        )


def _why_not_generated(model: ModelConfig) -> str | None:
    """Why the model can't write a reply to a prompt of tokens, if it can't."""
    if model.runner_type != "generate":
        return None
    info, _ = model.registry.inspect_model_cls(model.architectures, model)
    # Voxtral Realtime needs a frame of sound for each token that it writes.
    if info.supports_transcription_only or model.architecture == "VoxtralRealtimeGeneration":
        return "it only transcribes speech, and those routes aren't served"
    if model.is_encoder_decoder:
        return "it is an encoder-decoder model, and no request here has an input for its encoder"
    return None
