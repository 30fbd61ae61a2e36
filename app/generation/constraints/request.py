"""What a request asks of the output, whatever protocol it came in."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Format:
    """The form of the answer. `param` is the field of the request that a refusal names."""

    kind: Literal["json_object", "json_schema", "regex", "choice", "grammar", "structural_tag"]
    value: Any = None
    param: str = "response_format"


@dataclass(frozen=True)
class ToolUse:
    """`tools` have the shape of OpenAI's chat API. `name` is the one that must be called."""

    tools: list[dict[str, Any]]
    mode: Literal["auto", "none", "required"] = "auto"
    name: str | None = None
    parallel: bool = True

    @property
    def offered(self) -> bool:
        return bool(self.tools) and self.mode != "none"

    @property
    def forced(self) -> bool:
        return self.offered and (self.mode == "required" or self.name is not None)

    @property
    def strict(self) -> bool:
        return self.offered and any(tool["function"].get("strict") for tool in self.tools)


def needs_grammar(use: ToolUse | None, format: Format | None) -> bool:
    return format is not None or bool(use and use.offered and (use.forced or use.strict or not use.parallel))
