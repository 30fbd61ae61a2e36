"""Folders with a model's configuration and a tiny tokenizer. Nothing here reads weights."""

import json
import shutil

from tests.gpu.worker.toy_model import VOCAB_SIZE, tokenizer
from tests.support.templates import TEMPLATES

_COMMON = {
    "dtype": "bfloat16",
    "vocab_size": VOCAB_SIZE,
    "eos_token_id": 256,
    "max_position_embeddings": 8192,
    "hidden_size": 4096,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_hidden_layers": 8,
}
CONFIGS = {
    "dense": {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_key_value_heads": 8},
    "eagle_head": {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_key_value_heads": 8,
        "num_hidden_layers": 1,
        "draft_vocab_size": 128,
    },
    "experts": {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "num_key_value_heads": 32,
        "n_routed_experts": 16,
        "num_nextn_predict_layers": 1,
    },
}


def write_checkpoint(parent, name):
    folder = parent / name
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(_COMMON | CONFIGS[name]))
    tokenizer().save_pretrained(folder)
    shutil.copy(TEMPLATES / "qwen3.jinja", folder / "chat_template.jinja")
    return str(folder)
