"""The part that runs inside the engine."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import xgrammar
from vllm.config import StructuredOutputsConfig

from app.engine import grammar_backend
from app.engine.grammar import configure
from app.errors import StartupError
from app.generation.constraints import Format
from tests.generation.constraints.models import Constrained


def test_a_grammar_that_overspends_its_time_fails_its_request(monkeypatch):
    constrained = Constrained(format=Format("regex", "a*"))
    size = len(constrained.model.pieces)

    def steps_taken(seconds_a_mask):
        # The clock is read before and after each mask, and then around the token.
        readings = iter([0, seconds_a_mask, 0, 0] * 500)
        monkeypatch.setattr(grammar_backend, "thread_time", readings.__next__)
        grammar = grammar_backend.MeteredGrammar(size, constrained.matcher(), None)
        for step in range(500):
            grammar.fill_bitmask(xgrammar.allocate_token_bitmask(1, size), 0)
            if not grammar.accept_tokens("request", [ord("a")]):
                return step
        return 500

    assert steps_taken(0.015) == 500
    assert steps_taken(0.5) == 4


def test_another_backend_is_refused_at_start_up():
    args = SimpleNamespace(structured_outputs_config=StructuredOutputsConfig(backend="guidance"))
    with pytest.raises(StartupError, match="xgrammar"):
        configure(args)


def test_importing_the_constraints_loads_no_heavy_library():
    code = "import sys, app.generation.constraints; print({'vllm', 'torch', 'xgrammar'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
