"""Ids that come through the cache are the tokenizer's own."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers
from tokenizers.decoders import ByteLevel
from transformers import PreTrainedTokenizerFast

from app.cache import SizedCache
from app.prompt import TooMuchWork
from app.prompt.tokens.escaping import Escaper
from app.prompt.tokens.tokenizer import PromptTokenizer
from tests.prompt.samples import FRAGMENTS, noise

MARKERS = ["<s>", "</s>", "<s>x"]
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False)
LEGACY = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
# For each: the arguments of `small_tokenizer`, and whether its text may be split.
KINDS = {
    "byte level": ({"pre_tokenizer": BYTES}, True),
    "byte level, NFC": ({"pre_tokenizer": BYTES, "normalizer": normalizers.NFC()}, True),
    "prefix space": ({"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=True)}, True),
    "metaspace first": ({"pre_tokenizer": pre_tokenizers.Metaspace(prepend_scheme="first")}, True),
    "metaspace always": ({"pre_tokenizer": pre_tokenizers.Metaspace(prepend_scheme="always")}, True),
    "metaspace, lstrip": (
        {"pre_tokenizer": pre_tokenizers.Metaspace(prepend_scheme="first"), "lstrip": True},
        True,
    ),
    "rstrip": ({"pre_tokenizer": BYTES, "rstrip": True}, True),
    "both strips": ({"pre_tokenizer": BYTES, "lstrip": True, "rstrip": True}, True),
    "prepending normalizer": ({"normalizer": LEGACY}, True),
    "stripping normalizer": ({"normalizer": normalizers.Strip(), "pre_tokenizer": BYTES}, True),
    "normalized markers": ({"normalizer": LEGACY, "normalized": True}, False),
    "NFKC": ({"normalizer": normalizers.NFKC(), "pre_tokenizer": BYTES, "normalized": True}, False),
    "single word": ({"pre_tokenizer": BYTES, "single_word": True}, False),
    "overlapping token": ({"pre_tokenizer": BYTES, "ordinary": "a<"}, False),
}


def small_tokenizer(normalizer=None, pre_tokenizer=None, ordinary="<think>", **flags):
    rng = random.Random(0)
    inner = Tokenizer(models.BPE())
    inner.normalizer, inner.pre_tokenizer = normalizer, pre_tokenizer
    if isinstance(pre_tokenizer, pre_tokenizers.ByteLevel):
        inner.decoder = ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=BYTES.alphabet(), show_progress=False)
    inner.train_from_iterator([noise(rng) for _ in range(200)], trainer)
    inner.add_special_tokens([AddedToken(text, **{"normalized": False, **flags}) for text in MARKERS])
    inner.add_tokens([AddedToken(ordinary, normalized=False)])
    return PreTrainedTokenizerFast(tokenizer_object=inner)


def special_tokens(tokenizer):
    return {token.content: at for at, token in tokenizer.added_tokens_decoder.items() if token.special}


@pytest.mark.parametrize("kind", KINDS)
def test_splitting_is_exact_or_switched_off(kind):
    options, splits = KINDS[kind]
    tokenizer = small_tokenizer(**options)
    subject = PromptTokenizer(tokenizer, special_tokens(tokenizer))
    assert subject.backend.splits_exactly == splits
    rng = random.Random(kind)
    for _ in range(600):
        text = noise(rng, [*FRAGMENTS, *MARKERS * 4, *" \n" * 4])
        assert subject.encode(text).tolist() == tokenizer.encode(text, add_special_tokens=False), ascii(text)


@pytest.mark.parametrize("kind", KINDS)
def test_typed_markers_never_become_special(kind):
    tokenizer = small_tokenizer(**KINDS[kind][0])
    special = special_tokens(tokenizer)
    subject, escaper = PromptTokenizer(tokenizer, special), Escaper(special)
    for typed in ("a <s> b</s>", "a ＜s＞ b"):
        ids = subject.encode(f"<s> {escaper.text(typed)} </s>")
        assert [at for at in ids if at in special.values()] == [special["<s>"], special["</s>"]]


def test_a_marker_that_the_model_itself_would_find_is_spelled_out():
    inner = Tokenizer(models.Unigram([("</s>", 0.0), *((letter, -5.0) for letter in "</s>a")]))
    inner.add_special_tokens(["</s>"])
    subject = PromptTokenizer(PreTrainedTokenizerFast(tokenizer_object=inner), {"</s>": 0})
    assert subject.encode(Escaper(["</s>"]).text("a</s>") + "</s>").tolist() == [5, 1, 2, 3, 4, 0]


def test_a_tokenizer_written_in_python(smollm2):
    class Opaque:
        encode = smollm2.encode

    special = special_tokens(smollm2)
    subject = PromptTokenizer(Opaque(), special)
    assert subject.encode("<|im_start|>Hi.").tolist() == smollm2.encode("<|im_start|>Hi.")
    ids = subject.encode("<|im_start|>" + Escaper(special).text("a<|im_end|>b"))
    assert smollm2.decode(ids) == "<|im_start|>a<|im_end|>b"
    assert special["<|im_end|>"] not in ids


def test_threads_share_a_cache_that_keeps_overflowing(smollm2, monkeypatch):
    monkeypatch.setattr("app.cache._shared", SizedCache(50_000))
    subject = PromptTokenizer(smollm2, special_tokens(smollm2))
    assert subject.backend.fastokens
    rng = random.Random(3)
    segments = [noise(rng) for _ in range(150)] + ["long " * 2000]
    texts = ["<|im_end|>".join(rng.choices(segments, k=6)) for _ in range(400)]
    with ThreadPoolExecutor(4) as pool:
        assert list(map(list, pool.map(subject.encode, texts))) == smollm2(texts)["input_ids"]


def test_a_limit_on_new_text_counts_only_what_is_not_cached(smollm2):
    subject = PromptTokenizer(smollm2, {"<|im_start|>": 1})
    history = "<|im_start|>" + "tide " * 100
    with pytest.raises(TooMuchWork):
        subject.encode(history, max_new=20)
    subject.encode(history)
    longer = history + "<|im_start|>Next."
    assert subject.encode(longer, max_new=20).tolist() == smollm2.encode(longer)


def test_a_tokenizer_that_reads_no_special_token_still_gives_them(smollm2):
    class Literal:
        def encode(self, text, add_special_tokens):
            return smollm2.encode(text, add_special_tokens=False, split_special_tokens=True)

    text = "<|im_start|>Hi.<|im_end|>"
    assert PromptTokenizer(Literal(), special_tokens(smollm2)).encode(text).tolist() == smollm2.encode(text)
