"""A derived family's grammar admits what its template writes, and nothing but valid calls."""

import json

import pytest

from app.grammar import ToolUse
from parsers import Start
from tests.grammar.models import Constrained
from tests.grammar.test_calls import BAD, GOOD, TOOLS, check_calls, written
from tests.support.invented import FORMATS, derived
from tests.support.read_back import Subject, Turn

every_format = pytest.mark.parametrize("name", FORMATS)


@every_format
def test_a_forced_call_is_one_that_fits_its_tool(name):
    forced = Constrained(derived(name), ToolUse(TOOLS, "required"), markers="text")
    arguments = GOOD | {"port": "Brest 潮"}
    assert forced.accepts(written(forced, ("tide.now", {}), ("tide", arguments)))
    assert not forced.accepts("No.", whole=False)
    assert not forced.accepts(written(forced, BAD[2]))


@pytest.mark.parametrize(
    "name", ["tagged", "numbered objects", "an id first", "messages", "JSON values in tags"]
)
def test_what_the_template_writes_is_admitted_and_what_is_admitted_is_read(name):
    forced = Constrained(derived(name), ToolUse(TOOLS, "required"), start=Start.UNDECIDED, markers="text")
    turn = Turn("Hm.", calls=(("tide", {"port": "Brest", "days": 2}), ("tide", {"port": "Sein", "days": 1})))
    tail, output, _ = Subject(FORMATS[name]).output(turn)
    assert forced.accepts(tail.partition("bot:")[2] + output)
    for parsed in Constrained(derived(name), ToolUse(TOOLS, "required"), markers="text").walks(3):
        assert parsed.calls
        check_calls(parsed)


@pytest.mark.parametrize("value", ['"it\'s"', "'it\\'s'"])
def test_a_string_in_tags_loses_either_kind_of_quotes_that_the_grammar_admits(value):
    forced = Constrained(derived("JSON values in tags"), ToolUse(TOOLS, "required"), markers="text")
    output = f"<do>tide\n<k>port</k><v>{value}</v><k>days</k><v>2</v></do>"
    assert forced.accepts(output)
    (call,) = forced.parse(list(output.encode())).calls
    assert json.loads(call.arguments) == {"port": "it's", "days": 2}
