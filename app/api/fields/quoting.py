"""A client's own word in an error message."""

from app.api import limits


def quoted(word: str) -> str:
    """In quotes, with control characters escaped, and no longer than a tool's name can be."""
    return repr(word[: limits.MAX_NAME_LENGTH])
