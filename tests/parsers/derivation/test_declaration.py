"""A printed family is valid Python for the same family."""

from dataclasses import fields

import pytest

from parsers.derivation.declaration import declaration
from parsers.families import BUILT_IN
from tests.support.invented import FORMATS, derived


@pytest.mark.parametrize("family", [*BUILT_IN, *FORMATS], ids=lambda family: getattr(family, "name", family))
def test_a_declaration_evaluates_to_an_equal_family(family):
    family = derived(family) if isinstance(family, str) else family
    names = {}
    exec(declaration(family), names)
    for field in fields(family):
        assert getattr(names["FAMILY"], field.name) == getattr(family, field.name)
