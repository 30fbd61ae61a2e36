"""Tells which of the parts of vLLM in `originals.txt` have changed since they were last read.

python -m tests.system.upgrade.originals --accept    # once the changes have been read
"""

import ast
import difflib
import hashlib
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

LIST = Path(__file__).with_name("originals.txt")


class Original(NamedTuple):
    name: str
    digest: str
    # The comment above it: which code of ours relies on it, and what to look for.
    note: str


def installed_package():
    return Path(find_spec("vllm").origin).parent


def listed():
    originals = []
    for paragraph in LIST.read_text().split("\n\n"):
        lines = paragraph.splitlines()
        note = " ".join(line.removeprefix("# ") for line in lines if line.startswith("#"))
        entries = [line.partition(" ") for line in lines if not line.startswith("#")]
        originals += [Original(name, digest, note) for name, _, digest in entries]
    return originals


def text_of(name, package):
    """The source of `path` or `path::Class.method` in a folder of vLLM, or "" if there is no such thing."""
    path, _, definition = name.partition("::")
    if not (package / path).is_file():
        return ""
    source, node = _parsed(package / path)
    if not definition:
        return source
    for part in definition.split("."):
        # Of several overloads, the last has the body.
        node = {getattr(child, "name", None): child for child in node.body}.get(part)
        if node is None:
            return ""
    first_line = min(each.lineno for each in (node, *node.decorator_list))
    return "".join(source.splitlines(keepends=True)[first_line - 1 : node.end_lineno])


def digest_of(text):
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def changed(package):
    return [each for each in listed() if digest_of(text_of(each.name, package)) != each.digest]


def difference(original, old_package, new_package):
    """The change to an original between two folders of vLLM, under its note."""
    old, new = (text_of(original.name, each).splitlines(keepends=True) for each in (old_package, new_package))
    return f"# {original.note}\n" + "".join(difflib.unified_diff(old, new, original.name, original.name))


def accept(package):
    lines = LIST.read_text().splitlines()
    for at, line in enumerate(lines):
        if line and not line.startswith("#"):
            name = line.split()[0]
            text = text_of(name, package) or sys.exit(f"vLLM has no {name}. Name what has replaced it.")
            lines[at] = f"{name} {digest_of(text)}"
    LIST.write_text("\n".join(lines) + "\n")


@cache
def _parsed(path):
    source = path.read_text()
    return source, ast.parse(source)


if __name__ == "__main__":
    if sys.argv[1:] != ["--accept"]:
        sys.exit(__doc__)
    accept(installed_package())
