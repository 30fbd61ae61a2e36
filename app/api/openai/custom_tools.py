"""Custom tools, which take free text. The model is shown a function with one string parameter."""

from msgspec import DecodeError, json

from parsers import Outcome

CUSTOM_TOOL_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input, as plain text."}},
    "required": ["input"],
}
# For `Task.adjusted`: the model is shown a custom tool's grammar, but isn't held to it.
GRAMMAR_NOT_ENFORCED: dict[str, object] = {"tools.format": "text"}


def grammar_paragraph(syntax: str | None, definition: str) -> str:
    """For the tool's description."""
    return f"The input must match this {syntax or 'lark'} grammar:\n{definition}"


def input_fields(arguments: str, outcome: Outcome | None) -> dict[str, str]:
    """The `input` of a call that has ended, from the function's arguments.

    Half a script can't be told from a whole one, and a stream can't take text back. So no input is sent
    before the outcome, and a call that can't be run has none: what the model wrote stands beside it.
    """
    if outcome and outcome.is_runnable:
        return {"input": _free_text(arguments)}
    return {"input": "", "partial_arguments": arguments}


def _free_text(arguments: str) -> str:
    """The only value, whatever its key. Any other arguments stay JSON, so that no value is dropped."""
    try:
        values = list(json.decode(arguments, type=dict[str, str]).values())
    except DecodeError:
        return arguments
    return "".join(values) if len(values) < 2 else arguments
