"""Our logits editor on a stand-in for the GPU worker, which lays steps out as vLLM's model runner does.

It needs no vLLM. `tests/gpu` runs the editor in the real runner.
"""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch

from app.engine.constraints import limit_thinking
from app.engine.plugins.logits.logits_editor import LogitsEditor
from app.engine.processor_registry import Processors
from app.processors import load_processors
from tests.support.processors import FAILURE_TOKEN, SPECS

MAX_DRAFTS = 3


@dataclass
class _Params:
    """What our code uses of vLLM's `SamplingParams`."""

    structured_outputs: object = None
    seed: int | None = None
    stop_token_ids: list[int] | None = None
    extra_args: dict | None = None

    def __post_init__(self):
        """`Processors.attach` calls this again."""


class Worker:
    def __init__(self, vocabulary, device="cpu", *, slots=4, max_length=256, vocab_size=None):
        self.vocab_size, self.device = vocab_size or len(vocabulary.pieces), torch.device(device)
        self._shape = (slots, max_length)
        self._processors = Processors(SPECS)
        self.histories = {}
        self.states = SimpleNamespace(
            device=self.device,
            max_num_reqs=slots,
            vocab_size=self.vocab_size,
            all_token_ids=SimpleNamespace(gpu=None),
            prompt_len=SimpleNamespace(np=np.zeros(slots, np.int32)),
            prefill_len=SimpleNamespace(np=np.zeros(slots, np.int32)),
        )
        self.editor = LogitsEditor(load_processors(SPECS), vocabulary, self.states, MAX_DRAFTS)

    def add(self, slot, prompt, output=(), *, thinking=None, chosen=None, **options):
        """With output, this is how a preempted request returns."""
        params = _Params(**options)
        if thinking:
            limit_thinking(params, thinking)
        choices = [{"name": name, "args": args} for name, args in (chosen or {}).items()]
        Processors.attach(params, self._processors.choose(choices), f"r{slot}", FAILURE_TOKEN)
        self.histories[slot] = [*prompt, *output]
        self.states.prompt_len.np[slot] = len(prompt)
        self.states.prefill_len.np[slot] = len(self.histories[slot])
        return self.editor.add_request(slot, params)

    def context(self, drafts, *, prefilled=None, optimism=0):
        """`drafts` maps slots, in batch order, to their drafts; `prefilled` to where a prefill stands."""
        committed = np.full(self._shape, 77, np.int32)  # Stale tokens lie past each history.
        rows, bounds = [], []
        for slot, drafted in drafts.items():
            history = self.histories[slot]
            committed[slot, : len(history)] = history
            length = (prefilled or {}).get(slot, len(history))
            rows += [
                (slot, n, token, length - 1 + n) for n, token in enumerate([history[length - 1], *drafted])
            ]
            bounds.append(length + len(drafted) + optimism)
        self.states.all_token_ids.gpu = torch.from_numpy(committed).to(self.device)
        slots, offsets, inputs, positions = torch.tensor(rows, dtype=torch.int32, device=self.device).T
        return SimpleNamespace(
            expanded_idx_mapping=slots,
            idx_mapping_np=np.array(list(drafts), np.intp),
            expanded_local_pos=offsets,
            input_ids=inputs,
            pos=positions.long(),
            seq_lens_upper_bound_np=np.array([*bounds, 0], np.int32),  # vLLM pads it.
        )

    def step(self, drafts, *, masked=(), **options):
        ctx = self.context(drafts, **options)
        logits = torch.zeros(len(ctx.pos), self.vocab_size)
        logits[:, list(masked)] = -torch.inf
        return self.editor.apply(logits.to(self.device), ctx)

    def forced(self, drafts, **options):
        """For each row, the one token it can sample, or None where it has a choice."""
        logits = self.step(drafts, **options).numpy()
        assert np.isfinite(logits.max(axis=1)).all()
        return [int(row.argmax()) if (row > row.max() - 100).sum() == 1 else None for row in logits]
