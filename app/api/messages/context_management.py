"""Anthropic's `context_management` and `compaction`: the core's edits for them, and the report of those."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from app.api import limits
from app.api.fields.request_body import RequestObject
from app.api.fields.tool_fields import ToolName
from app.context.compaction import Compact
from app.context.edits import AppliedEdit, ClearThinking, ClearToolUses, Edit
from app.errors import ApiError
from app.json_types import JsonObject

_CLEAR_TOOL_USES = "clear_tool_uses_20250919"
_CLEAR_THINKING = "clear_thinking_20251015"
_COMPACT = "compact_20260112"
# For each of the core's edits: Anthropic's name for it, and for its count.
_REPORTS = {
    "clear_tool_uses": (_CLEAR_TOOL_USES, "cleared_tool_uses"),
    "clear_thinking": (_CLEAR_THINKING, "cleared_thinking_turns"),
}
# Each takes a few renderings of the history.
_MAX_EDITS = 8

_ToolNames = Annotated[list[ToolName], limits.max_items(limits.MAX_TOOLS)]


class Amount(RequestObject):
    type: Literal["input_tokens", "tool_uses", "thinking_turns", "all"]
    value: int | None = Field(None, ge=0)

    def counting(self, where: str, *kinds: str) -> int:
        """The value. Raises a 400 unless it counts one of `kinds`."""
        if self.type not in kinds:
            raise ApiError(f"{where}.type must be {' or '.join(kinds)}.", param=f"{where}.type")
        if self.value is None:
            raise ApiError(f"{where}.value is needed, as a number.", param=f"{where}.value")
        return self.value


class ContextEdit(RequestObject):
    """One edit. Which fields it reads depends on its type."""

    type: str = Field(description=f"`{_CLEAR_TOOL_USES}`, `{_CLEAR_THINKING}` or `{_COMPACT}`.")
    trigger: Amount | None = None
    keep: Amount | None = None
    clear_at_least: Amount | None = None
    exclude_tools: _ToolNames = Field([])
    clear_tool_inputs: bool | _ToolNames = False
    instructions: str = ""
    pause_after_compaction: bool = False

    @field_validator("keep", mode="before")
    @classmethod
    def _from_a_bare_word(cls, keep: Any) -> Any:
        return {"type": "all"} if keep == "all" else keep

    def clear_tool_uses(self, where: str) -> ClearToolUses:
        options: dict[str, Any] = {}
        if self.trigger:
            name = "max_uses" if self.trigger.type == "tool_uses" else "max_tokens"
            options[name] = self.trigger.counting(f"{where}.trigger", "input_tokens", "tool_uses")
        if self.keep:
            options["keep"] = self.keep.counting(f"{where}.keep", "tool_uses")
        if least := self.clear_at_least:
            options["min_cleared_tokens"] = least.counting(f"{where}.clear_at_least", "input_tokens")
        inputs = self.clear_tool_inputs
        return ClearToolUses(
            **options,
            excluded_tools=frozenset(self.exclude_tools),
            clears_inputs=inputs if isinstance(inputs, bool) else frozenset(inputs),
        )

    def clear_thinking(self, where: str) -> ClearThinking | None:
        if self.keep is None:
            return ClearThinking()
        if self.keep.type == "all":
            return None
        if not (turns := self.keep.counting(f"{where}.keep", "thinking_turns", "all")):
            raise ApiError(f"{where}.keep.value must be at least 1.", param=f"{where}.keep.value")
        return ClearThinking(turns)

    def compact(self, where: str) -> Compact:
        return Compact(
            max_tokens=self.trigger.counting(f"{where}.trigger", "input_tokens") if self.trigger else None,
            answers=not self.pause_after_compaction,
            more_instructions=self.instructions,
        )


class ContextManagement(RequestObject):
    edits: Annotated[list[ContextEdit], limits.max_items(_MAX_EDITS)] = Field([])

    @property
    def has_unknown_edits(self) -> bool:
        return any(edit.type not in (_CLEAR_TOOL_USES, _CLEAR_THINKING, _COMPACT) for edit in self.edits)

    def read(self) -> tuple[list[Edit], Compact | None]:
        """The edits in their order, and the compaction, which comes after them all."""
        edits: list[Edit] = []
        compact = None
        for at, edit in enumerate(self.edits):
            where = f"context_management.edits[{at}]"
            if edit.type == _CLEAR_TOOL_USES:
                edits.append(edit.clear_tool_uses(where))
            elif edit.type == _CLEAR_THINKING and (clearing := edit.clear_thinking(where)):
                edits.append(clearing)
            elif edit.type == _COMPACT:
                compact = edit.compact(where)
        return edits, compact


class CompactionOptions(RequestObject):
    """Asks for the summary alone, at once."""

    type: Literal["summarize"]
    instructions: str = Field("", description="Replaces the server's request for a summary.")

    def compact(self) -> Compact:
        return Compact(is_forced=True, answers=False, own_request=self.instructions.strip())


def applied_edits(edits: Sequence[AppliedEdit]) -> JsonObject:
    """A reply's `context_management`."""
    reports = []
    for edit in edits:
        kind, count_name = _REPORTS[edit.kind]
        reports.append({"type": kind, count_name: edit.count, "cleared_input_tokens": max(edit.tokens, 0)})
    return {"applied_edits": reports}
