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

    def new(self, name: str, index: int) -> str:
        return self.form.format(name=name, index=index, random=secrets.token_hex(self.length)[: self.length])

    def repair(self, call_id: str, name: str, index: int) -> str:
        """The result is stable, so that a call and its result still match and prompts stay cached."""
        if re.fullmatch(self.accepted, call_id):
            return call_id
        digest = hashlib.sha256((call_id or f"{name}:{index}").encode(errors="replace")).hexdigest()
        return self.form.format(name=name, index=index, random=digest[: self.length])
