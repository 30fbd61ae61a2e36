"""The model list in the form that the Codex CLI reads, which it asks for with `client_version`.

Without an entry, Codex assumes a context of 272,000 tokens and offers no `apply_patch`. One field that it
can't read makes it drop the whole catalogue, so the values here are only those that it knows.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from app.generation.served_model import ServedModel
from app.generation.task import ThinkingPolicy
from app.settings import Settings
from parsers.family import EFFORTS, nearest_effort

# An entry's instructions take the place of Codex's own.
_INSTRUCTIONS = Path(__file__).with_name("codex_instructions.md").read_text()
_MODALITIES = ("text", "image", "audio")

# Codex compacts once its history has passed a threshold, and sends all of it to be summarized. So the context
# above the threshold must hold a reply, a tool's output and the summary. Its own threshold leaves a tenth.
_RESERVED_SHARE, _MAX_RESERVED_TOKENS = 1 / 4, 40_000
# Codex takes four bytes for a token when it cuts an output, and dense text has up to twice as many.
_OUTPUT_SHARE, _MAX_OUTPUT_TOKENS = 1 / 16, 10_000


class ReasoningLevel(BaseModel):
    effort: str
    description: str


class TruncationPolicy(BaseModel):
    mode: Literal["tokens"] = "tokens"
    limit: int


class CodexModel(BaseModel):
    """A served name or an adapter. It has no default effort, so the server's holds until one is chosen."""

    slug: str
    display_name: str
    description: str
    priority: int = Field(description="Its place in Codex's list of models.")
    context_window: int
    max_context_window: int
    auto_compact_token_limit: int
    truncation_policy: TruncationPolicy = Field(description="How much of a tool's output Codex keeps.")
    input_modalities: list[str]
    supported_reasoning_levels: list[ReasoningLevel]
    base_instructions: str = Field(default_factory=lambda: _INSTRUCTIONS)
    apply_patch_tool_type: Literal["freeform"] = "freeform"
    shell_type: Literal["shell_command"] = "shell_command"
    supports_search_tool: bool = True
    supports_parallel_tool_calls: bool = True
    supports_reasoning_summaries: bool = True
    support_verbosity: bool = False
    experimental_supported_tools: list[str] = []
    visibility: Literal["list"] = "list"
    supported_in_api: bool = True


class CodexCatalogue(BaseModel):
    """The models that Codex can work with. One that can't hold a conversation is left out."""

    models: list[CodexModel]


def codex_catalogue(
    model: ServedModel, adapters: Iterable[str], context: int, settings: Settings
) -> CodexCatalogue:
    """An entry for each of the model's names, and then for each of these adapters."""
    if model.checkpoint.pooling or not model.has_chat_template:
        return CodexCatalogue(models=[])
    base = CodexModel(
        slug=model.name,
        display_name=model.name,
        description=f"Served by Prefrontal, with a context of {context:,} tokens.",
        priority=0,
        context_window=context,
        max_context_window=context,
        auto_compact_token_limit=context - min(int(context * _RESERVED_SHARE), _MAX_RESERVED_TOKENS),
        truncation_policy=TruncationPolicy(limit=min(int(context * _OUTPUT_SHARE), _MAX_OUTPUT_TOKENS)),
        input_modalities=[each for each in model.input_modalities if each in _MODALITIES],
        supported_reasoning_levels=_reasoning_levels(model, settings),
    )
    entries = [
        base.model_copy(update={"slug": name, "display_name": name, "priority": place})
        for place, name in enumerate([*model.checkpoint.names, *adapters])
    ]
    return CodexCatalogue(models=entries)


def _reasoning_levels(model: ServedModel, settings: Settings) -> list[ReasoningLevel]:
    """The efforts that differ for this model, in its prompt or in their budgets."""
    if not _reasons(model):
        return []
    prompts = model.prompts
    alike: dict[tuple[str, int | None], list[str]] = {}
    for effort in EFFORTS:
        budget = ThinkingPolicy(effort=effort).token_budget(settings, prompts.reads_effort)
        alike.setdefault((repr(prompts.thinking_variables(True, effort)), budget), []).append(effort)

    levels = []
    # A template with no switch takes "none" for its lowest effort, or ignores it.
    if all(repr(prompts.thinking_variables(False)) != variables for variables, _ in alike):
        levels.append(ReasoningLevel(effort="none", description="Answers without reasoning"))
    for (_, budget), efforts in alike.items():
        told = prompts.thinking_variables(True, efforts[0]).values()
        effort = next((each for each in efforts if each in told), nearest_effort("medium", efforts))
        if budget is not None:
            description = f"Reasons for at most {budget:,} tokens"
        elif prompts.reads_effort:
            description = f"The model's own {effort} effort"
        else:
            description = "Reasons for as long as it needs"
        levels.append(ReasoningLevel(effort=effort, description=description))
    return levels


def _reasons(model: ServedModel) -> bool:
    """Whether the template shows that the model reasons. Its family also serves models that never do."""
    block, prompts = model.family.reasoning, model.prompts
    if block is None:
        return False
    has_switch = prompts.thinking_variables(True) != prompts.thinking_variables(False)
    has_marker = any(each.strip() in (model.template or "") for each in (block.opener, block.closer))
    return has_switch or has_marker or prompts.reads_effort or bool(prompts.capabilities.reasoning_field)
