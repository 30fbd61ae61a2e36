"""Nemotron 3 and Granite 4.2, which write Qwen's XML."""

from parsers.families.qwen_xml import QWEN_XML
from parsers.family import Thinking

NEMOTRON_3 = QWEN_XML.variant(
    "nemotron_v3",
    # Each model has one step below its full effort: Super reads `low_effort`, and Ultra `medium_effort`.
    thinking=Thinking(
        efforts={
            "low": {"low_effort": True, "medium_effort": True},
            "medium": {"medium_effort": True},
            "high": {},
        }
    ),
    fingerprints=(("<tool_call>", "<function=", "truncate_history_thinking"),),
    reasoning_parsers=("granite_thinking_parser", "nano_v3", "super_v3"),
    tool_call_parsers=("granite_toolcall_parser",),
)
