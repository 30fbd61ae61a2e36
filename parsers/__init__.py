"""Turns a model's tokens into reasoning, content and tool calls. No I/O, no vLLM, no HTTP."""

from parsers.family import CallIds, Family, Reasoning, Switch, Thinking
from parsers.family_registry import choose_family, detect_family, get_family
from parsers.machine.current_call import Tools
from parsers.parser import Parser
from parsers.parser_events import Event, Kind, Outcome, Parsed, Start, ToolCall
from parsers.syntax import BareKeys, CallSyntax, Elements, Json, Keywords, Tagged
from parsers.vocabulary import Vocabulary

__all__ = [
    "BareKeys",
    "CallIds",
    "CallSyntax",
    "Elements",
    "Event",
    "Family",
    "Json",
    "Keywords",
    "Kind",
    "Outcome",
    "Parsed",
    "Parser",
    "Reasoning",
    "Start",
    "Switch",
    "Tagged",
    "Thinking",
    "ToolCall",
    "Tools",
    "Vocabulary",
    "choose_family",
    "detect_family",
    "get_family",
]
