import pytest

from tests.support.pooling import pooling_server


@pytest.fixture(scope="session")
def embedder():
    """all-MiniLM-L6-v2's tokenizer and configuration, with a context of 256 tokens."""
    with pooling_server("embedder") as server:
        yield server


@pytest.fixture(scope="session")
def reranker():
    """Those of the cross-encoder ms-marco-MiniLM-L6-v2, with a context of 512 tokens."""
    with pooling_server("reranker") as server:
        yield server


@pytest.fixture(scope="session")
def tokenizer(embedder):
    """All the models here have the same one."""
    return embedder.core.model.checkpoint.tokenizer
