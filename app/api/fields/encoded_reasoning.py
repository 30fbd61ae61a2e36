"""Reasoning in the opaque fields that clients send back: `encrypted_content` and a `signature`.

Clients keep these in saved conversations, so the format must stay readable: a mark, then the reasoning's
UTF-8 in base64. Another format needs another mark. It is encoded, and is no secret.
"""

from base64 import b64decode, b64encode

_MARK = "prefrontal:"


def encode_reasoning(reasoning: str) -> str:
    return _MARK + b64encode(reasoning.encode()).decode()


def decode_reasoning(field: object) -> str:
    """What another provider has signed or encrypted can't be read, and counts as no reasoning."""
    if not isinstance(field, str) or not field.startswith(_MARK):
        return ""
    try:
        return b64decode(field.removeprefix(_MARK)).decode()
    except ValueError:
        return ""
