"""From a conversation to token ids. `builder.py` has the steps in order."""

from app.prompt.builder import Prompt, PromptBuilder
from app.prompt.errors import PromptError, PromptTooLong, TooMuchWork
from app.prompt.family_selection import select_model_family
from app.prompt.limits import PromptLimits, Side
from app.prompt.messages import (
    Content,
    Conversation,
    HistoryCall,
    MediaPart,
    Message,
    Part,
    Role,
    TextPart,
    Tool,
    just_attached,
    text_of,
)
from app.prompt.template.load import load_template
from app.prompt.template.renderer import CodeRenderer

__all__ = [
    "CodeRenderer",
    "Content",
    "Conversation",
    "HistoryCall",
    "MediaPart",
    "Message",
    "Part",
    "Prompt",
    "PromptBuilder",
    "PromptError",
    "PromptLimits",
    "PromptTooLong",
    "Role",
    "Side",
    "TextPart",
    "TooMuchWork",
    "Tool",
    "just_attached",
    "load_template",
    "select_model_family",
    "text_of",
]
