"""Custom tools, which take free text. The model is shown a function with one string parameter."""

PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input, as plain text."}},
    "required": ["input"],
}
# For `Task.adjusted`: the model is shown a custom tool's grammar, but isn't held to it.
GRAMMAR_NOT_ENFORCED: dict[str, object] = {"tools.format": "text"}


def grammar_paragraph(syntax: str | None, definition: str) -> str:
    """For the tool's description."""
    return f"The input must match this {syntax or 'lark'} grammar:\n{definition}"
