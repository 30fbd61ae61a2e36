"""The names that the docs promise to family files, processors and other servers."""

from importlib import import_module

import pytest

PUBLIC = {
    "parsers": """BareKeys CallIds CallSyntax Elements Event Family Json Keywords Kind Outcome Parser
        Reasoning Start Switch Tagged Thinking Tools Vocabulary choose_family detect_family get_family""",
    "logprobs": "Aligner Entry PackedEntries Rows TokenText read_prompt_rows read_rows",
    "app.processors": "Arguments Batch Row batched per_request",
    "parsers.machine.markers": """Ahead BLANKS BODY Capture DIGITS END Either GAP ID KEY LABEL MORE Marker
        NAME QUOTE Run WORD first_characters literals loose maybe unfinished whole""",
    "parsers.machine.table": "ANSWER CONTENT Do If Marker REASONING Rule START State Table Text",
}


@pytest.mark.parametrize("module", PUBLIC)
def test_every_public_name_can_be_imported(module):
    assert set(PUBLIC[module].split()) <= set(dir(import_module(module)))
