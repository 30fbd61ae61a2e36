"""Find the chat template to use."""

from pathlib import Path
from typing import Any

from app.prompt.types import PromptError


def load_template(tokenizer: Any, override: str | None) -> str | None:
    """`override` is a path, the template itself, or the name of one of the tokenizer's templates."""
    own = getattr(tokenizer, "chat_template", None)
    named = own if isinstance(own, dict) else {"default": own}
    if override is None:
        # The template for tools is the one that shows the model's family.
        source = named.get("tool_use") or named.get("default")
    elif "{{" in override or "{%" in override:
        source = override
    else:
        source = named.get(override) or _read(override)
    return source.removeprefix("\ufeff").replace("\r\n", "\n") if source else None


def template_without_tools(tokenizer: Any, template: str) -> str | None:
    """The default template of a tokenizer that keeps `template` for requests with tools."""
    named = getattr(tokenizer, "chat_template", None)
    if isinstance(named, dict) and "default" in named and template == load_template(tokenizer, None):
        return load_template(tokenizer, "default")
    return None


def _read(path: str) -> str:
    try:
        source = Path(path).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise PromptError(
            f"Can't read the chat template {path!r}: {error.strerror}.", "chat_template"
        ) from None
    except UnicodeDecodeError:
        raise PromptError(f"The chat template {path!r} is not UTF-8 text.", "chat_template") from None
    if not source.strip():
        raise PromptError(f"The chat template {path!r} is empty.", "chat_template")
    return source
