"""Rules for the ids of calls."""

import hashlib
import re
import secrets
from dataclasses import dataclass


@dataclass(frozen=True)
class CallIds:
    """`form` may hold `{name}`, `{index}` and `{random}`, which is `length` hexadecimal digits."""

    form: str = "call_{random}"
    length: int = 24
    # A regular expression for the ids that the family's templates and models accept.
    accepted: str = r"(?s).+"

    def new(self, name: str, index: int, seed: str | None = None) -> str:
        """An id for a new call. It is random or, with a `seed`, derived from that and from `index`."""
        source = secrets.token_bytes() if seed is None else f"{seed}:{index}".encode()
        digits = hashlib.shake_128(source).hexdigest(self.length)[: self.length]
        return self.form.format(name=name, index=index, random=digits)

    def repair(self, call_id: str, name: str, index: int) -> str:
        """The result is stable, so that a call and its result still match and prompts stay cached."""
        if re.fullmatch(self.accepted, call_id):
            return call_id
        digest = hashlib.sha256((call_id or f"{name}:{index}").encode(errors="replace")).hexdigest()
        return self.form.format(name=name, index=index, random=digest[: self.length])
