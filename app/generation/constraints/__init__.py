"""Response formats and tool choices, as a grammar that the engine enforces."""

from app.generation.constraints.output import build_grammar, family_for
from app.generation.constraints.request import Format, ToolUse, needs_grammar

__all__ = ["Format", "ToolUse", "build_grammar", "family_for", "needs_grammar"]
