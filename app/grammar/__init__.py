"""Response formats and tool choices, as a grammar that the engine enforces."""

from app.grammar.compiler import Compiler, family_for
from app.grammar.grammar_request import Constraint, Format, GrammarRequest, ToolUse, needs_grammar

__all__ = ["Compiler", "Constraint", "Format", "GrammarRequest", "ToolUse", "family_for", "needs_grammar"]
