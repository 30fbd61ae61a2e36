"""The part that runs inside the engine."""

import importlib
from types import SimpleNamespace

import pytest
import torch
from vllm.config import StructuredOutputsConfig
from vllm.sampling_params import SamplingParams

from app.engine import patches
from app.engine.grammar import configure
from app.engine.plugins import grammar_backend
from app.errors import StartupError
from app.grammar import Format
from tests.grammar.models import Constrained


def test_a_grammar_that_overspends_its_time_fails_its_request(monkeypatch):
    constrained = Constrained(format=Format("regex", "a*"))

    def steps_taken(seconds_a_mask):
        # The clock is read before and after each mask, and then around the token.
        readings = iter([0, seconds_a_mask, 0, 0] * 500)
        monkeypatch.setattr(grammar_backend, "thread_time", readings.__next__)
        grammar = grammar_backend.MeteredGrammar(constrained.matcher())
        for step in range(500):
            grammar.fill_bitmask(torch.zeros(1, 20, dtype=torch.int32), 0)
            if not grammar.accept_tokens("request", [ord("a")]):
                assert grammar.has_given_up
                return step
        return 500

    assert steps_taken(0.015) == 500
    assert steps_taken(0.2) == 2


@pytest.mark.parametrize("words", [4, 40])
def test_a_mask_fits_logits_of_any_width(words):
    grammar = grammar_backend.MeteredGrammar(Constrained(format=Format("regex", "a")).matcher())
    bitmask = torch.full((2, words), -1, dtype=torch.int32)
    grammar.fill_bitmask(bitmask, 1)
    assert bitmask.tolist() == [[-1] * words, [0, 0, 0, 1 << ord("a") % 32] + [0] * (words - 4)]


def test_a_new_grammar_catches_up_with_a_resumed_sequence():
    constrained = Constrained(format=Format("regex", "a*bc"))
    grammar = grammar_backend.MeteredGrammar(constrained.matcher())
    grammar.catch_up(b"a" * 20_000 + b"b")
    assert [grammar.validate_tokens([token]) for token in b"abc"] == [[], [], [ord("c")]]
    with pytest.raises(ValueError, match="could not be followed"):
        grammar.catch_up(b"a")


def test_only_the_backends_that_ours_stands_for_start():
    def start(backend):
        configure(SimpleNamespace(structured_outputs_config=StructuredOutputsConfig(backend=backend)))

    for backend in ("auto", "xgrammar", "guidance"):
        start(backend)
    with pytest.raises(StartupError, match="outlines"):
        start("outlines")


def test_vllm_cannot_log_a_grammar_with_the_sampling_parameters():
    importlib.import_module("app.engine.plugins.engine_core")
    params = SamplingParams()
    patches.set_grammar(params, "secret", "ours")
    assert "secret" not in f"{params} {params!r}"
