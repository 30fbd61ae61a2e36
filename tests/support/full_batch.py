"""The largest step that an H100 takes by default, 1,024 rows, over a vocabulary of Qwen3's size."""

import string
from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

from app.generation.served_model import ThinkingLimits
from parsers import Start, Vocabulary, get_family
from tests.support.worker import MAX_DRAFTS, Worker

ROWS, VOCAB_SIZE, OUTPUT_LENGTH = 1024, 152_000, 256
# What our work in a step may allocate, for which vLLM sets nothing aside.
MAX_MIB = 64
WORD = ord("a")

_DUE = {"budget": OUTPUT_LENGTH}
_NGRAM = {"no_repeat_ngram": {"size": 64, "window": 4096}}
_PER_REQUEST = {"fill": {"value": "1"}}
# What every request of a step asks for.
LOADS = {
    "all of them, with drafts": {**_DUE, "chosen": _NGRAM | _PER_REQUEST, "drafts": MAX_DRAFTS},
    "all budgets due": _DUE,
    "no_repeat_ngram at its largest": {"chosen": _NGRAM},
    "a per-request processor": {"chosen": _PER_REQUEST},
}
_ADDED = ("<think>", "</think>", "<tool_call>", "</tool_call>")


def _made_up_vocabulary():
    """The bytes, then random pieces of 2 to 12 characters, then the markers. With its encoder."""
    random = np.random.default_rng(0)
    lengths = random.integers(2, 13, VOCAB_SIZE - 256 - len(_ADDED))
    characters = np.frombuffer(string.printable.encode(), np.uint8)
    text, ends = random.choice(characters, lengths.sum()).tobytes(), lengths.cumsum().tolist()
    pieces = [bytes([byte]) for byte in range(256)]
    pieces += [text[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    added = {marker: len(pieces) + index for index, marker in enumerate(_ADDED)}
    vocabulary = Vocabulary([*pieces, *map(str.encode, _ADDED)], added)
    return vocabulary, lambda text: [added[text]] if text in added else list(text.encode())


def _real_vocabulary(tokenizer):
    """Its last ordinary tokens are repeated, up to the full size."""
    vocabulary = Vocabulary.from_tokenizer(tokenizer)
    missing, ordinary = VOCAB_SIZE - len(vocabulary.pieces), vocabulary.pieces[: tokenizer.vocab_size]
    pieces = vocabulary.pieces + ordinary[len(ordinary) - missing :]
    return replace(vocabulary, pieces=pieces), partial(tokenizer.encode, add_special_tokens=False)


class FullBatch:
    def __init__(self, device, tokenizer=None):
        vocabulary, encode = _real_vocabulary(tokenizer) if tokenizer else _made_up_vocabulary()
        self._limits = ThinkingLimits(vocabulary, encode)
        self.worker = Worker(vocabulary, device, slots=ROWS, max_length=2 * OUTPUT_LENGTH)
        self.logits = torch.empty(ROWS, VOCAB_SIZE, device=device)

    def limit(self, budget, family="hermes"):
        return self._limits.limit(
            get_family(family), Start.OPEN, has_tools=True, budget=budget, answer_at=None
        )

    def next_step(self, *, budget=None, chosen=None, drafts=0, rows=ROWS):
        """Fills the batch with requests of one kind, and returns a function that runs their next step."""
        slots = range(rows // (drafts + 1))
        for slot in slots:
            self.worker.add(slot, [WORD], [WORD] * OUTPUT_LENGTH, thinking=self.limit(budget), chosen=chosen)
        context = self.worker.context({slot: [WORD] * drafts for slot in slots})
        logits = self.logits[:rows].zero_()
        return lambda: self.worker.editor.apply(logits, context)

    def peak_mib(self, work):
        """The most that PyTorch's allocator held during the work, beyond what it held before."""
        device = self.logits.device
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
            before = torch.cuda.memory_allocated(device)
            work()
            return (torch.cuda.max_memory_allocated(device) - before) / 2**20
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
            work()
        events = [event for event in recorded.profiler.kineto_results.events() if event.name() == "[memory]"]
        events.sort(key=lambda event: event.start_ns())
        return max(accumulate(event.nbytes() for event in events), default=0) / 2**20
