"""Half a surrogate pair in a JSON body becomes U+FFFD.

Clients that cut strings by UTF-16 units send such escapes, and no decoder to UTF-8 accepts them.
"""

import re

from app.api.limits import MAX_LONE_SURROGATES
from app.errors import ApiError

_HIGH = rb"\\u[dD][89abAB][0-9a-fA-F]{2}"
_LOW = rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
# A high half with no low one after it, or a low half that is not the end of a pair.
_LONE = re.compile(rb"%b(?!%b)|%b(?<!%b%b)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))
_ESCAPED_BACKSLASH = b"\\\\"
# Valid JSON never holds this byte.
_NUL = b"\0"


def without_lone_surrogates(data: bytes) -> bytes:
    if _NUL in data:
        return data
    # In `\\ud83d` the backslash is text and begins no escape, so escaped backslashes are put aside first.
    data = data.replace(_ESCAPED_BACKSLASH, _NUL)
    data, count = _LONE.subn(rb"\\ufffd", data, count=MAX_LONE_SURROGATES + 1)
    if count > MAX_LONE_SURROGATES:
        raise ApiError(f"The request body has more than {MAX_LONE_SURROGATES} halves of surrogate pairs.")
    return data.replace(_NUL, _ESCAPED_BACKSLASH)
