from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from parsers import Vocabulary
from tests.support.loaded import load
from tests.support.templates import SMOLLM3


def test_byte_level_pieces_spell_the_text():
    tokenizer, vocabulary = load(SMOLLM3)
    text = "<think> señor 🦜\n\t\0\xad語<|im_end|>"
    ids = tokenizer.encode(text, add_special_tokens=False)
    assert b"".join(vocabulary.pieces[i] for i in ids) == text.encode()
    assert vocabulary.added["<|im_end|>"] in vocabulary.special
    assert vocabulary.added["<think>"] not in vocabulary.special


def test_byte_fallback_pieces():
    backend = Tokenizer(models.BPE({"▁é": 0, "<0xF0>": 1, "Ġ": 2}, [], byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    backend.add_special_tokens(["<｜end▁of▁text｜>"])
    vocabulary = Vocabulary.from_tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend))
    assert vocabulary.pieces == [" é".encode(), b"\xf0", "Ġ".encode(), "<｜end▁of▁text｜>".encode()]
    assert vocabulary.special == {3}
