"""Gives the parsers a model's template to probe, so that they can choose its family."""

from collections.abc import Mapping, Sequence
from typing import Any

from app.json_types import JsonObject
from app.prompt.template.load import renderers_for
from app.prompt.template.renderer import CodeRenderer
from parsers.derivation.probes import Template
from parsers.derivation.selection import Selection, family_of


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
    probed = Template(render, with_tools.variables - named_tokens.keys(), template or "")
    return family_of(probed, architectures, reasoning_parser, tool_call_parser)
