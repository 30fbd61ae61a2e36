"""`encrypted_content`, the only reasoning that some clients send back. It is encoded, and hides nothing."""

from base64 import b64decode, b64encode

_MARK = "prefrontal:"


def seal(reasoning: str) -> str:
    return _MARK + b64encode(reasoning.encode()).decode()


def unseal(sealed: str) -> str:
    """What another provider has encrypted can't be read, and counts as no reasoning."""
    try:
        return b64decode(sealed.removeprefix(_MARK)).decode() if sealed.startswith(_MARK) else ""
    except ValueError:
        return ""
