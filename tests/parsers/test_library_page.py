"""What docs/library.md shows is what its code prints, and the names that it lists are the exported ones."""

import re
from importlib import import_module
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs/library.md").read_text()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```$", PAGE, re.MULTILINE | re.DOTALL)


def test_each_example_prints_what_the_page_shows(capsys):
    names, printed = {}, []
    for example in blocks("python"):
        exec(example, names)
        printed.append(capsys.readouterr().out)
    assert printed == blocks("text") != []


@pytest.mark.parametrize("package", ["parsers", "logprobs"])
def test_the_public_names_are_the_exported_ones(package):
    cells = re.findall(rf"^\| `{package}` \|.*\|(.*)\|$", PAGE, re.MULTILINE)
    assert sorted(re.findall(r"\w+", " ".join(cells))) == sorted(import_module(package).__all__)
