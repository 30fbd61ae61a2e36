import asyncio
from types import SimpleNamespace

import pytest
from vllm.v1.engine import EngineCoreOutput, FinishReason

from app.engine.processor_registry import Processors, processor_failed, spare_token
from tests.support.processors import SPECS


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        (["say"], "must be"),
        ([{"name": "say", "qualname": "os.system"}], "must be"),
        ([{"name": "os:system"}], "Unknown logits processor 'os:system'. Loaded: no_repeat_ngram, say"),
        ([{"name": ["say"]}], "Unknown"),
        ([{"name": "record"}, {"name": "record"}], "chosen twice"),
        ([{"name": "say"}], "say: args.ids: Field required"),
        ([{"name": "say", "args": {"ids": ["x"]}}], "args.ids.0"),
        ([{"name": "record", "args": {"typo": 1}}], "args.typo: Extra inputs"),
        ([{"name": "record", "args": []}], "should be an object"),
        ([{"name": "no_repeat_ngram", "args": {"size": 9, "window": 8}}], "window must be at least size"),
    ],
)
def test_a_bad_choice_is_refused_with_its_cause(choices, message):
    with pytest.raises(ValueError, match=message):
        Processors(SPECS).choose(choices)


def test_null_arguments_are_absent():
    assert Processors().choose([{"name": "no_repeat_ngram", "args": None}]) == {"no_repeat_ngram": "{}"}


@pytest.mark.parametrize(
    ("tokens", "reason", "failed"),
    [([5, 9], FinishReason.STOP, True), ([9], FinishReason.ERROR, True), ([2], FinishReason.STOP, False)],
)
def test_a_failure_is_told_from_a_stop(tokens, reason, failed):
    assert processor_failed(EngineCoreOutput("id", tokens, finish_reason=reason), 9) == failed


def test_the_spare_token_is_no_part_of_ordinary_text():
    pieces = [b"a", b"\x01", b"\xff", b"b"]
    assert spare_token(pieces, vocab_size=8) == 7
    assert spare_token(pieces, vocab_size=4) == 2
    assert spare_token(pieces, vocab_size=2) == 1


@pytest.mark.parametrize(("extension", "seconds"), [("", {"no_repeat_ngram": 7.0}), ("their.Own", {})])
def test_seconds_add_up_over_engines_but_not_over_ranks(extension, seconds):
    async def call(*request):
        return [[{"no_repeat_ngram": 2.0}, {"no_repeat_ngram": 3.0}], [{}, {"no_repeat_ngram": 4.0}], [None]]

    args = SimpleNamespace(
        logits_processors=["their:Own"],
        additional_config={},
        worker_extension_cls=extension,
        return_sampling_mask=False,
    )
    Processors().configure(args)
    assert args.logits_processors[0] == "their:Own"
    # A front-end has a registry of its own, and learns the rest from the engine's configuration.
    client = SimpleNamespace(call_utility_all_async=call, vllm_config=SimpleNamespace(parallel_config=args))
    assert asyncio.run(Processors().take_seconds(client)) == seconds
