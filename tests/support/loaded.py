"""Tokenizers take seconds to load, so each process of the tests loads a model's once."""

from functools import cache

from transformers import AutoTokenizer

from parsers import Vocabulary


@cache
def load(model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    return tokenizer, Vocabulary.from_tokenizer(tokenizer)
