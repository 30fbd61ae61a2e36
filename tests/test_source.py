"""Rules for the source that no linter of ours holds."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = ("app", "parsers", "logprobs")
TREES = {path: ast.parse(path.read_text()) for name in PACKAGES for path in (ROOT / name).rglob("*.py")}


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


def test_no_conditional_expression_holds_another():
    nested = [
        f"{path}:{node.lineno}"
        for path, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.IfExp) and sum(isinstance(each, ast.IfExp) for each in ast.walk(node)) > 1
    ]
    assert nested == []
