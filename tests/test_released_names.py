"""Other packages import these names, so each stays where it was released."""

from importlib import import_module

import pytest

RELEASED = {
    "parsers": """BareKeys CallIds CallSyntax Elements Event Family Json Keywords Kind Parser Reasoning Start
        Switch Tagged Thinking Vocabulary choose_family detect_family get_family""",
    "logprobs": "Aligner Entry Rows Speller read_prompt_rows read_rows",
    "app.processors": "Arguments Batch Row batched per_request",
    "parsers.engine.markers": """Ahead BLANKS BODY Capture DIGITS END Either GAP ID KEY LABEL MORE Marker NAME
        QUOTE Run WORD first_characters literals loose maybe unfinished whole""",
    "parsers.engine.table": "ANSWER CONTENT Do If Marker REASONING Rule START State Table Text",
}


@pytest.mark.parametrize("module", RELEASED)
def test_every_released_name_can_be_imported(module):
    assert set(RELEASED[module].split()) <= set(dir(import_module(module)))


@pytest.mark.parametrize("module", ["markers", "table"])
def test_both_paths_give_the_same_objects(module):
    released, own = import_module(f"parsers.engine.{module}"), import_module(f"parsers.machine.{module}")
    for name in RELEASED[released.__name__].split():
        assert getattr(released, name) is getattr(own, name)
