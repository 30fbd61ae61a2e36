"""From a batch's vectors to a score for each document."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np

from app.engine.engine_request import Vector

# PyTorch's floor under a norm, which gives a vector of zeros the score 0.
_MIN_NORM = 1e-8


def scores_of(vectors: Sequence[Vector], documents: int) -> list[float]:
    """A cross-encoder gives one value for each document. An embedder's queries come before its documents."""
    queries = len(vectors) - documents
    if not queries:
        return [vector.item() for vector in vectors]
    return list(map(_cosine, cycle(vectors[:queries]), vectors[queries:]))


def _cosine(first: Vector, second: Vector) -> float:
    norms = [max(float(np.linalg.norm(each)), _MIN_NORM) for each in (first, second)]
    return float(first @ second) / (norms[0] * norms[1])
