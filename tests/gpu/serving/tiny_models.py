"""Tiny checkpoints with random weights, made by transformers' own classes.

Each function saves one in a folder, and returns it as transformers runs it.
"""

from copy import deepcopy
from functools import cache
from string import ascii_letters, ascii_lowercase

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.gpu.worker import toy_model
from tests.gpu.worker.toy_model import VOCAB_SIZE
from tests.support.adapters import write_adapter
from tests.support.templates import TEMPLATES

_WIDTH = 64
# An adapter's changes to the weights are then about as large as the weights.
_RANK, _ALPHA = 4, 256
_SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": _WIDTH,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 512,
    # With the usual 0.02, attention is nearly even, and a wrong position or a wrong block would hardly show.
    "initializer_range": 0.2,
}
_DECODER = _SIZES | {"num_key_value_heads": 2, "head_dim": 32, "eos_token_id": 256}
_VISION_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}


@cache
def tokenizer():
    """A token for each byte, and Qwen3.6's markers and template, whose prompt opens a think block."""
    made = deepcopy(toy_model.tokenizer())
    made.add_tokens(["<tool_call>", "</tool_call>"])
    made.add_tokens(["<|im_start|>", "<|im_end|>", *_VISION_TOKENS.values()], special_tokens=True)
    made.chat_template = (TEMPLATES / "qwen3_6.jinja").read_text()
    return made


def dense(folder):
    return _save(_writer(transformers.Qwen3ForCausalLM, transformers.Qwen3Config(**_DECODER)), folder)


def llama(folder):
    """vLLM has no class of its own for this one. It puts its layers into transformers' model."""
    return _save(_writer(transformers.LlamaForCausalLM, transformers.LlamaConfig(**_DECODER)), folder)


def experts(folder):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    config = transformers.Qwen3MoeConfig(**_DECODER, **sizes)
    return _save(_writer(transformers.Qwen3MoeForCausalLM, config), folder)


def cross_encoder(folder):
    """A BERT with one label. Its tokenizer gives the second text of a pair another token type."""
    model = _seeded(
        transformers.BertForSequenceClassification, transformers.BertConfig(**_SIZES, num_labels=1)
    )
    model.save_pretrained(folder)
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *ascii_lowercase]
    pieces += [f"##{letter}" for letter in ascii_lowercase]
    transformers.BertTokenizer({piece: token for token, piece in enumerate(pieces)}).save_pretrained(folder)
    return model


def hybrid(folder):
    """Qwen3.5: a layer of linear attention and one of full attention, a vision tower, and an MTP head."""
    rope = {"rope_theta": 1e4, "partial_rotary_factor": 0.5}
    rope |= {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    text = _DECODER | {"layer_types": ["linear_attention", "full_attention"], "rope_parameters": rope}
    text |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
    text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    vision = dict.fromkeys(("hidden_size", "intermediate_size", "out_hidden_size"), _WIDTH)
    vision |= {"depth": 1, "num_heads": 2, "num_position_embeddings": 64, "initializer_range": 0.2}
    markers = {name: tokenizer().convert_tokens_to_ids(token) for name, token in _VISION_TOKENS.items()}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision, **markers)
    model = _writer(transformers.Qwen3_5ForConditionalGeneration, config)
    # The last token then often decides the next by itself, so that some drafts are right.
    model.get_input_embeddings().weight *= 40
    _save(model, folder)
    _add_mtp_head(folder / "model.safetensors")
    processor().save_pretrained(folder)
    return model


@cache
def processor():
    """The hybrid model's."""
    sizes = {"patch_size": 16, "size": {"shortest_edge": 64 * 64, "longest_edge": 128 * 128}}
    images, videos = transformers.Qwen2VLImageProcessor(**sizes), transformers.Qwen3VLVideoProcessor(**sizes)
    return transformers.Qwen3VLProcessor(images, tokenizer(), videos, chat_template=tokenizer().chat_template)


def adapted(model, folder, names, seed=0):
    """Saves a LoRA adapter for these modules of `model`, and returns a copy with the adapter merged."""
    shapes = {name: model.get_submodule(name).weight.shape for name in names}
    write_adapter(folder, shapes, seed, r=_RANK, lora_alpha=_ALPHA)
    weights, merged = load_file(folder / "adapter_model.safetensors"), deepcopy(model)
    for name in names:
        down, up = (weights[f"base_model.model.{name}.lora_{part}.weight"] for part in "AB")
        merged.get_submodule(name).weight += _ALPHA / _RANK * up @ down
    return merged


def _add_mtp_head(file):
    """transformers has no MTP head. This one is the model's last layer, run on the last token's embedding."""
    weights = load_file(file)
    last_layer = "model.language_model.layers.1."
    for name in [name for name in weights if name.startswith(last_layer)]:
        weights[name.replace(last_layer, "mtp.layers.0.")] = weights[name].clone()
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        weights[f"mtp.{name}.weight"] = torch.zeros(_WIDTH)  # These norms add 1 to their weights.
    weights["mtp.fc.weight"] = 8 * torch.eye(_WIDTH, 2 * _WIDTH)  # 8 is the size of an embedding's values.
    save_file(weights, file, {"format": "pt"})


def _seeded(model_class, config):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return model_class(config).eval().requires_grad_(False)


def _writer(model_class, config):
    """A model that prefers letters, so that it writes valid text, and no marker unless it is made to."""
    model = _seeded(model_class, config)
    letters = tokenizer().encode(ascii_letters)
    model.lm_head.weight[[token for token in range(VOCAB_SIZE) if token not in letters]] /= 10
    return model


def _save(model, folder):
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return model
