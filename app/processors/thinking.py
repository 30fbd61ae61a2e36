"""Decides, from a row's output alone, which token must come next to close the reasoning in time."""

from collections.abc import Sequence

import torch

from app.processors.interface import PADDING, upload
from app.processors.markers import Matcher, Spellings

# The model has opened the block only if its opener is whole within this many tokens of output.
OPENING_TOKENS = 24


class ReasoningBlock:
    """One family's markers, prepared for the device. No method waits for the device."""

    def __init__(
        self,
        opener: Sequence[int],
        closer: Sequence[int],
        call_openers: Sequence[Sequence[int]],
        spellings: Spellings,
        device: torch.device,
        lead_in: Sequence[int] = (),
    ) -> None:
        # After a control token that begins the closer, the model is on its way out, perhaps to a call.
        ends = [closer[:1] if closer[0] in spellings.added else closer, *call_openers]
        self._ends = Matcher([spellings.join(end) for end in ends if end], spellings, device)
        counts = reversed(range(len(closer)))
        written = {spellings.join(closer[:count]): count and len(lead_in) + count for count in counts}
        self._closer_written = upload([*(written.get(text, 0) for text in self._ends.prefixes), 0], device)
        self._closer = upload([*lead_in, *closer, PADDING], device)
        # Without an opener only the prompt can open the block; no token is spelled with the stand-in.
        self._opener = Matcher([spellings.join(opener) or "\ud800"], spellings, device)
        self._opener_ink = upload([*map(spellings.ink, self._opener.prefixes), 0], device)
        self._ink = upload([*map(spellings.ink, spellings.texts), 0], device)

    def forced_tokens(
        self, output: torch.Tensor, lengths: torch.Tensor, limits: torch.Tensor
    ) -> torch.Tensor:
        """The token that each row must sample, or -1 where it is free.

        `output` is `[rows, n]`, padded on the right with -1.
        A row of `limits` holds starts_open, budget and close_by.
        """
        starts_open, budget, close_by = limits.unbind(dim=1)
        opened, start = self._opening(output[:, :OPENING_TOKENS])
        opened, start = opened | starts_open.bool(), start * (1 - starts_open)
        due = torch.minimum(start + budget, close_by).maximum(start)[:, None]
        positions = torch.arange(output.shape[1], device=output.device)

        reasoning = (positions >= start[:, None]) & (positions < due)
        states = self._ends.states(output.where(reasoning, PADDING))
        ended = (states == self._ends.found).any(dim=1)

        # Where the closer begins: at the limit, or earlier if the model had just begun it by itself.
        begin = due - self._closer_written[states.gather(1, due.clamp(max=output.shape[1]))]
        last = len(self._closer) - 1
        expected = self._closer[(positions - begin).clamp(0, last)]
        strayed = ((positions >= due) & (positions < lengths[:, None]) & (output != expected)).any(dim=1)
        token = self._closer[(lengths - begin[:, 0]).clamp(0, last)]
        return token.where(opened & ~ended & ~strayed & (lengths >= due[:, 0]), PADDING)

    def _opening(self, head: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Whether the output begins with the opener, whitespace aside, and where the opener ends."""
        states = self._opener.states(head)
        ink = self._ink[head]
        nothing_else_before = ink.cumsum(dim=1) - ink == self._opener_ink[states[:, :-1]]
        opens = (states[:, 1:] == self._opener.found) & nothing_else_before
        return opens.any(dim=1), opens.int().argmax(dim=1) + 1
