import pytest

from tests.system.upgrade import originals, try_version

SOURCE = """\
class Engine:
    @staticmethod
    def step():
        return 1

    def stop(self):
        pass
"""


def test_the_code_that_we_copy_or_override_is_as_it_was_last_read():
    changed = originals.changed(originals.installed_package())
    assert [f"{each.name} ({each.note})" for each in changed] == [], "See docs/upgrading-vllm.md."


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("pass", "return", ["core.py"]),
        ("return 1", "return 2", ["core.py::Engine.step", "core.py"]),
        ("staticmethod", "classmethod", ["core.py::Engine.step", "core.py"]),
        ("Engine", "Renamed", ["core.py::Engine.step", "core.py"]),
    ],
)
def test_a_change_is_found_in_the_definitions_that_hold_it(old, new, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(originals, "LIST", tmp_path / "list.txt")
    originals.LIST.write_text("# The steps.\ncore.py::Engine.step\ncore.py\n")
    before, after = tmp_path / "before", tmp_path / "after"
    for folder, source in ((before, SOURCE), (after, SOURCE.replace(old, new))):
        folder.mkdir()
        (folder / "core.py").write_text(source)
    originals.accept(before)
    assert originals.changed(before) == []
    changed = originals.changed(after)
    assert [each.name for each in changed] == expected
    difference = originals.difference(changed[-1], before, after).splitlines()
    assert difference[0] == "# The steps." and any(line[0] == "+" and new in line for line in difference)


def test_a_failed_step_is_reported_even_if_its_output_is_of_no_known_form():
    assert try_version.lines_of("", "FAILED.*") == []
    assert try_version.lines_of("..F\nFAILED a\n1 failed", "FAILED.*") == ["FAILED a"]
    assert try_version.lines_of("Segmentation fault", "FAILED.*") == ["Segmentation fault"]
