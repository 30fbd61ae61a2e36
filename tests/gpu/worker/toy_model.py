"""A model with a token for each byte, whose logits depend on the last token and its position alone.

Left to itself it answers "?" with `<think>`, and then thinks "abcdefg" for ever. After `</think>` it answers
"ABCDE" for ever.
"""

from functools import cache
from itertools import pairwise

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast

# Wider than the tokenizer, as in most real models.
VOCAB_SIZE = 288
MAX_LENGTH = 64
_HABITS = ("?<think>abcdefga", "</think>ABCDEA")


@cache
def tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytewise = Tokenizer(models.BPE({piece: token for token, piece in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = decoders.ByteLevel()
    made = PreTrainedTokenizerFast(tokenizer_object=bytewise, eos_token="<eos>")
    made.add_tokens(["<think>", "</think>"])
    return made


def encode(text):
    return tokenizer().encode(text, add_special_tokens=False)


def save(folder):
    """All of a checkpoint but the weights."""
    tokenizer().save_pretrained(folder)
    LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=VOCAB_SIZE,
        max_position_embeddings=MAX_LENGTH,
        eos_token_id=tokenizer().eos_token_id,
        hidden_size=64,
        num_hidden_layers=1,
        num_attention_heads=1,
    ).save_pretrained(folder)


class ToyNetwork(torch.nn.Module):
    def __init__(self):
        super().__init__()
        noise = torch.Generator().manual_seed(0)
        self._by_token = torch.randn(VOCAB_SIZE, VOCAB_SIZE, generator=noise)
        self._by_position = torch.randn(2 * MAX_LENGTH, VOCAB_SIZE, generator=noise) / 4
        self._by_token[:, tokenizer().eos_token_id :] = -9
        self._by_token[:, encode("a")] = 6
        for habit in _HABITS:
            for token, following in pairwise(encode(habit)):
                self._by_token[token, following] = 8

    def forward(self, input_ids, positions, **_):
        return torch.stack([input_ids.long(), positions], dim=1)

    def compute_logits(self, hidden_states):
        tokens, positions = hidden_states.T
        return self._by_token[tokens] + self._by_position[positions]

    def wish_after(self, token):
        return int(self._by_token[token].argmax())
