"""What a pooling model is asked for: one vector for a prompt, in place of tokens."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

# In vLLM's words. An engine does one of these for as long as it runs.
ModelTask = Literal["generate", "embed", "classify"]
# An embedding, or a value for each of a classifier's labels.
Vector = NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class Pooling:
    """None leaves a value to the model's configuration."""

    dimensions: int | None = None
    # Whether an embedding is normalized, and whether a classifier's logits become probabilities.
    use_activation: bool | None = None
    # The first position that has token type 1, and the position after the last.
    second_segment: tuple[int, int] | None = None
