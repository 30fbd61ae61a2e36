"""What a choice keeps of the engine's auxiliary outputs: routed experts, sampling masks and weight versions.

They come just before their tokens, and are kept by position. So they stay in line however long those tokens
wait to be read, and what the engine wrote past a stop string is cut off by asking for fewer tokens.
"""

import io
from array import array
from collections import deque
from collections.abc import Iterable
from itertools import islice

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from app.engine.engine_request import AuxOutput, AuxRequest
from app.json_types import JsonObject

# A smaller array may be a view of its step's whole message, and a larger one takes too long to copy.
_MAX_COPIED_BYTES = 2**16
# What a mask takes beside its ids.
_MASK_OVERHEAD_BYTES = 96


def mask_bytes(ids: int) -> int:
    """The memory that one token's mask takes, if it has so many ids."""
    return _MASK_OVERHEAD_BYTES + 4 * ids


class AuxLog:
    """One sequence's auxiliary outputs so far."""

    def __init__(self, request: AuxRequest, prompt_tokens: int) -> None:
        self.request = request
        # The size of the experts, and of the masks that have not been taken.
        self.experts_bytes = 0
        self.masks_bytes = 0
        self._tokens = 0
        self._prompt_rows = prompt_tokens - request.experts_start
        self._rows = 0
        # The experts of the first output, which has the prompt's, and those of all later ones.
        self._first_experts: NDArray[np.integer] | None = None
        self._later_experts = bytearray()
        self._masks: deque[array[int]] = deque()
        # Each version, and the position of its first token.
        self._versions: list[tuple[str | None, int]] = []

    def add(self, output: AuxOutput) -> None:
        """Keep what comes with the next tokens. Raises `ValueError` unless it lines up with them."""
        if not self._versions or self._versions[-1][0] != output.weight_version:
            self._versions.append((output.weight_version, self._tokens))
        self._tokens += output.tokens
        if self.request.experts:
            self._add_experts(output.experts)
        if self.request.masks:
            if len(output.masks) != output.tokens:
                raise ValueError(f"The engine sent {len(output.masks)} masks with {output.tokens} tokens.")
            self._masks.extend(array("i", mask) for mask in output.masks)
            self.masks_bytes += sum(map(len, output.masks))

    def experts_file(self, tokens: int) -> list[bytes | memoryview]:
        """The parts of a `.npy` file with the experts of the prompt and the output's first `tokens`.

        The last token has none, since it never went through the model. Nothing may be added after this.
        """
        first = self._first_experts
        if first is None:
            return []
        rows, row_shape = self._prompt_rows + max(tokens - 1, 0), first.shape[1:]
        header = io.BytesIO()
        about = {"descr": first.dtype.str, "fortran_order": False, "shape": (rows, *row_shape)}
        npy.write_array_header_1_0(header, about)
        later_bytes = max(rows - len(first), 0) * int(np.prod(row_shape)) * first.itemsize
        first_bytes = first[:rows].reshape(-1).view(np.uint8).data
        return [header.getvalue(), first_bytes, memoryview(self._later_experts)[:later_bytes]]

    def masks(self, tokens: int) -> Iterable["array[int]"]:
        """For each of the first `tokens`, the ids that it was sampled from."""
        return islice(self._masks, tokens)

    def take_masks(self, tokens: int) -> list["array[int]"]:
        """Remove and return the masks of the next `tokens`, for a stream, which sends each once."""
        taken = [self._masks.popleft() for _ in range(tokens)]
        self.masks_bytes -= sum(len(mask) * mask.itemsize for mask in taken)
        return taken

    def version_spans(self, tokens: int) -> list[JsonObject] | None:
        """The ranges of the first `tokens` that each version sampled. None if the engine left one unnamed."""
        begun = [(version, start) for version, start in self._versions if start < tokens]
        if any(version is None for version, _ in begun):
            return None
        ends = [*(start for _, start in begun[1:]), tokens]
        return [
            {"version": version, "start": start, "end": end}
            for (version, start), end in zip(begun, ends, strict=False)
        ]

    def _add_experts(self, experts: NDArray[np.integer] | None) -> None:
        self._rows += 0 if experts is None else len(experts)
        if self._rows != (expected := self._prompt_rows + self._tokens - 1):
            raise ValueError(f"The engine sent the routed experts of {self._rows} tokens, not {expected}.")
        if experts is None:
            return
        self.experts_bytes += experts.nbytes
        if self._first_experts is None:
            self._first_experts = experts if experts.nbytes > _MAX_COPIED_BYTES else experts.copy()
        else:
            self._later_experts += experts.tobytes()
