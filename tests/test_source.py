"""Rules for the source that no linter of ours holds."""

import ast
import re
import sys
import tomllib
from collections import Counter
from importlib.metadata import packages_distributions
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = ("app", "parsers", "logprobs")
TREES = {path: ast.parse(path.read_text()) for name in PACKAGES for path in (ROOT / name).rglob("*.py")}
# Each protocol's folder has files of these names.
PROTOCOL_FILES = {"request.py", "history.py", "encoder.py"}
# The folders of `tests` that have no counterpart in the source: helpers, and tests of the whole.
UNMIRRORED = {"support", "replay", "system", "conformance", "gpu", "docs"}


def canonical(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def imported_modules():
    for node in (node for tree in TREES.values() for node in ast.walk(tree)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def test_every_imported_library_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = set(map(canonical, project["dependencies"]))
    libraries = {name.partition(".")[0] for name in imported_modules()} - {
        *PACKAGES,
        *sys.stdlib_module_names,
    }
    providers = packages_distributions()
    assert [name for name in libraries if declared.isdisjoint(map(canonical, providers[name]))] == []


def test_no_two_source_files_share_a_name():
    names = Counter(
        path.name
        for path in TREES
        if path.name != "__init__.py"
        and not path.is_relative_to(ROOT / "app/store/migrations")  # Alembic names these.
        and not (path.name in PROTOCOL_FILES and path.parent.parent == ROOT / "app/api")
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_the_folders_of_the_tests_mirror_the_source():
    """`app/x/y` is tested in `tests/x/y`, and the other packages in folders of their own names."""
    tested = {path.parent.relative_to(ROOT / "tests") for path in (ROOT / "tests").glob("*/**/*.py")}
    mirrors = {folder for folder in tested if folder.parts[0] not in UNMIRRORED}
    assert [
        each for each in mirrors if not (ROOT / "app" / each).is_dir() and not (ROOT / each).is_dir()
    ] == []
    packages = {path.parent.name for path in ROOT.glob("app/*/__init__.py")} | {*PACKAGES} - {"app"}
    assert packages - {folder.parts[0] for folder in mirrors} == set()
