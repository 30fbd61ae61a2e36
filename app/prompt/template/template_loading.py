"""Load a model's chat template, and select its family by it."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from app.json_types import JsonObject
from app.prompt.prompt_limits import PromptError
from app.prompt.template.chat_template import ChatTemplate, CodeAdapter, CodeRenderer, Renderer
from parsers.derivation.sample_conversations import Template
from parsers.derivation.selection import Selection, family_of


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
    if not source:
        return None
    return source.removeprefix("\ufeff").replace("\r\n", "\n")


def renderers_for(tokenizer: Any, template: str | None, code: CodeRenderer | None) -> list[Renderer]:
    """The first renders requests with tools and the last those without. Most models have just one."""
    if code:
        return [CodeAdapter(code)]
    if not template:
        return []
    named_tokens = json.dumps(getattr(tokenizer, "special_tokens_map", {}), default=str)
    sources = dict.fromkeys([template, template_without_tools(tokenizer, template) or template])
    return [_compiled(source, named_tokens) for source in sources]


# The choice of a family and the prompts use the same template, and a large one takes a second to compile.
@lru_cache(maxsize=2)
def _compiled(source: str, named_tokens: str) -> ChatTemplate:
    return ChatTemplate(source, json.loads(named_tokens))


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


def select_model_family(
    tokenizer: Any,
    architectures: Sequence[str],
    *,
    template: str | None,
    renderer: CodeRenderer | None = None,
    default_kwargs: Mapping[str, Any] | None = None,
    reasoning_parser: str | None = None,
    tool_call_parser: str | None = None,
) -> Selection:
    """Raises `LookupError` for a parser's name that can't be followed."""
    renderers = renderers_for(tokenizer, template, renderer)
    if not renderers:
        return family_of(None, architectures, reasoning_parser, tool_call_parser)
    with_tools = renderers[0]

    def render(messages: list[JsonObject], **variables: Any) -> str:
        return with_tools.render(messages, {"documents": None, **(default_kwargs or {}), **variables}).text

    named_tokens = getattr(tokenizer, "special_tokens_map", {})
    renderable = Template(render, with_tools.variables - named_tokens.keys(), template or "")
    return family_of(renderable, architectures, reasoning_parser, tool_call_parser)
