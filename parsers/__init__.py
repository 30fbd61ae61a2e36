"""Turns a model's tokens into reasoning, content and tool calls. No I/O, no vLLM, no HTTP."""

from parsers.call_ids import CallIds
from parsers.declared_tools import Tools
from parsers.family import Family, Reasoning, Switch, Thinking
from parsers.family_registry import choose_family, detect_family, get_family
from parsers.parser import Parser
from parsers.parser_events import Event, Kind, Outcome, Start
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
    "Parser",
    "Reasoning",
    "Start",
    "Switch",
    "Tagged",
    "Thinking",
    "Tools",
    "Vocabulary",
    "choose_family",
    "detect_family",
    "get_family",
]
