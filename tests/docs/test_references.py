"""What the pages link to and name exists."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

from app.settings import Settings
from tests.docs.pages import PAGES, ROOT, anchors_of

FOLDERS = ("app", "benchmarks", "docker", "logprobs", "parsers", "tests")
# Files that a page tells its reader to write.
READERS_OWN = {"acme_family.py", "my_processors.py"}
OTHER_SPELLINGS = {"--tensor-parallel", "--disable-prefix-caching"}
HELM_FLAGS = {"--reuse-values", "--reset-then-reuse-values"}


each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for name, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(f"{name}#{anchor}")
    assert not broken, broken


@each_page
def test_source_paths_exist(page):
    """A page may give only the end of a path, in this project or in vLLM."""
    text = page.read_text()
    paths = re.findall(rf"`((?:{'|'.join(FOLDERS)})/[\w./-]+|[\w./-]+\.py)`", text)
    known = _path_endings(*(ROOT / folder for folder in FOLDERS)) | READERS_OWN
    if page.name == "upgrading-vllm.md":
        known |= _path_endings(Path(find_spec("vllm").origin).parent)
    missing = [path for path in paths if path.rstrip("/") not in known]
    missing += [module for module in re.findall(r"python -m ([\w.]+)", text) if not find_spec(module)]
    assert not missing, missing


@each_page
def test_flags_exist(page):
    """Those in the text, that is. The flags in examples are checked as these are run."""
    spans = re.findall(r"`((?:--|prefrontal )[^`\n]+)`", page.read_text())
    flags = {flag for span in spans for flag in re.findall(r"--[a-z][\w-]*(?![\w*-])", span)}
    flags = {flag.replace("_", "-") for flag in flags} - _known_flags() - OTHER_SPELLINGS - HELM_FLAGS
    missing = [flag for flag in flags if re.sub("^--(no|disable)-", "--", flag) not in _known_flags()]
    assert not missing, missing


@cache
def _known_flags():
    """Our settings, vLLM's flags, and the options of the other commands and of the benchmarks."""
    flags = {f"--{name.replace('_', '-')}" for name in Settings.model_fields}
    flags.update(re.findall(r"--[\w-]+", (ROOT / "app/cli/vllm_flags.txt").read_text()))
    for folder in ("app/check", "app/cli", "benchmarks"):
        for path in (ROOT / folder).rglob("*.py"):
            flags.update(re.findall(r'"(--[\w-]+)"', path.read_text()))
    return frozenset(flags)


@cache
def _path_endings(*folders):
    paths = [path for folder in folders for path in (folder, *folder.rglob("*")) if _holds_source(path)]
    return frozenset("/".join(path.parts[start:]) for path in paths for start in range(len(path.parts)))


def _holds_source(path):
    """A folder that was moved may be left behind with only its bytecode."""
    return path.is_file() or any(each.is_file() and each.suffix != ".pyc" for each in path.rglob("*"))
