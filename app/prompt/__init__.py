"""From a conversation to token ids. `builder.py` has the steps in order."""

from app.prompt.builder import Prompt, PromptBuilder
from app.prompt.chat_messages import (
    Content,
    Conversation,
    HistoryCall,
    InputGrammar,
    MediaPart,
    Message,
    Part,
    Role,
    TextPart,
    Tool,
    just_attached,
    text_of,
)
from app.prompt.prompt_limits import PromptError, PromptLimits, PromptTooLong, Side, TooMuchWork
from app.prompt.template.chat_template import CodeRenderer, load_template, select_model_family

__all__ = [
    "CodeRenderer",
    "Content",
    "Conversation",
    "HistoryCall",
    "InputGrammar",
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
