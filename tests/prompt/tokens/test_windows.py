"""With windows and slices so small that a short text has many, ids are still the tokenizer's."""

import random

import pytest

from app.prompt import PromptError, PromptLimits, PromptTooLong
from app.prompt.tokens import escaping, windows
from app.prompt.tokens import tokenizer as tokenizer_module
from app.prompt.tokens.escaping import Escaper, unescape
from app.prompt.tokens.tokenizer import PromptTokenizer
from tests.prompt.conftest import kept_tokenizer
from tests.prompt.samples import FRAGMENTS, noise
from tests.prompt.tokens.test_tokenizer import KINDS, MARKERS, small_tokenizer, special_tokens
from tests.support.loaded import load
from tests.support.templates import EMBEDDER, SMOLLM2, SMOLLM3

RUNS = ["a", "1", " ", "\n", "-", "ab", "\U00020000", "港", "1 ", "e\u0301"]


def shrink(monkeypatch, window, slice_size):
    for module in (windows, tokenizer_module):
        monkeypatch.setattr(module, "WINDOW", window)
    for module in (escaping, tokenizer_module):
        monkeypatch.setattr(module, "SLICE", slice_size)


def long_text(rng, words, run):
    pieces = [
        rng.choice(RUNS) * rng.randrange(run) + "".join(rng.choices(words, k=run // 8)) for _ in range(3)
    ]
    return "".join(pieces)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_tokenizer(monkeypatch, kind):
    shrink(monkeypatch, 512, 700)
    tokenizer = small_tokenizer(**KINDS[kind][0])
    subject, rng = PromptTokenizer(tokenizer, special_tokens(tokenizer)), random.Random(kind)
    for _ in range(8):
        text = long_text(rng, [*FRAGMENTS, *MARKERS * rng.randrange(3)], 1500)
        expected = tokenizer.encode(text, add_special_tokens=False)
        assert subject.encode(text).tolist() == expected
        assert subject.encode_raw(text, add_special_tokens=False).tolist() == expected


@pytest.mark.parametrize("model", [SMOLLM2, SMOLLM3, EMBEDDER])
def test_real_tokenizers(monkeypatch, model):
    shrink(monkeypatch, 4096, 5000)
    tokenizer, vocabulary = load(model)
    subject, rng = kept_tokenizer(tokenizer, vocabulary), random.Random(model)
    texts = [f"x{run * 9001}y" for run in RUNS] + [long_text(rng, FRAGMENTS, 8000) for _ in range(3)]
    for text in texts:
        assert subject.encode_raw(text, add_special_tokens=True).tolist() == tokenizer.encode(text), text[:9]
        assert subject.encode(text).tolist() == tokenizer.encode(text, add_special_tokens=False), text[:9]


def test_slices_escape_what_one_search_escapes(monkeypatch):
    escaper, rng = Escaper(["<|end|>", "<|e"], erased=["/think"]), random.Random(0)
    texts = [noise(rng, ["<|end|>", "<|", "<", "end|>", "/think", "a", "é"], 30) for _ in range(200)]
    expected = list(map(escaper.text, texts))
    shrink(monkeypatch, 512, 5)
    assert list(map(escaper.text, texts)) == expected
    assert list(map(unescape, expected)) == texts


@pytest.mark.parametrize("unit", ["\U00020000", "a", "1 ", "<|im_end|>", "<|im_end|>7"])
def test_no_call_gets_much_text_and_the_work_ends_at_the_limit(monkeypatch, unit):
    subject, sizes = kept_tokenizer(*load(SMOLLM2)), []
    encode = subject.backend.encode_plain

    def counted(texts, **options):
        sizes.append(sum(map(len, texts)))
        return encode(texts, **options)

    monkeypatch.setattr(subject.backend, "encode_plain", counted)
    with pytest.raises(PromptTooLong, match="more than 1000 tokens"):
        subject.encode(unit * (4_000_000 // len(unit)), limits=PromptLimits(max_tokens=1000))
    assert sum(sizes) < 4 * windows.WINDOW


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_cut_keeps_the_tokens_of_one_end(monkeypatch, smollm2, side):
    shrink(monkeypatch, 512, 700)
    text = " ".join(map(str, range(2000)))
    limits = PromptLimits(max_tokens=300, cut=side)
    ids = kept_tokenizer(*load(SMOLLM2)).encode_raw(text, add_special_tokens=False, limits=limits).tolist()
    assert 300 <= len(ids) < 1000
    assert ids == (smollm2.encode(text)[-len(ids) :] if side == "left" else smollm2.encode(text)[: len(ids)])


def test_a_text_that_has_no_joint_is_refused():
    with pytest.raises(PromptError, match="too long for the tokenizer"):
        list(windows.encode_in_windows("a" * 2**20, lambda text, is_first: [len(text)]))
