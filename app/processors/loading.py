"""Turns the operator's `NAME=module:object` specs into processors."""

import os
import re
import sys
from collections.abc import Iterable
from pkgutil import resolve_name

from app.processors.interface import Processor
from app.processors.ngram import no_repeat_ngram

SPEC = re.compile(r"([A-Za-z0-9_.-]{1,64})=([\w.]+:[\w.]+)")


def load_processors(specs: Iterable[str]) -> dict[str, Processor]:
    """The built-in processors and then the operator's, in the order in which they run."""
    processors = {"no_repeat_ngram": no_repeat_ngram}
    for spec in specs:
        parts = SPEC.fullmatch(spec.strip())
        if parts is None:
            raise ValueError(f"--logits-processor {spec}: expected NAME=module:object")
        name, target = parts.groups()
        if name in processors:
            raise ValueError(f"--logits-processor {spec}: the name {name} is taken")
        processors[name] = _load(spec, target)
    return processors


def _load(spec: str, target: str) -> Processor:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # Python leaves it out for an installed command.
    try:
        found = resolve_name(target)
    except Exception as error:
        raise ValueError(f"--logits-processor {spec}: {type(error).__name__}: {error}") from error
    if not isinstance(found, Processor):
        raise ValueError(f"--logits-processor {spec}: decorate it with @per_request(...) or @batched(...)")
    return found
