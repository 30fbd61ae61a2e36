from functools import cache

import pytest
from transformers import AutoTokenizer

from app.prompt import PromptBuilder, load_template
from parsers import Vocabulary, detect_family, get_family
from tests.support.templates import SMOLLM2, SMOLLM3, TEMPLATES


@cache
def load(model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    return tokenizer, Vocabulary.from_tokenizer(tokenizer)


def make_builder(template=None, *, model=SMOLLM2, family=None, **options):
    """`template` is the name of one of trl's, or Jinja source. Without it, the model's own is used."""
    tokenizer, vocabulary = load(model)
    if template and "{" not in template:
        template = str(TEMPLATES / f"{template}.jinja")
    source = load_template(tokenizer, template)
    family = get_family(family) if family else detect_family(source) or get_family("plain")
    return PromptBuilder(tokenizer, vocabulary, family, template=source, **options)


@pytest.fixture(scope="session")
def builder_for():
    shared = cache(make_builder)
    return lambda *args, **options: (make_builder if "default_kwargs" in options else shared)(
        *args, **options
    )


@pytest.fixture(scope="session")
def smollm2():
    return load(SMOLLM2)[0]


@pytest.fixture(scope="session")
def smollm3():
    return load(SMOLLM3)[0]
