"""Prompt builders and tokenizers that the tests share."""

from functools import cache

import pytest

from app.prompt import PromptBuilder, load_template
from app.prompt.tokens.tokenizer import tokenizer_for
from parsers import detect_family, get_family
from tests.support.loaded import load
from tests.support.templates import SMOLLM2, SMOLLM3, template_path

kept_tokenizer = cache(tokenizer_for)


def make_builder(template=None, *, model=SMOLLM2, family=None, **options):
    """`template` is the name of one of trl's, or Jinja source. Without it, the model's own is used."""
    tokenizer, vocabulary = load(model)
    if template and "{" not in template:
        template = str(template_path(template))
    source = load_template(tokenizer, template)
    family = get_family(family) if family else detect_family(source) or get_family("plain")
    return PromptBuilder(tokenizer, vocabulary, family, template=source, **options)


@pytest.fixture(autouse=True)
def keep_every_tokenizer(monkeypatch):
    """A server keeps two. These tests use more, and each takes seconds to prepare."""
    monkeypatch.setattr("app.prompt.builder.tokenizer_for", kept_tokenizer)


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
