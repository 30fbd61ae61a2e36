"""Warnings for flags about prompts that turn out, once the model is known, not to apply to it."""

from app.prompt import PromptBuilder
from app.settings import Settings


def unfollowed_flags(settings: Settings, prompts: PromptBuilder, *, has_code_renderer: bool) -> list[str]:
    """For a model whose prompts a chat template writes."""
    warnings = []
    form = settings.chat_template_content_format
    roles = prompts.capabilities.parts_roles if form == "openai" else prompts.capabilities.string_roles
    if form != "auto" and "user" not in roles:
        warnings.append(
            f"--chat-template-content-format {form} has no effect: the chat template would garble that form."
        )
    if has_code_renderer and not settings.chat_template:
        warnings.append(
            "The checkpoint's chat template writes the prompts, where under this --tokenizer-mode vLLM would "
            "write them with its own code. For that, serve a copy of the tokenizer that has no template."
        )
    return warnings
