"""The part that runs inside the engine."""

import importlib
import itertools
import random
import weakref
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from llguidance import LLParserLimits
from vllm.config import StructuredOutputsConfig
from vllm.sampling_params import SamplingParams

from app.engine import grammar_matcher, patches
from app.engine.constraints import SentGrammar, constrain, install_grammar_backend
from app.engine.plugins import grammar_backend
from app.errors import StartupError
from app.grammar import Format
from tests.grammar.models import Constrained


def shared(regex="a*", pacer=None):
    matcher = Constrained(format=Format("regex", regex)).matcher
    return grammar_backend.SharedGrammar(matcher, pacer or grammar_backend.Pacer())


def metered(regex, on_giving_up=lambda _: None):
    return grammar_backend.MeteredGrammar(shared(regex), on_giving_up)


def take_step(grammar, seconds_a_mask, monkeypatch):
    # The clock is read before and after the mask, and then around the token.
    monkeypatch.setattr(grammar_backend, "thread_time", iter([0, seconds_a_mask, 0, 0]).__next__)
    grammar.fill_bitmask(torch.zeros(1, 20, dtype=torch.int32), 0)
    accepted = grammar.accept_tokens("request", [ord("a")])
    monkeypatch.undo()
    return accepted


def test_a_grammar_that_overspends_its_time_fails_its_request(monkeypatch):
    def steps_taken(seconds_a_mask):
        named = []
        grammar = metered("a*", named.append)
        for step in range(500):
            grammar.shared.pacer.requests_to_skip([])
            if not take_step(grammar, seconds_a_mask, monkeypatch):
                assert named == ["request"]
                return step
        assert not named
        return 500

    assert steps_taken(0.015) == 500
    assert steps_taken(0.2) == 2


@pytest.mark.parametrize(("seconds_a_mask", "masks"), [(0.004, 128), (0.1, 6)])
def test_the_choices_of_a_request_share_the_time_of_a_step(monkeypatch, seconds_a_mask, masks):
    request = shared()
    choices = [grammar_backend.MeteredGrammar(request, Mock()) for _ in range(128)]
    for choice in choices:
        take_step(choice, seconds_a_mask, monkeypatch)
    assert sum(choice.last_step == 0 for choice in choices) == masks
    assert all(choice.has_given_up == (masks < 128) for choice in choices)


@pytest.mark.parametrize(("n", "seconds_a_mask", "at_once"), [(40, 0.0021, 20), (1, 0.011, 4)])
def test_slow_sequences_take_turns_and_quick_ones_never_wait(monkeypatch, n, seconds_a_mask, at_once):
    pacer = grammar_backend.Pacer()
    requests = [shared(pacer=pacer) for _ in range(40 // n)]
    slow = [grammar_backend.MeteredGrammar(request, Mock()) for request in requests for _ in range(n)]
    quick = grammar_backend.MeteredGrammar(shared(pacer=pacer), Mock())
    running = [SimpleNamespace(structured_output_request=SimpleNamespace(grammar=g)) for g in [*slow, quick]]
    running.append(SimpleNamespace(structured_output_request=None))

    def step():
        waiting = [each.structured_output_request.grammar for each in pacer.requests_to_skip(running)]
        assert quick not in waiting
        served = [grammar for grammar in slow if grammar not in waiting]
        for grammar in served:
            assert take_step(grammar, seconds_a_mask, monkeypatch)
        return served

    for grammar in [*slow, quick]:
        grammar.expected = 0
    assert step() == slow
    steps = [step() for _ in range(40 // at_once)]
    assert {len(served) for served in steps} == {at_once}
    assert set(itertools.chain(*steps)) == set(slow)


def test_choices_go_on_with_the_same_masks_when_their_lexer_is_full(monkeypatch):
    regex, rng = "[ab]*a[ab]{12}c", random.Random(0)
    roomy = [Constrained(format=Format("regex", regex)).matcher() for _ in range(3)]
    monkeypatch.setattr(grammar_matcher, "LIMITS", LLParserLimits(max_lexer_states=500, verbose_errors=False))
    request = shared(regex)
    choices = [grammar_backend.MeteredGrammar(request, Mock()) for _ in roomy]
    bitmask = torch.zeros(1, len(roomy[0].mask()), dtype=torch.int32)
    for _ in range(150):
        request.pacer.requests_to_skip([])
        for choice, matcher in zip(choices, roomy, strict=True):
            draft, token = rng.choices(b"ab", k=2)
            assert choice.accept_tokens("request", [draft])
            choice.rollback(1)
            choice.fill_bitmask(bitmask, 0)
            assert bitmask[0].tolist() == matcher.mask().tolist()
            assert choice.accept_tokens("request", [token]) and matcher.advance([token])
    assert request.lexers > 1


def test_only_the_choices_of_one_request_share_a_compiled_grammar(monkeypatch):
    constrained = Constrained(format=Format("regex", "ab"))
    monkeypatch.setattr(grammar_backend.Vocabulary, "from_tokenizer", lambda _: constrained.model.vocabulary)
    config = SimpleNamespace(model_config=SimpleNamespace(get_vocab_size=int))
    backend = grammar_backend.Backend(config, None, grammar_backend.Pacer(), Mock())

    def compiled(sequence_id, output=()):
        request = SimpleNamespace(request_id=sequence_id, sampling_params=SamplingParams())
        constrain(request, constrained.constraint.grammar, output)
        text = request.sampling_params.structured_outputs.grammar
        assert SentGrammar.loads(text).grammar == constrained.constraint.grammar
        return backend.compile_grammar(None, text, {constrained.model.eos})

    first, second, other = map(compiled, ["chatcmpl-a-0", "chatcmpl-a-1", "chatcmpl-b-0"])
    assert first.shared is second.shared is not other.shared
    assert first.accept_tokens("request", [ord("a")])
    assert [each.validate_tokens([ord("b")]) for each in (first, second)] == [[ord("b")], []]
    resumed = compiled("chatcmpl-a-2", [ord("a")])
    assert resumed.shared is first.shared and resumed.validate_tokens([ord("b")]) == [ord("b")]
    kept = weakref.ref(first.shared)
    del first, second, resumed
    assert kept() is None


@pytest.mark.parametrize("words", [4, 40])
def test_a_mask_fits_logits_of_any_width(words):
    grammar = metered("a")
    bitmask = torch.full((2, words), -1, dtype=torch.int32)
    grammar.fill_bitmask(bitmask, 1)
    assert bitmask.tolist() == [[-1] * words, [0, 0, 0, 1 << ord("a") % 32] + [0] * (words - 4)]


def test_a_new_grammar_catches_up_with_a_resumed_sequence():
    grammar = metered("a*bc")
    grammar.catch_up(b"a" * 20_000 + b"b")
    assert [grammar.validate_tokens([token]) for token in b"abc"] == [[], [], [ord("c")]]
    with pytest.raises(ValueError, match="could not be followed"):
        grammar.catch_up(b"a")


def test_only_the_backends_that_ours_stands_for_start():
    def start(backend):
        install_grammar_backend(
            SimpleNamespace(structured_outputs_config=StructuredOutputsConfig(backend=backend))
        )

    for backend in ("auto", "xgrammar", "guidance"):
        start(backend)
    with pytest.raises(StartupError, match="outlines"):
        start("outlines")


def test_vllm_cannot_log_a_grammar_with_the_sampling_parameters():
    importlib.import_module("app.engine.plugins.engine_core")
    params = SamplingParams()
    patches.set_grammar(params, "secret", "ours")
    assert "secret" not in f"{params} {params!r}"
