"""The header that tells a client what was served otherwise than it asked."""

from collections.abc import Mapping


def adjusted_headers(adjusted: Mapping[str, object]) -> dict[str, str]:
    if not adjusted:
        return {}
    return {"x-request-adjusted": ", ".join(f"{field}={value}" for field, value in adjusted.items())}
