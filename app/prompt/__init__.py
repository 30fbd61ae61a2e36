"""Messages to token ids: history repair, the chat template, and a cache of token ids."""

from app.prompt.builder import PromptBuilder
from app.prompt.loading import load_template
from app.prompt.types import CodeRenderer, Conversation, Prompt, PromptError, TooMuchWork

__all__ = [
    "CodeRenderer",
    "Conversation",
    "Prompt",
    "PromptBuilder",
    "PromptError",
    "TooMuchWork",
    "load_template",
]
