"""Turns a model's tokens into reasoning, content and tool calls. No I/O, no vLLM, no HTTP."""

from parsers.events import Event, Kind, Start
from parsers.family import Family
from parsers.registry import choose_family, detect_family, get_family
from parsers.vocabulary import Vocabulary

__all__ = ["Event", "Family", "Kind", "Start", "Vocabulary", "choose_family", "detect_family", "get_family"]
